"""The run folder: its checkpoints, and who may write to it."""

import contextlib
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from torchpipe.distributed import ranks
from torchpipe.loop.checkpointer import WriteFailed
from torchpipe.storage import checkpoint_files, frozen_files, manifest, reading, shards
from torchpipe.storage.checkpoint_files import Found
from torchpipe.storage.files import PathLike, names_in, partial_beside, remove, remove_partials, set_aside
from torchpipe.storage.lock import locked
from torchpipe.storage.log_files import Logs, without_host
from torchpipe.storage.mirror import FolderMirror
from torchpipe.storage.remote import Located, mirror_of, url_of
from torchpipe.storage.run_files import TABLE, RunFiles, new_mark
from torchpipe.storage.run_record import manifest_in
from torchpipe.utils.errors import CheckpointError, PipelineError, warn, whole_number
from torchpipe.utils.redaction import redact

State = dict[str, Any]

_EVERY = timedelta(minutes=10)


class RunDir(Located):
    """A folder for one run: TensorBoard events, ``metrics.csv``, ``checkpoints/``, and what is needed to repeat it.

    A checkpoint is written at each round's end and on interruption. A RunDir can be used wherever a path can.

    Args:
        path: The folder, or its URL, such as ``"s3://bucket/run"``. The attribute ``path`` is then a local mirror,
            whose files are uploaded in the background after each checkpoint.
        resume: Carry on from the newest good checkpoint, or start afresh where there is none. Without it, a folder
            that holds a run is refused.
        every: Also checkpoint every so many training batches, or after each ``timedelta``. With None, only at
            the end of each epoch.
        keep: How many checkpoints to keep.
        source: Copy the main script and the imported files that git tracks, or a list of files and folders. Secrets in
            them are redacted.
        allow_changes: When resuming, let what was edited in the script since the checkpoint win.
        start_from: A checkpoint or run folder to branch from while this folder has no checkpoint. It is only read.
        save_frozen: Whether the folder stores parameters that are frozen and unchanged. Large ones are stored once,
            beside the checkpoints. With False, a checksum stands for each, and the script has to give the same values.

    Example::

        tp.Loop(train, epochs=3, run_dir=tp.RunDir("runs/first", resume=True, every=100)).run()
    """

    # For pickles from before these options.
    allow_changes = False
    start_from: PathLike | None = None
    save_frozen = True

    def __init__(
        self,
        path: PathLike,
        *,
        resume: bool = False,
        every: int | timedelta | None = _EVERY,
        keep: int = 2,
        source: bool | Iterable[PathLike] = True,
        allow_changes: bool = False,
        start_from: PathLike | None = None,
        save_frozen: bool = True,
    ) -> None:
        self._url = url_of(path)
        self.path = Path(path).expanduser() if self._url is None else mirror_of(self._url)
        self.resume = resume
        self.every = every if every is None or isinstance(every, timedelta) else whole_number("every", every)
        self.keep = whole_number("keep", keep)
        self.source = _source_paths(source) if isinstance(source, (Iterable, os.PathLike)) else bool(source)
        self.allow_changes = allow_changes
        if not isinstance(start_from, (str, os.PathLike, type(None))):
            raise PipelineError(f"start_from takes the path of a checkpoint or a run folder, not {start_from!r}.")
        self.start_from = None if start_from is None else url_of(start_from) or Path(start_from).expanduser()
        self.save_frozen = save_frozen

    @classmethod
    def new(
        cls,
        root: PathLike = "runs",
        *,
        every: int | timedelta | None = _EVERY,
        keep: int = 2,
        source: bool | Iterable[PathLike] = True,
        allow_changes: bool = False,
        start_from: PathLike | None = None,
        save_frozen: bool = True,
    ) -> Self:
        """A fresh subfolder of ``root``, named for the date and time."""
        return cls(
            ranks.on_main(lambda: _fresh_folder(root)),
            every=every,
            keep=keep,
            source=source,
            allow_changes=allow_changes,
            start_from=start_from,
            save_frozen=save_frozen,
        )

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __truediv__(self, name: PathLike) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path) if self._url is None else redact(self._url)

    def __repr__(self) -> str:
        return f"RunDir({str(self)!r}{', resume=True' * self.resume})"


