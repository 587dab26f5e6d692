"""The run folder: its logs, its checkpoints, and who may write to it."""

import contextlib
import itertools
import logging.handlers
import os
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from torchpipe.core import ranks
from torchpipe.core.errors import CheckpointError, PipelineError, whole_number
from torchpipe.core.files import PathLike, atomic, partial_beside, remove, remove_partials, sync
from torchpipe.loggers import CSV, TensorBoard
from torchpipe.loggers.base import Guarded
from torchpipe.loggers.tensorboard import FILE_MARK
from torchpipe.run import checkpoints, record, shards
from torchpipe.run.lock import locked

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
    """

    def __init__(
        self,
        path: PathLike,
        *,
        resume: bool = False,
        every: int | timedelta | None = None,
        keep: int = 2,
        source: bool = True,
    ) -> None:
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


class RunFolder:
    """One Loop's use of its RunDir. Only rank 0 touches the disk, apart from a sharded model's parts."""

    def __init__(self, settings: RunDir) -> None:
        self.settings, self.path = settings, settings.path.absolute()
        self.checkpoints = self.path / "checkpoints"
        self.loggers = [Guarded(TensorBoard(self.path)), Guarded(CSV(self.path / "metrics.csv"))]
        self.claimed = False
        self._serial = 0
        self._pruning: threading.Thread | None = None
        self._text_log: logging.Handler | None = None

    @contextlib.contextmanager
    def held(self, resume: Callable[[dict[str, Any]], None], parameters: list[Tensor]) -> Iterator[None]:
        """Lock the folder for the block. The first time, carry on from its checkpoint through ``resume``."""
        with contextlib.ExitStack() as stack:
            ranks.on_main(lambda: self._lock(stack))
            stack.callback(self._finish_pruning)
            path = None if self.claimed else self._claim(resume, parameters)
            if ranks.rank() == 0:
                self._text_log = logging.handlers.RotatingFileHandler(
                    self.path / "log.txt", maxBytes=TEXT_LOG_BYTES, backupCount=2, encoding="utf-8"
                )
                self._text_log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
                stack.callback(self._text_log.close)
                self.note("running" if path is None else f"resumed from {path.name}")
            yield

    def _claim(self, resume: Callable[[dict[str, Any]], None], parameters: list[Tensor]) -> Path | None:
        path, state, damaged = ranks.on_main(lambda: checkpoints.newest_good(self.checkpoints)) or (None, {}, [])
        if path is not None:
            resume({**state, "shards": shards.read(path, state, parameters) if "shard_files" in state else {}})
        self._serial = ranks.on_main(lambda: self._tidy(state, damaged))
        self.claimed = True
        return path

    def _holds_run(self) -> bool:
        names = (record.MANIFEST, "metrics.csv")
        return any((self.path / name).exists() for name in names) or bool(checkpoints.listed(self.checkpoints))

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
        record.check_version(self.path)

    def _newest_serial(self) -> int:
        return max(map(checkpoints.serial_of, self.checkpoints.glob("[0-9]*-step-*.pt*")), default=0)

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
        if (self.path / record.MANIFEST).exists() and (not state or "logs" in state):
            sizes = state.get("logs", {})
            if not state:
                self._archive_logs()
            for path in self._logs():
                if path.name not in sizes:
                    path.unlink()
                elif path.stat().st_size > sizes[path.name]:
                    os.truncate(path, sizes[path.name])
        if not state:
            (self.path / record.MANIFEST).unlink(missing_ok=True)  # this launch is described anew
        return self._newest_serial()

    def _archive_logs(self) -> None:
        """With no checkpoint the run starts afresh. The logs may be a whole run's, whose checkpoints were deleted."""
        if logs := [path for path in (*self._logs(), self.path / record.MANIFEST) if path.stat().st_size]:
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
        path = self.checkpoints / checkpoints.file_name(self._serial + 1, state["position"]["step"])
        if "shards" in state:
            ranks.on_main(lambda: remove(shards.folder_of(path)))  # a killed run may have begun it
            state["shard_files"] = shards.write(path, state.pop("shards"))
        ranks.on_main(lambda: self._write(state, path))
        self._serial += 1

    def _write(self, state: dict[str, Any], path: Path) -> None:
        try:
            if (self.path / "metrics.csv").exists():
                sync(self.path / "metrics.csv")
            checkpoints.write({**state, "logs": {log.name: log.stat().st_size for log in self._logs()}}, path)
        except (OSError, RuntimeError) as error:
            raise CheckpointError(
                f"The checkpoint {path} could not be written, most likely for lack of disk space: {error}. "
                "The earlier ones are intact. Make room, then call run() again or restart with resume=True."
            ) from error
        self._prune()

    def _prune(self) -> None:
        """Freeing a large file's blocks takes a third as long as writing it, so training does not wait for that."""
        dropped = [
            old.rename(partial_beside(old)) for old in checkpoints.listed(self.checkpoints)[: -self.settings.keep]
        ]
        for parts in list(self.checkpoints.glob("[0-9]*.shards")):
            if not any(parts.with_suffix(suffix).exists() for suffix in (".pt", ".pt.damaged")):
                dropped.append(parts.rename(partial_beside(parts)))
        self._pruning = threading.Thread(target=lambda: list(map(remove, dropped)), name="torchpipe-prune")
        self._pruning.start()

    def _finish_pruning(self) -> None:
        if self._pruning is not None:
            self._pruning.join()
