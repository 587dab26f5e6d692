"""What a run folder at a URL adds to a Mirror: a single writer, and rules for checkpoints."""

import json
from pathlib import Path
from typing import Any

from torchpipe.storage import layout, shards
from torchpipe.storage.checkpoint_files import DAMAGED_SUFFIX, FROZEN_SUFFIX, checkpoint_names, list_checkpoints
from torchpipe.storage.files import file_version, is_partial, names_in, remove, write_bytes
from torchpipe.storage.layout import CHECKPOINTS
from torchpipe.storage.mirror import Mirror
from torchpipe.storage.run_files import new_id
from torchpipe.storage.uploads import UploadRefused, Uploads

_WRITER = ".writer"  # a remote file with the id of the process that last began to write there
_SYNC_STATE = ".mirror.json"  # a local file that keeps `synced` for the next process
_RUN_FILES = (layout.TEXT_LOG, layout.MANIFEST, layout.PIPELINE, layout.PARAMETERS, layout.INITIAL_WEIGHTS)


class RunFolderMirror(Mirror):
    """The local copy of a run folder at a URL. Only rank 0 uses it, while holding the lock of the local folder.

    The remote folder is the source of truth, with one exception. If a process ended before it had uploaded everything,
    and no other process has written to the URL since, the mirror is *ahead*, and the run resumes from the mirror.
    """

    def __init__(self, url: str, keep: int, uploads: Uploads) -> None:
        super().__init__(url, _is_tracked, recursive=True)
        self._url = url
        self._keep = keep
        self._uploads = uploads
        self._writer_id = new_id()

    def all_names(self) -> list[str]:
        """List the remote folder. Return its file names, and the local ones too if the mirror is ahead."""
        self.list_remote()
        return [*self.remote_names, *(self.local_names() if self._is_ahead(self._read_state()[0]) else ())]

    def remote_checkpoints(self) -> list[str]:
        return _in_checkpoint_folder(self.remote_names)

    def pull(self) -> None:
        """Replace stale local files by the remote ones. Checkpoints are downloaded only when they are read."""
        writer, synced = self._read_state()
        if self._is_ahead(writer):
            self.synced = {name: synced[name] for name in self.remote_names if name in synced}
            super().pull()
            return
        self.synced = {}
        self._write_state("none yet", synced)  # if this process dies here, the next one trusts no local file
        self._remove_stale(synced, was_complete=writer is None)
        super().pull()
        self._write_state(None)

    def download_checkpoint(self, path: Path) -> None:
        if not path.exists():
            self._download(_checkpoint_parts(path.name, self.remote_names))

    def become_writer(self) -> None:
        """Upload this process's id at once, so that a URL that cannot be written is an error before training."""
        (self.path / _WRITER).write_bytes(self._writer_id.encode())
        self.remote.put(self.path / _WRITER, _WRITER)
        self._write_state(self._writer_id)

    def is_writer(self) -> bool:
        return self.remote.read(_WRITER) in (self._writer_id.encode(), None)

    def queue_push(self) -> None:
        self._uploads.add(self._url, self.push, last=True)

    def note_complete(self) -> None:
        """Record that everything is uploaded."""
        self._write_state(None)

    def push(self) -> None:
        """Upload the logs, then the newest checkpoint, which records their sizes, and only then delete remote files."""
        self._check_writer()
        removed = [name for name in self._removed_names() if not name.endswith(FROZEN_SUFFIX)]
        newest = list_checkpoints(self.path / CHECKPOINTS)[-1:]
        parts = _checkpoint_parts(newest[0].name, self._files_below(self.path / CHECKPOINTS)) if newest else []
        self._upload(self.local_names, parts)
        self._check_writer()
        if parts and self.synced.get(parts[-1]) and layout.RUN_ID in self.synced:
            remove(self.path / layout.RUN_ID)
            removed.append(layout.RUN_ID)
        if (self.path / _SYNC_STATE).exists():  # otherwise a cache cleaner removed the files, and not the run
            self._delete(filter(self._is_missing, removed))
            self._write_state(self._writer_id)
        self._prune_remote()

    def _check_writer(self) -> None:
        writer = self.remote.read(_WRITER)
        if writer is None:  # the remote folder has been emptied
            self.synced.clear()
            self.become_writer()
        elif writer != self._writer_id.encode():
            raise UploadRefused(
                f"Another run has begun to write to {self._url}, so this run stops uploading. Its files are in "
                f"{self.path}. Give each run its own folder: tp.RunDir.new(...)."
            )

    def _prune_remote(self) -> None:
        files = self.remote.names(CHECKPOINTS)
        names = _in_checkpoint_folder(files)
        damaged = {name.removesuffix(".damaged") for name in checkpoint_names(names, DAMAGED_SUFFIX)}
        kept = [name for name in checkpoint_names(names, ".pt") if name not in damaged][-self._keep :]
        kept += [shards.folder_of(Path(name)).name for name in (*kept, *damaged)]
        # A checkpoint is deleted before its shards, so that no checkpoint is ever incomplete.
        for entry in (*checkpoint_names(names, ".pt"), *checkpoint_names(names, ".shards"), *filter(is_partial, names)):
            if entry not in kept:
                self._delete(name for name in files if name.split("/")[1] == entry)

    def _remove_stale(self, synced: dict[str, Any], was_complete: bool) -> None:
        """Remove what earlier processes left in the mirror, but keep the files that this script has put there.

        ``was_complete`` says that the last process uploaded everything, so any later change is this script's.
        """
        for name in names_in(self.path):
            is_run_file = name in _RUN_FILES or layout.METRIC_LOG.fullmatch(name)
            if name in (CHECKPOINTS, layout.SOURCE) or (is_run_file and not was_complete):
                remove(self.path / name)
        for name in self.local_names():
            if synced.get(name) == file_version(self.path / name) or (name in self.remote_names and not was_complete):
                remove(self.path / name)

    def _is_ahead(self, writer: str | None) -> bool:
        return writer is not None and self.remote.read(_WRITER) == writer.encode()

    def _read_state(self) -> tuple[str | None, dict[str, Any]]:
        """The id of the last process here if its uploads may be incomplete, and that process's ``synced``."""
        try:
            state = json.loads((self.path / _SYNC_STATE).read_bytes())
            return state["writer"], {name: tuple(version) for name, version in dict(state["sent"]).items() if version}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None, {}

    def _write_state(self, writer: str | None, synced: dict[str, Any] | None = None) -> None:
        write_bytes(self.path / _SYNC_STATE, json.dumps({"writer": writer, "sent": synced or self.synced}).encode())


def _is_tracked(name: str) -> bool:
    """Checkpoints and their shards are not tracked, since they are uploaded and deleted by their own rules."""
    if name in (layout.LOCK, _WRITER, _SYNC_STATE) or any(map(is_partial, name.split("/"))):
        return False
    return not checkpoint_names(_in_checkpoint_folder([name]), ".pt", ".shards")


def _in_checkpoint_folder(names: list[str]) -> list[str]:
    """The direct entries of ``checkpoints/``, given paths relative to the run folder."""
    return [name.split("/")[1] for name in names if name.startswith(f"{CHECKPOINTS}/")]


def _checkpoint_parts(checkpoint: str, names: list[str]) -> list[str]:
    """A checkpoint's shards among ``names``, then the checkpoint file, whose presence means that it is complete."""
    prefix = f"{CHECKPOINTS}/{shards.folder_of(Path(checkpoint)).name}/"
    return [*(name for name in names if name.startswith(prefix)), f"{CHECKPOINTS}/{checkpoint}"]
