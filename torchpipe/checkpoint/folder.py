"""The run folder: its logs, its checkpoints, and who may write to it."""

import contextlib
import itertools
import logging.handlers
import os
import threading
import time
import zipfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from torchpipe.base import ranks
from torchpipe.base.errors import CheckpointError, PipelineError, whole_number
from torchpipe.base.files import PathLike, atomic, partial_beside, remove, remove_partials, sync
from torchpipe.checkpoint import files, manifest, shards
from torchpipe.checkpoint.checkpointer import WriteFailed
from torchpipe.checkpoint.lock import locked
from torchpipe.loggers import CSV, TensorBoard
from torchpipe.loggers.base import Guarded
from torchpipe.loggers.tensorboard import FILE_MARK

TEXT_LOG_BYTES = 1 << 20


class RunDir:
    """A folder for one run: TensorBoard events, ``metrics.csv``, ``checkpoints/``, and what is needed to repeat it.

    A checkpoint is written at each round's end and on interruption. A RunDir can be used wherever a path can.

    Args:
        path: The folder.
        resume: Carry on from the newest good checkpoint, or start afresh where there is none. Without it, a folder
            that holds a run is refused.
        every: Also checkpoint every so many training batches, or after each ``timedelta``.
        keep: How many checkpoints to keep.
        source: Copy your own ``.py`` files that the run has imported.
        allow_changes: When resuming, let what was edited in the script since the checkpoint win.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        resume: bool = False,
        every: int | timedelta | None = None,
        keep: int = 2,
        source: bool = True,
        allow_changes: bool = False,
    ) -> None:
        self.allow_changes = allow_changes
        self.path = Path(path).expanduser()
        self.resume, self.keep, self.source = resume, whole_number("keep", keep), source
        self.every = every if every is None or isinstance(every, timedelta) else whole_number("every", every)

    @classmethod
    def new(
        cls, root: PathLike = "runs", *, every: int | timedelta | None = None, keep: int = 2, source: bool = True
    ) -> Self:
        """A fresh subfolder of ``root``, named for the date and time."""

        def make() -> Path:
            stamp, parent = time.strftime("%Y%m%d-%H%M%S"), Path(root).expanduser()
            parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                path = parent / (stamp if number == 1 else f"{stamp}-{number}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
            return path

        return cls(ranks.on_main(make), every=every, keep=keep, source=source)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __truediv__(self, name: PathLike) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"RunDir({str(self.path)!r}{', resume=True' * self.resume})"


class Found(NamedTuple):
    """A folder's newest sound checkpoint, and the damaged ones that are newer."""

    path: Path
    state: dict[str, Any]
    damaged: list[Path]


