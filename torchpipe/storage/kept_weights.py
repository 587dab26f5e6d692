"""The weight files of one Save: ``best.pt``, and numbered files such as ``best-0003.pt`` beside it."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchpipe.storage import weight_files
from torchpipe.storage.files import atomic, names_in, remove, set_aside
from torchpipe.storage.mirror import Mirror
from torchpipe.storage.run_files import RunFiles, new_id
from torchpipe.storage.weight_files import FileTag, read_tag


class KeptWeights:
    """Writes and deletes the weight files of one Save, and never overwrites a file of another run.

    Save numbers the values that it receives. Each file is tagged with the run id and that number, so a resumed run
    recognizes a file that was written after its checkpoint. The methods take the numbers of the values whose files are
    kept. The last number is that of the file at ``path``.

    Args:
        path: The main file. With ``url``, its path in the mirror.
        url: Where the main file is uploaded to, or None.
        run_files: The state shared with the run folder and the other Saves.
    """

    def __init__(self, path: Path, url: str | None, run_files: RunFiles) -> None:
        self.path = path
        self._url = url or ""
        self._run_files = run_files
        self._is_own_name = re.compile(rf"{re.escape(path.stem)}(-\d{{4,}})?{re.escape(path.suffix)}").fullmatch

    def holds(self, numbers: Sequence[int]) -> bool:
        """Whether ``path`` has the weights of the last of ``numbers``, or later ones from before a resume."""
        self._prepare(numbers)
        number = self._own_number(self.path)
        return number is not None and (number == 0 or number >= numbers[-1])

    def open(self, numbers: Sequence[int]) -> None:
        """Connect to the URL now, not an epoch later, and upload what an earlier process could not."""
        if self._url:
            self._prepare(numbers)
            self._queue_push()

    def write(
        self, weights: Mapping[str, Any], frozen: Mapping[str, str], before: Sequence[int], after: Sequence[int]
    ) -> None:
        """Write ``weights`` for the highest number in ``after``, and delete the files that are only in ``before``."""
        self._prepare(before)
        number = max(after)
        if not before:
            # Move all of another run's files at once, so that none stays among ours. An untagged file may be anything.
            tagged = [path for path in self._local_files() if (read_tag(path) or FileTag()).run_id]
            self._set_aside_foreign(*tagged)
        # After a resume, the numbered copy may already exist, and `path` may be newer than that copy.
        if number == after[-1] and before and before[-1] in after and self._own_number(self.path) in (before[-1], 0):
            with atomic(self._numbered(before[-1])) as temporary:
                shutil.copyfile(self.path, temporary)
                self._set_aside_foreign(self._numbered(before[-1]))
        target = self.path if number == after[-1] else self._numbered(number)
        with atomic(target) as temporary:
            weight_files.write(weights, temporary, frozen, FileTag(self._run_files.run_id or "", number))
            self._set_aside_foreign(target)
        for path in map(self._numbered, set(before) - set(after)):
            if self._own_number(path) is not None:
                remove(path)
        self._queue_push()

    def remove_dropped(self, numbers: Sequence[int]) -> None:
        """Delete the files that the run had dropped by its checkpoint, but that a lost machine left in the store."""
        self._prepare(numbers)
        for path in self._local_files():
            number = self._own_number(path)
            if number and number < max(numbers) and number not in numbers and path == self._numbered(number):
                remove(path)

    def _numbered(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.stem}-{number:04d}{self.path.suffix}")

    def _local_files(self) -> list[Path]:
        paths = map(self.path.with_name, filter(self._is_own_name, names_in(self.path.parent)))
        return [path for path in paths if path.is_file()]

    def _own_number(self, path: Path) -> int | None:
        """The number in the file's tag. None if the file is missing or belongs to another run."""
        tag = read_tag(path)
        return tag.number if tag is not None and tag.run_id == self._run_files.run_id else None

    def _set_aside_foreign(self, *paths: Path) -> None:
        mirror = self._run_files.mirrors.get(self._url)
        foreign = [path for path in paths if path.exists() and self._own_number(path) is None]
        set_aside(foreign, () if mirror is None else mirror.remote_names)

    def _prepare(self, numbers: Sequence[int]) -> None:
        """On first use, download the remote files and choose the run id."""
        files = self._run_files
        if self._url and self._url not in files.mirrors and not (files.is_mirrored and files.in_folder(self.path)):
            mirror = Mirror(self._url.rpartition("/")[0], self._is_own_name)
            self._pull(mirror)
            files.mirrors[self._url] = mirror
        if files.run_id is None:
            # Only a run folder stores the run id. If a state from elsewhere has written a file, adopt that file's id.
            tag = read_tag(self.path) if numbers else None
            files.run_id = new_id() if tag is None else tag.run_id

    def _pull(self, mirror: Mirror) -> None:
        """Download the remote files, but keep newer files of this run that a killed process did not upload."""
        mirror.list_remote()
        for name in mirror.local_names():
            if self._own_number(mirror.path / name) is None:
                remove(mirror.path / name)
        paths = [path for path in self._local_files() if path.name in mirror.remote_names]
        local_copies = dict(zip(paths, set_aside(paths, mirror.remote_names)))
        try:
            mirror.pull()
            for path, local in local_copies.items():
                if (remote_number := self._own_number(path)) is None:
                    set_aside([path], mirror.remote_names)
                elif remote_number >= (self._own_number(local) or 0):
                    remove(local)
        finally:
            for path, local in local_copies.items():
                if local.exists():
                    local.replace(path)

    def _queue_push(self) -> None:
        if mirror := self._run_files.mirrors.get(self._url):
            self._run_files.uploads.add(self._url, mirror.push)