def _source_paths(source: PathLike | Iterable[PathLike]) -> list[Path]:
    given = [source] if isinstance(source, (str, os.PathLike)) else source
    paths = [Path(os.path.abspath(Path(path).expanduser())) for path in given]
    if missing := [path for path in paths if not path.exists()]:
        raise PipelineError(f"source= names {missing[0]}, which does not exist.", "List files and folders to copy.")
    return paths


def _fresh_folder(root: PathLike) -> PathLike:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    if (url := url_of(root)) is not None:
        return f"{url}/{stamp}-{secrets.token_hex(3)}"  # a store cannot reserve a name
    parent = Path(root).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = parent / (stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


class RunFolder:
    """One Loop's use of its RunDir. Only rank 0 touches the disk, apart from a sharded model's parts.

    Args:
        settings: The RunDir.
        shared: The run's.
        to_disk: Gives what is written for a state, on rank 0.

    Attributes:
        claimed: The folder is as this Loop left it.
        may_resume: A run that the folder holds is this Loop's to carry on.
    """

    def __init__(
        self, settings: RunDir, shared: RunFiles, to_disk: Callable[[State, frozen_files.FrozenFiles], State]
    ) -> None:
        self.settings = settings
        self.path = settings.path.absolute()
        self.checkpoints = self.path / checkpoint_files.FOLDER
        self.logs = Logs(self.path)
        self.frozen = frozen_files.FrozenFiles(self.checkpoints)
        url = url_of(settings)
        self.mirror = None if url is None else FolderMirror(url, settings.keep, shared.uploads)
        self.claimed = False
        self.may_resume = settings.resume
        self._shared = shared
        self._to_disk = to_disk
        self._serial = 0
        self._marked_sizes: dict[str, int] | None = None
        self._pruning: threading.Thread | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer for the block."""
        with contextlib.ExitStack() as stack:
            ranks.on_main(lambda: self._lock(stack))
            stack.callback(self._finish_pruning)
            yield

    def newest(self, parameters: list[Tensor]) -> Found | None:
        """The checkpoint to carry on from. A sharded one is read in the layout of ``parameters``."""

        def find() -> Found | None:
            paths = checkpoint_files.listed(self.checkpoints, self._elsewhere())
            found = checkpoint_files.newest_good(paths, None if self.mirror is None else self.mirror.fetch)
            return found and frozen_files.filled(found)

        return reading.on_all_ranks(find, parameters)

    def claim(self, found: Found | None) -> None:
        """Make the folder this Loop's, as it was at the checkpoint that the Loop has loaded."""
        self._serial = ranks.on_main(lambda: self._tidy(found))
        marked = None if found is None else found.state.get("logs before AtEnd")
        self._marked_sizes = marked and without_host(marked)
        if found is not None:
            self._shared.mark = found.state.get("mark")
        self.claimed = True

    def _elsewhere(self) -> list[str]:
        return [] if self.mirror is None else self.mirror.stored_checkpoints()

    def _refuse_a_run(self) -> None:
        if self.mirror is None:
            names = [*names_in(self.path), *names_in(self.checkpoints)]
        else:
            names = [*self.mirror.look(), *self._elsewhere()]
        has_results = TABLE in names or checkpoint_files.named_by_us(names, ".pt")
        if not self.may_resume and (has_results or (manifest.MANIFEST in names and not self._never_started())):
            raise CheckpointError(
                f"{self.settings} already holds a run, and was left as it is. Carry on with "
                f"tp.RunDir({str(self.settings)!r}, resume=True), or start a new one with tp.RunDir.new(folder)."
            )

    def _never_started(self) -> bool:
        """Whether the folder only describes a launch that failed before its loggers were open."""
        described = manifest_in(self.settings)
        return described.get("format") == manifest.FORMAT and "status" not in described

    def _lock(self, stack: contextlib.ExitStack) -> None:
        if self.path.is_file():
            raise PipelineError(f"run_dir={str(self.settings)!r} is a file. Name a folder.")
        if not self.claimed and self.mirror is None:
            self._refuse_a_run()  # before the lock adds its file
        self.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(self.path))
        if self.claimed:
            self._carry_on()
        else:
            self._refuse_a_run()
            if self.mirror is not None:
                self.mirror.pull()
        manifest.check_version(self.path)

    def _carry_on(self) -> None:
        if self._newest_serial() > self._serial or (self.mirror is not None and not self.mirror.is_writer()):
            raise CheckpointError(
                f"Another run has written to {self.settings} since this Loop last did. "
                "Build a new Loop with resume=True to carry on from there."
            )
        if self.mirror is not None:
            self.mirror.claim()
        self.logs.drop_half_row()

    def _newest_serial(self) -> int:
        names = checkpoint_files.named_by_us(
            [*names_in(self.checkpoints), *self._elsewhere()], ".pt", checkpoint_files.DAMAGED
        )
        return checkpoint_files.serial_of(names[-1]) if names else 0

    def _tidy(self, found: Found | None) -> int:
        """Take the folder back to the moment of the checkpoint, so that each point is logged once."""
        if self.mirror is not None:
            self.mirror.claim()
        self.checkpoints.mkdir(exist_ok=True)
        for folder in (self.path, self.checkpoints):
            remove_partials(folder)
        if found is None:
            self._clear()
            return self._newest_serial()
        self.frozen.adopt(found)
        for path in found.damaged:
            path.rename(path.with_suffix(checkpoint_files.DAMAGED))
        # A state that the user saved says nothing of the logs, and those of a folder with no manifest are not ours.
        if "logs" in found.state and (self.path / manifest.MANIFEST).exists():
            self.logs.cut(found.state["logs"])
        self.logs.drop_half_row()
        return self._newest_serial()

    def _clear(self) -> None:
        """Make room for a run that starts afresh."""
        self._shared.mark = self._shared.mark or new_mark()
        if manifest.read(self.path) is not None:
            self.logs.archive(self.path / name for name in manifest.DESCRIPTIONS)
            self.logs.cut({})
            return
        in_the_way = [self.path / name for name in (manifest.MANIFEST, TABLE) if (self.path / name).exists()]
        for path, moved in zip(in_the_way, set_aside(in_the_way)):
            warn(f"{path} is not this run's, which needs that name. It is now {moved.name}.")

    def mark_logs(self) -> None:
        if ranks.rank() == 0:
            self._marked_sizes = self.logs.sizes()

    def cut_logs_to_mark(self) -> None:
        """Drop what AtEnd logged."""
        if ranks.rank() == 0 and self._marked_sizes is not None:
            self.logs.cut(self._marked_sizes)
        self._marked_sizes = None

    def save(self, state: State) -> None:
        """Write a checkpoint, and only then drop old ones. The loggers have been flushed."""
        self._finish_pruning()  # the room may be needed
        path = self.checkpoints / checkpoint_files.file_name(self._serial + 1, state["position"]["step"])
        if "shards" in state:
            ranks.on_main(lambda: remove(shards.folder_of(path)))  # a killed run may have begun it
            state["shard_files"] = shards.write(path, state.pop("shards"))
        ranks.on_main(lambda: self._write(state, path))
        self._serial += 1
        if self.mirror is not None:
            ranks.on_main(self._shared.uploads.report)

    def _write(self, state: State, path: Path) -> None:
        try:
            self.logs.sync()
            checkpoint_files.write({**self._to_disk(state, self.frozen), **self._records()}, path)
        except (OSError, RuntimeError) as error:
            raise WriteFailed(
                f"The checkpoint {path} could not be written, most likely for lack of disk space: {error}. "
                "The earlier ones are intact. Make room, then call run() again or restart with resume=True."
            ) from error
        if self.mirror is not None:
            self.mirror.send()
        self._prune()

    def _records(self) -> Mapping[str, Any]:
        """What a checkpoint notes of the files around it."""
        records = {"logs": self.logs.sizes(), "logs before AtEnd": self._marked_sizes, "mark": self._shared.mark}
        return {key: value for key, value in records.items() if value is not None}

    def _prune(self) -> None:
        """Freeing a large file's blocks takes a third as long as writing it, so training does not wait for that."""
        in_use = [] if self.mirror is None else self.mirror.in_use()
        old = [
            path for path in checkpoint_files.listed(self.checkpoints)[: -self.settings.keep] if path.name not in in_use
        ]
        dropped = [path.rename(partial_beside(path)) for path in old]
        for name in checkpoint_files.named_by_us(names_in(self.checkpoints), ".shards"):
            parts = self.checkpoints / name
            if not any(parts.with_suffix(suffix).exists() for suffix in (".pt", checkpoint_files.DAMAGED)):
                dropped.append(parts.rename(partial_beside(parts)))
        self._pruning = threading.Thread(target=lambda: list(map(remove, dropped)), name="torchpipe-prune")
        self._pruning.start()

    def _finish_pruning(self) -> None:
        if self._pruning is not None:
            self._pruning.join()