class RunFolder:
    """One Loop's use of its RunDir. Only rank 0 touches the disk, apart from a sharded model's parts."""

    def __init__(self, settings: RunDir) -> None:
        self.settings, self.path = settings, settings.path.absolute()
        self.checkpoints = self.path / "checkpoints"
        self.loggers = [Guarded(TensorBoard(self.path)), Guarded(CSV(self.path / "metrics.csv"))]
        self.claimed = False
        self._serial = 0
        self._marked_sizes: dict[str, int] | None = None
        self._pruning: threading.Thread | None = None
        self._text_log: logging.Handler | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer for the block."""
        with contextlib.ExitStack() as stack:
            ranks.on_main(lambda: self._lock(stack))
            stack.callback(self._finish_pruning)
            yield

    def newest(self, parameters: list[Tensor]) -> Found | None:
        """The checkpoint to carry on from. A sharded one is read in the layout of ``parameters``."""
        found = ranks.on_main(lambda: files.newest_good(self.checkpoints))
        if found is None:
            return None
        path, state, damaged = found
        parts = shards.read(path, state, parameters) if "shard_files" in state else {}
        return Found(path, {**state, "shards": parts}, damaged)

    def claim(self, found: Found | None) -> None:
        """Make the folder this Loop's, as it was at the checkpoint that the Loop has loaded."""
        state, damaged = ({}, []) if found is None else (found.state, found.damaged)
        self._serial = ranks.on_main(lambda: self._tidy(state, damaged))
        self._marked_sizes = state.get("logs before AtEnd")
        self.claimed = True

    @contextlib.contextmanager
    def text_log(self, first_line: str) -> Iterator[None]:
        """Keep ``log.txt`` open for the block."""
        if ranks.rank() != 0:
            yield
            return
        self._text_log = logging.handlers.RotatingFileHandler(
            self.path / "log.txt", maxBytes=TEXT_LOG_BYTES, backupCount=2, encoding="utf-8"
        )
        self._text_log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        with contextlib.closing(self._text_log):
            self.note(first_line)
            yield

    def _holds_run(self) -> bool:
        names = (manifest.MANIFEST, "metrics.csv")
        return any((self.path / name).exists() for name in names) or bool(files.listed(self.checkpoints))

    def _lock(self, stack: contextlib.ExitStack) -> None:
        if self.path.is_file():
            raise PipelineError(f"run_dir={str(self.settings)!r} is a file. Name a folder.")
        refusal = CheckpointError(
            f"{self.settings} already holds a run, and was left as it is. Carry on with "
            f"tp.RunDir({str(self.settings)!r}, resume=True), or start a new one with tp.RunDir.new(folder)."
        )
        is_fresh = not self.claimed and not self.settings.resume
        if is_fresh and self._holds_run():
            raise refusal
        self.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(self.path))
        if is_fresh and self._holds_run():  # another run came and went before the lock was ours
            raise refusal
        if self.claimed and self._newest_serial() > self._serial:
            raise CheckpointError(
                f"Another run has written to {self.settings} since this Loop last did. "
                "Build a new Loop with resume=True to carry on from there."
            )
        manifest.check_version(self.path)

    def _newest_serial(self) -> int:
        return max(map(files.serial_of, self.checkpoints.glob("[0-9]*-step-*.pt*")), default=0)

    def _logs(self) -> list[Path]:
        return [path for path in (self.path / "metrics.csv", *self.path.glob(f"events.*{FILE_MARK}*")) if path.exists()]

    def _tidy(self, state: dict[str, Any], damaged: list[Path]) -> int:
        """Take the folder back to the moment of the checkpoint, so that each point is logged once."""
        self.checkpoints.mkdir(exist_ok=True)
        for folder in (self.path, self.checkpoints):
            remove_partials(folder)
        for path in damaged:
            path.rename(path.with_suffix(".pt.damaged"))
        # A state that the user saved says nothing of the logs, and a folder with no manifest is not ours.
        if (self.path / manifest.MANIFEST).exists() and (not state or "logs" in state):
            if not state:
                self._archive_logs()
            self._cut_logs(state.get("logs", {}))
        if not state:
            (self.path / manifest.MANIFEST).unlink(missing_ok=True)  # this launch is described anew
        return self._newest_serial()

    def _log_sizes(self) -> dict[str, int]:
        return {log.name: log.stat().st_size for log in self._logs()}

    def _cut_logs(self, sizes: dict[str, int]) -> None:
        for path in self._logs():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])

    def mark_logs(self) -> None:
        if ranks.rank() == 0:
            self._marked_sizes = self._log_sizes()

    def cut_logs_to_mark(self) -> None:
        """Drop what AtEnd logged."""
        if ranks.rank() == 0 and self._marked_sizes is not None:
            self._cut_logs(self._marked_sizes)
        self._marked_sizes = None

    def _archive_logs(self) -> None:
        """With no checkpoint the run starts afresh. The logs may be a whole run's, whose checkpoints were deleted."""
        if logs := [path for path in (*self._logs(), self.path / manifest.MANIFEST) if path.stat().st_size]:
            with (
                atomic(self.path / f"abandoned-{time.time_ns()}.zip") as temporary,
                zipfile.ZipFile(temporary, "w") as archive,
            ):
                for path in logs:
                    archive.write(path, path.name)

    def note(self, text: str) -> None:
        """Add a line to the text log."""
        if self._text_log is not None:
            self._text_log.handle(logging.makeLogRecord({"msg": text}))

    def save(self, state: dict[str, Any]) -> None:
        """Write a checkpoint, and only then drop old ones. The loggers have been flushed."""
        self._finish_pruning()  # the room may be needed
        path = self.checkpoints / files.file_name(self._serial + 1, state["position"]["step"])
        if "shards" in state:
            ranks.on_main(lambda: remove(shards.folder_of(path)))  # a killed run may have begun it
            state["shard_files"] = shards.write(path, state.pop("shards"))
        ranks.on_main(lambda: self._write(state, path))
        self._serial += 1

    def _write(self, state: dict[str, Any], path: Path) -> None:
        try:
            if (self.path / "metrics.csv").exists():
                sync(self.path / "metrics.csv")
            marked = {} if self._marked_sizes is None else {"logs before AtEnd": self._marked_sizes}
            files.write({**state, "logs": self._log_sizes(), **marked}, path)
        except (OSError, RuntimeError) as error:
            raise WriteFailed(
                f"The checkpoint {path} could not be written, most likely for lack of disk space: {error}. "
                "The earlier ones are intact. Make room, then call run() again or restart with resume=True."
            ) from error
        self._prune()

    def _prune(self) -> None:
        """Freeing a large file's blocks takes a third as long as writing it, so training does not wait for that."""
        dropped = [old.rename(partial_beside(old)) for old in files.listed(self.checkpoints)[: -self.settings.keep]]
        for parts in list(self.checkpoints.glob("[0-9]*.shards")):
            if not any(parts.with_suffix(suffix).exists() for suffix in (".pt", ".pt.damaged")):
                dropped.append(parts.rename(partial_beside(parts)))
        self._pruning = threading.Thread(target=lambda: list(map(remove, dropped)), name="torchpipe-prune")
        self._pruning.start()

    def _finish_pruning(self) -> None:
        if self._pruning is not None:
            self._pruning.join()
