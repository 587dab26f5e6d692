"""A run folder at a URL. The run works in a mirror on this machine, and each checkpoint sends what has changed."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchpipe.storage import checkpoint_files, log_files, manifest, shards
from torchpipe.storage.files import atomic, is_partial, names_in, remove
from torchpipe.storage.lock import LOCK
from torchpipe.storage.remote import Mirror, stamp_of
from torchpipe.storage.run_files import new_mark
from torchpipe.storage.uploads import Refused, Uploads
from torchpipe.utils.errors import CheckpointError, PipelineError

WRITER = ".writer"
"""In the store: names the launch that last began to write there."""

_LEDGER = ".mirror.json"
_OF_THE_RUN = (log_files.TEXT_LOG, manifest.MANIFEST, *manifest.FILES)


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """Each driver has errors of its own, which seldom name the URL."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"{url} could not be reached: {error!r}. Check the URL, the credentials and the network, and try again."
        ) from error


class FolderMirror:
    """Only rank 0 uses it, and holds the mirror's lock meanwhile.

    The store decides what the run is. The one exception is a mirror whose launch ended before all was uploaded: if no
    other launch has written to the store since, the run carries on from the mirror.
    """

    def __init__(self, url: str, keep: int, uploads: Uploads) -> None:
        self._url = url
        self._keep = keep
        self._uploads = uploads
        self._mirror = Mirror(url)
        self._store = self._mirror.store
        self._path = self._mirror.path
        self._writer = new_mark()
        self._stored: list[str] = []

    def look(self) -> list[str]:
        """The names of the run's files, wherever they are. Nothing is changed."""
        with reaching(self._url):
            self._stored = self._store.names()
            return [*self._stored, *(self._local_names() if self._is_ahead(self._ledger()) else ())]

    def pull(self) -> None:
        """After ``look``, give the mirror the store's files. Checkpoints come only when they are read."""
        with reaching(self._url):
            ledger = self._ledger()
            sent = {name: tuple(stamp) for name, stamp in ledger["sent"].items() if stamp}
            is_ahead = self._is_ahead(ledger)
            self._mirror.sent = {name: sent[name] for name in self._stored if name in sent} if is_ahead else {}
            if not is_ahead:
                self._write_ledger("none yet", sent)  # so that a launch that dies here leaves nothing that counts
                self._drop_stale(sent, is_whole=ledger["writer"] is None)
            for name in filter(_is_mirrored, self._stored):
                if not _is_checkpoint(name) and not (self._path / name).exists():
                    self._mirror.fetch(name)
            if not is_ahead:
                self._write_ledger(None)

    def stored_checkpoints(self) -> list[str]:
        return _in_checkpoints(self._stored)

    def fetch(self, checkpoint: Path) -> None:
        if checkpoint.exists():
            return
        with reaching(self._url):
            for name in self._parts(checkpoint.name, self._stored):
                self._mirror.fetch(name)

    def claim(self) -> None:
        """Become the writer. This is not left to the thread, so that a store that takes nothing is an error now."""
        mark = self._path / WRITER
        mark.write_bytes(self._writer.encode())
        with reaching(self._url):
            self._store.put(mark, WRITER)
        self._write_ledger(self._writer)

    def is_writer(self) -> bool:
        with reaching(self._url):
            return self._store.read(WRITER) in (self._writer.encode(), None)

    def send(self) -> None:
        """Queue the folder as it is, with its newest checkpoint. Older ones that still wait are passed over."""
        newest = checkpoint_files.listed(self._path / checkpoint_files.FOLDER)[-1:]
        self._uploads.add(self._url, _Job(self, newest[0].name if newest else None), last=True)

    def in_use(self) -> list[str | None]:
        """The checkpoints that uploads still need."""
        return [job.checkpoint for job in self._uploads.unfinished() if isinstance(job, _Job)]

    def close(self) -> None:
        """All is uploaded."""
        self._write_ledger(None)

    def upload(self, checkpoint: str | None) -> None:
        """In the thread. The checkpoint follows the logs that it measures, and only then is anything dropped."""
        self._check_writer()
        names = self._local_names()
        earlier_first = sorted(names, key=lambda name: not name.rpartition("/")[2].startswith("earlier-"))
        self._mirror.send(name for name in earlier_first if not _is_checkpoint(name))
        if checkpoint is not None:
            self._mirror.send(self._parts(checkpoint, names))
        self._check_writer()
        if (self._path / _LEDGER).exists():  # or a cleaner has emptied the cache, and the run has dropped nothing
            gone = [name for name in self._mirror.sent if not (self._path / name).exists()]
            self._mirror.drop(
                name for name in gone if not _is_checkpoint(name) and not name.endswith(checkpoint_files.FROZEN)
            )
            self._write_ledger(self._writer)
        self._prune()

    def _check_writer(self) -> None:
        writer = self._store.read(WRITER)
        if writer is None:  # the store has been emptied
            self._mirror.sent.clear()
            self.claim()
        elif writer != self._writer.encode():
            raise Refused(
                f"Another run has begun to write to {self._url}, so this one uploads no more. Its files are in "
                f"{self._path}. Give each run a folder of its own: tp.RunDir.new(...)."
            )

    def _prune(self) -> None:
        stored = self._store.names(checkpoint_files.FOLDER)
        names = _in_checkpoints(stored)
        damaged = {
            name.removesuffix(".damaged") for name in checkpoint_files.named_by_us(names, checkpoint_files.DAMAGED)
        }
        sound = [name for name in checkpoint_files.named_by_us(names, ".pt") if name not in damaged]
        kept = sound[-self._keep :]
        with_parts = {shards.folder_of(Path(name)).name for name in (*kept, *damaged)}
        dropped = [name for name in checkpoint_files.named_by_us(names, ".pt") if name not in kept]
        dropped += [name for name in checkpoint_files.named_by_us(names, ".shards") if name not in with_parts]
        dropped += filter(is_partial, names)
        for entry in dropped:
            self._mirror.drop(name for name in stored if name.split("/")[1] == entry)

    def _parts(self, checkpoint: str, names: list[str]) -> list[str]:
        """A checkpoint's files. Its own is the last, since that one makes the others count."""
        prefix = f"{checkpoint_files.FOLDER}/{shards.folder_of(Path(checkpoint)).name}/"
        return [*(name for name in names if name.startswith(prefix)), f"{checkpoint_files.FOLDER}/{checkpoint}"]

    def _local_names(self) -> list[str]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self._path) for name in names)
        return sorted(filter(_is_mirrored, (path.relative_to(self._path).as_posix() for path in paths)))

    def _drop_stale(self, sent: dict[str, Any], is_whole: bool) -> None:
        """Keep only what the script has put into the mirror for this launch.

        ``is_whole`` says that the last launch here sent everything, so whatever has changed since is the script's.
        """
        for name in names_in(self._path):
            is_unsent = not is_whole and (name in _OF_THE_RUN or log_files.is_log(name))
            if is_unsent or name in (checkpoint_files.FOLDER, manifest.SOURCE):
                remove(self._path / name)
        for name in self._local_names():
            if sent.get(name) == stamp_of(self._path / name) or (name in self._stored and not is_whole):
                remove(self._path / name)

    def _is_ahead(self, ledger: dict[str, Any]) -> bool:
        return ledger["writer"] is not None and self._store.read(WRITER) == ledger["writer"].encode()

    def _ledger(self) -> dict[str, Any]:
        """``writer`` is set while the mirror may hold more than the store."""
        try:
            ledger = json.loads((self._path / _LEDGER).read_bytes())
            return {"writer": ledger["writer"], "sent": dict(ledger["sent"])}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return {"writer": None, "sent": {}}

    def _write_ledger(self, writer: str | None, sent: dict[str, Any] | None = None) -> None:
        with atomic(self._path / _LEDGER) as temporary:
            temporary.write_bytes(json.dumps({"writer": writer, "sent": sent or self._mirror.sent}).encode())


@dataclasses.dataclass(frozen=True)
class _Job:
    mirror: FolderMirror
    checkpoint: str | None

    def __call__(self) -> None:
        self.mirror.upload(self.checkpoint)


def _is_mirrored(name: str) -> bool:
    return name not in (LOCK, WRITER, _LEDGER) and not any(map(is_partial, name.split("/")))


def _in_checkpoints(names: list[str]) -> list[str]:
    """What lies right in the folder of checkpoints."""
    return [name.split("/")[1] for name in names if name.startswith(f"{checkpoint_files.FOLDER}/")]


def _is_checkpoint(name: str) -> bool:
    """Whether a file is a checkpoint or a shard of one. These are sent and dropped by rules of their own."""
    return bool(checkpoint_files.named_by_us(_in_checkpoints([name]), ".pt", ".shards"))
