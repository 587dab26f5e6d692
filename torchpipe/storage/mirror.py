"""Writing to a URL. Run folders and Save both write to a local mirror, and a thread uploads the changed files."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from torchpipe.storage.files import FileVersion, file_version, is_partial, names_in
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
        self._upload(self.local_names())
        self._delete(self._removed_names())

    def _download(self, names: Iterable[str]) -> None:
        for name in names:
            self.remote.get(name, self.path / name)
            self.synced[name] = file_version(self.path / name)

    def _upload(self, names: Iterable[str]) -> None:
        """Upload the changed files in order. Set-aside files go first: their old names are about to be overwritten."""
        ordered = sorted(names, key=lambda name: not _SET_ASIDE.match(name.rpartition("/")[2]))
        versions = {name: file_version(self.path / name) for name in ordered}
        for name, version in versions.items():
            if version is None or version == self.synced.get(name):
                continue
            try:
                self.remote.put(self.path / name, name)
            except FileNotFoundError:
                if (self.path / name).exists():
                    raise
                continue  # the run has removed the file meanwhile
            self.synced[name] = version

    def _removed_names(self) -> list[str]:
        return [name for name in self.synced if self._tracks(name) and not (self.path / name).exists()]

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.remote.delete(name)
            self.synced.pop(name, None)
