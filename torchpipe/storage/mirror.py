"""Writing to a URL. Run folders and Save both write to a local mirror, and a thread uploads the changed files."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from torchpipe.storage.files import FileVersion, file_version, is_partial, names_in, partial_beside, remove
from torchpipe.storage.layout import MANIFEST, RUN_ID
from torchpipe.storage.remote import RemoteFolder, mirror_of

_SET_ASIDE = re.compile(r"^earlier-\d+-")


class Mirror:
    """The local copy of some files of a remote folder. Files are named by their relative paths, with slashes.

    Args:
        url: The remote folder.
        tracks: Says whether a file name is mirrored. If ``set_aside`` renames such a file, the file is still uploaded.
        recursive: Whether subfolders are searched too.

    Attributes:
        remote_names: The remote files, as ``list_remote`` last saw them.
        synced: The version that each local file had when it was last uploaded or downloaded.
    """

    def __init__(self, url: str, tracks: Callable[[str], object], recursive: bool = False) -> None:
        self.remote = RemoteFolder(url)
        self.path = mirror_of(url)
        self.remote_names: list[str] = []
        self.synced: dict[str, FileVersion | None] = {}
        self._tracks = tracks
        self._recursive = recursive

    def list_remote(self) -> None:
        self.remote_names = self.remote.names(recursive=self._recursive)

    def local_names(self) -> list[str]:
        names = self._files_below(self.path) if self._recursive else names_in(self.path)
        return [name for name in names if self._tracks(name) or self._tracks(_SET_ASIDE.sub("", name))]

    def _files_below(self, folder: Path) -> list[str]:
        paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
        relative = (path.relative_to(self.path) for path in paths)
        return sorted(path.as_posix() for path in relative if not any(map(is_partial, path.parts)))

    def pull(self) -> None:
        """Download the tracked files among ``remote_names`` that the mirror lacks."""
        self._download(name for name in self.remote_names if self._tracks(name) and not (self.path / name).exists())

    def push(self) -> None:
        """Upload the files that have changed, then delete the remote copies of files that were removed locally."""
        removed = self._removed_names()  # first, so that the files that took their places are uploaded
        self._upload(self.local_names)
        self._delete(filter(self._is_missing, removed))

    def _download(self, names: Iterable[str]) -> None:
        for name in names:
            is_in_place = self.remote.get(name, self.path / name)
            self.synced[name] = file_version(self.path / name) if is_in_place else None

    def _upload(self, listing: Callable[[], list[str]], last: Sequence[str] = ()) -> None:
        """Upload the changed files of ``listing`` and then ``last``, as they are now, while the run writes on."""
        folder = partial_beside(self.path / "upload")
        versions: dict[str, FileVersion | None] = {}
        try:
            self._hold(last, folder, versions)
            # A Save writes the copy of its file before the newer file, so the next listing has that copy.
            while new := [name for name in listing() if name not in versions]:
                self._hold(new, folder, versions)
            for name in (*sorted(versions.keys() - last, key=_upload_order), *last):
                if (folder / name).exists():
                    self.synced.setdefault(name, None)  # a put that fails may still leave a file to delete
                    self.remote.put(folder / name, name)
                    self.synced[name] = versions[name]
        finally:
            remove(folder)

    def _hold(self, names: Iterable[str], folder: Path, versions: dict[str, FileVersion | None]) -> None:
        """Link the changed files into ``folder``, where nothing replaces or removes them."""
        for name in names:
            versions[name] = file_version(self.path / name)
            if versions[name] != self.synced.get(name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # the run has removed the file meanwhile
                    try:
                        os.link(os.path.realpath(self.path / name), folder / name)
                    except OSError:
                        shutil.copyfile(self.path / name, folder / name)

    def _is_missing(self, name: str) -> bool:
        return not (self.path / name).exists()

    def _removed_names(self) -> list[str]:
        return [name for name in self.synced if self._tracks(name) and self._is_missing(name)]

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.remote.delete(name)
            self.synced.pop(name, None)


def _upload_order(name: str) -> tuple[bool, bool, str]:
    """Set-aside files go before their old names are overwritten. Next go those by which a run knows its own files."""
    return not _SET_ASIDE.match(name.rpartition("/")[2]), name not in (MANIFEST, RUN_ID), name
