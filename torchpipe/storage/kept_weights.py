"""The files of one Save: the one at its path, and the numbered ones beside it."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchpipe.storage import weight_files
from torchpipe.storage.files import atomic, names_in, remove, set_aside
from torchpipe.storage.remote import Mirror
from torchpipe.storage.run_files import RunFiles, new_mark
from torchpipe.storage.weight_files import Mark, mark_of


class KeptWeights:
    """Each file is marked with its run and its value's number, so it is known whatever a restart has forgotten.

    Methods take the numbers of the values that are kept. The last is the one at ``path``.

    Args:
        path: With ``url``, the file in the mirror.
        url: Where the file is sent, if anywhere.
        shared: The run's.
    """

    def __init__(self, path: Path, url: str | None, shared: RunFiles) -> None:
        self.path = path
        self._url = url
        self._shared = shared
        stem, suffix = re.escape(path.stem), re.escape(path.suffix)
        self._own_name = re.compile(rf"{stem}(-\d{{4,}})?{suffix}")
        self._earlier_name = re.compile(rf"earlier-\d+-{self._own_name.pattern}")
        self._stored_names: list[str] = []

    def holds(self, numbers: Sequence[int]) -> bool:
        """Whether ``path`` has the last of these values, or a later one from before a restart."""
        self._prepare(numbers)
        mark = mark_of(self.path)
        return mark is not None and self._is_ours(mark) and (mark.number or numbers[-1]) >= numbers[-1]

    def open(self, numbers: Sequence[int]) -> None:
        """Reach a URL now and not an epoch later, and send what an earlier launch could not."""
        if self._url is not None:
            self._prepare(numbers)
            self._send()

    def write(
        self, weights: Mapping[str, Any], frozen: Mapping[str, str], before: Sequence[int], after: Sequence[int]
    ) -> None:
        """Add the newest value of ``after``, and drop those that are only in ``before``."""
        self._prepare(before)
        number = max(after)
        if not before:
            self._set_other_runs_aside()
        if number == after[-1] and before and before[-1] in after:
            self._copy_to_numbered(before[-1])
        target = self.path if number == after[-1] else self._numbered(number)
        with atomic(target) as temporary:
            weight_files.write(weights, temporary, frozen, Mark(self._shared.mark or "", number))
            self._make_room(target)
        for dropped in set(before) - set(after):
            if self._is_ours(mark_of(self._numbered(dropped))):
                remove(self._numbered(dropped))
        self._send()

    def _numbered(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.stem}-{number:04d}{self.path.suffix}")

    def _is_ours(self, mark: Mark | None) -> bool:
        return mark is not None and mark.run == self._shared.mark

    def _copy_to_numbered(self, number: int) -> None:
        mark, target = mark_of(self.path), self._numbered(number)
        # After a restart the copy may be there already, and `path` newer than it.
        if mark is not None and self._is_ours(mark) and mark.number in (number, None):
            with atomic(target) as temporary:
                shutil.copyfile(self.path, temporary)
                self._make_room(target)

    def _make_room(self, path: Path) -> None:
        mark = mark_of(path)
        if mark is not None and not self._is_ours(mark):
            set_aside([path], self._stored_names)

    def _set_other_runs_aside(self) -> None:
        """All at once, so that no numbered file of theirs is left among ours. An unmarked one may be no weights."""
        marks = {path: mark_of(path) for path in self._local_files()}
        others = [path for path, mark in marks.items() if mark and mark.run and not self._is_ours(mark)]
        set_aside(others, self._stored_names)

    def _local_files(self) -> list[Path]:
        paths = [self.path.with_name(name) for name in names_in(self.path.parent) if self._own_name.fullmatch(name)]
        return [path for path in paths if path.is_file()]

    def _prepare(self, numbers: Sequence[int]) -> None:
        if self._url is not None and self._url not in self._shared.mirrors and not self._is_sent_with_folder():
            self._shared.mirrors[self._url] = self._fetched(self._url)
        if self._shared.mark is None:
            # A state that did not come from a run folder has no mark. If it has written, the file is taken for its own.
            found = mark_of(self.path) if numbers else None
            self._shared.mark = new_mark() if found is None else found.run

    def _is_sent_with_folder(self) -> bool:
        return self._shared.is_mirrored and self._shared.in_folder(self.path)

    def _fetched(self, url: str) -> Mirror:
        """A mirror with the store's files, and with this run's own where a killed launch got further than those."""
        mirror = Mirror(url.rpartition("/")[0])
        self._stored_names = mirror.store.names(deep=False)
        for name in names_in(mirror.path):
            is_left_over = self._earlier_name.fullmatch(name) or self._own_name.fullmatch(name)
            if is_left_over and not self._is_ours(mark_of(mirror.path / name)):
                remove(mirror.path / name)
        for name in filter(self._own_name.fullmatch, self._stored_names):
            self._fetch_unless_older(mirror, name)
        return mirror

    def _fetch_unless_older(self, mirror: Mirror, name: str) -> None:
        path = mirror.path / name
        local = mark_of(path)
        if local is None:
            mirror.fetch(name)
            return
        (held,) = set_aside([path], self._stored_names)
        try:
            mirror.fetch(name)
            stored = mark_of(path) or Mark()
            if not self._is_ours(stored):
                self._make_room(path)
            elif (stored.number or 0) >= (local.number or 0):
                remove(held)
        finally:
            if held.exists():
                held.replace(path)

    def _send(self) -> None:
        mirror = self._shared.mirrors.get(self._url or "")
        if mirror is None:
            return

        def job() -> None:
            names = names_in(mirror.path)
            # What was set aside goes first, since its old name is about to be written over.
            mirror.send([*filter(self._earlier_name.fullmatch, names), *filter(self._own_name.fullmatch, names)])
            mirror.drop(name for name in mirror.sent if name not in names and self._own_name.fullmatch(name))

        self._shared.uploads.add(self._url or "", job)
