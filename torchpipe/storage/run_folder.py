"""RunDir, the public settings of a run folder, and RunFolder, which opens that folder for writing."""

import contextlib
import functools
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from torchpipe.distributed import ranks
from torchpipe.storage import checkpoint_files, frozen, manifest, reading
from torchpipe.storage.checkpoint_files import DAMAGED_SUFFIX, CheckpointWriter, LoadedCheckpoint, State
from torchpipe.storage.files import PathLike, is_partial, names_in, remove, set_aside, write_bytes
from torchpipe.storage.folder_mirror import RunFolderMirror
from torchpipe.storage.layout import CHECKPOINTS, MANIFEST, METRICS, RUN_ID
from torchpipe.storage.lock import locked
from torchpipe.storage.log_files import Logs
from torchpipe.storage.remote import MaybeRemote, mirror_of, url_of
from torchpipe.storage.run_files import RunFiles, new_id
from torchpipe.upgrade.run_folders import RUN_DIR_DEFAULTS, without_host_names
from torchpipe.utils.errors import CheckpointError, PipelineError, warn, whole_number
from torchpipe.utils.redaction import redact

_EVERY = timedelta(minutes=10)


class RunDir(MaybeRemote):
    """A folder for one run: TensorBoard events, ``metrics.csv``, ``checkpoints/``, and what is needed to repeat it.

    A checkpoint is written after each epoch and when the run is interrupted. A RunDir can be used as a path.

    Args:
        path: The folder, or its URL, such as ``"s3://bucket/run"``. The attribute ``path`` is then a local mirror,
            whose files are uploaded in the background after each checkpoint.
        resume: Resume from the newest intact checkpoint, or start from scratch if there is none. With False, a folder
            that already holds a run is refused.
        every: Also checkpoint every so many training batches, or after each ``timedelta``. With None, only at
            the end of each epoch.
        keep: How many checkpoints to keep.
        source: Copy the main script and the imported files that git tracks, or a list of files and folders. Secrets in
            them are redacted.
        allow_changes: When resuming, use the script's settings where they differ from the checkpoint's.
        start_from: A checkpoint or run folder to branch from while this folder has no checkpoint. It is only read.
        save_frozen: Whether the folder stores parameters that are frozen and unchanged. Large ones are stored once,
            beside the checkpoints. With False, only checksums are stored, and the script must build the same values.

    The folder is read at the first ``run()`` only.

    **State.** Objects are found through attributes, containers of up to 1,000 items, closures, partials and the globals
    that your functions name. A ``state_dict`` may hold tensors, NumPy values, numbers, strings, paths and the usual
    containers. A list that only collects values is no state, nor is an open file. A module that the run itself creates
    and keeps is refused. Tied weights are stored once.

    **Settings.** A layer or a criterion counts by its constructor's arguments, and by the numbers that its code
    computes a result from. So a logging interval or a timer's start is no setting, unless the code has no source file.
    Nor is an argument that ``time.time``, ``monotonic`` or ``perf_counter`` gave after ``import torchpipe``.

    **A run that changes itself** resumes exactly after pruning with ``torch.nn.utils.prune``, adding or resizing
    buffers, growing its data in ``set_epoch``, or adding parameters that the script has built to an optimizer. So do
    wrapper optimizers, nested schedulers, and metrics that make their state lazily. Replacing a layer by one of another
    shape is refused.

    **With allow_changes**, ``log.txt`` and ``run.json`` record the edits, and the next resume is an ordinary one.

    - A scheduler factory is called again with a new total. A scheduler that watches a value keeps its count and its
      cuts. Parameters keep their moments in any group, but an optimizer of another class starts afresh.
    - A new ``accumulate`` drops the gradients accumulated so far. With a new batch size, a stream that stood inside a
      batch starts its pass over.
    - Operators with state and stages are matched by class and order, and an ambiguous match is refused. A run that an
      edited operator had stopped continues.

    ``start_from`` takes everything but the reason to stop and Save's records. The branch may train on other data of the
    same size, but other validation data needs ``allow_changes``.

    **Frozen parameters** are stored apart if they come to 10 MB and a tenth of all parameters. Buffers, sharded tensors
    and parameters that have changed never are, so each checkpoint reads the frozen values to compare them. No run
    deletes that file. If it is lost, put a copy back, or resume with ``save_frozen=False``. With that option, seed
    whatever is both random and frozen. Save's files are whole unless it has the option too.

    **Damage.** Old checkpoints are dropped only once the new one is synced, and failing to drop one only warns. After a
    full disk, ``run()`` can be called again. A damaged checkpoint is renamed to ``*.damaged``; if none is intact, or
    reading fails, that is an error and nothing is deleted. A damaged ``run.json``, a half-written row and copies of
    checkpoints do not block a resume, and a missing best file is reported. The folder's lock ends with its process. A
    mount without locks or syncing works with a warning.

    **Files.** Checkpoints are named ``<serial>-step-<step>.pt``. ``initial_weights.pt`` has a state dict for each
    module, without sharded tensors and those stored apart. ``log.txt`` is rotated at 1 MiB, in at most three files.
    ``source/`` takes 1 MiB for a file and 10 MiB in all, and no hidden files. ``abandoned-*.zip`` has the logs of a
    start that left no checkpoint, and ``.run-id`` the run's id until a checkpoint holds it. If a file of yours has one
    of these names, yours is renamed to ``earlier-1-<name>``, or the run's gets the prefix ``torchpipe-``. In
    ``run.json``, ``seed`` is ``torch.initial_seed()`` when the Loop was built, ``random_state`` a checksum of torch's
    generator, and ``git`` the script's ``commit`` and whether it is ``dirty``. The host's name is not recorded.

    **Secrets** are also kept out of loggers, errors, warnings and reprs. Names such as ``password``, ``api_key``,
    ``--hf-token`` and all under ``credentials`` count, but not ``tokenizer``, ``max_tokens`` or ``label_key``. So do a
    URL's password, signature or token, what follows ``Bearer``, PEM private keys, and the prefixes ``hf_``, ``ghp_``,
    ``sk-``, ``xoxb-`` and ``glpat-``. Such a value, also from an environment or global variable, is then hidden
    anywhere if it has 8 characters, or 16 if all are letters. Your objects' state is stored as it is, and a pickled
    RunDir or Save holds its whole URL.

    **At a URL** there is no lock: a run stops with an error once it sees another writer. The mirror follows
    ``XDG_CACHE_HOME``, and ``run()`` waits for the last upload. A checkpoint goes up after its logs, and counts only
    once it is whole. Where a rename does not replace its target, as on SMB and WebHDFS, the older file is briefly named
    ``.replaced-<name>``, and a resume can read it. ``simplecache::``, ``filecache::`` and ``blockcache::`` are ignored,
    since they would hide changes. Weights and single checkpoints also load from a signed ``https://`` URL.

    Example::

        tp.Loop(train, epochs=3, run_dir=tp.RunDir("runs/example", resume=True, every=100)).run()
    """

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(RUN_DIR_DEFAULTS | state)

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
        """A RunDir for a new subfolder of ``root``, named for the date and time."""
        return cls(
            ranks.on_main(lambda: _new_subfolder(root)),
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


def _new_subfolder(root: PathLike) -> PathLike:
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    if (url := url_of(root)) is not None:
        return f"{url}/{timestamp}-{secrets.token_hex(3)}"  # a name cannot be reserved at a URL
    parent = Path(root).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = parent / (timestamp if number == 1 else f"{timestamp}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


class RunFolder:
    """A RunDir as one Loop uses it. All ranks call each method, but only rank 0 touches the disk, except for shards.

    Args:
        settings: The RunDir.
        run_files: The state shared with the run's Saves.
        to_disk: Turns a state into what is written. It is called on rank 0.

    Attributes:
        claimed: Whether this Loop has taken the folder over, so that the folder should be as this Loop left it.
        may_resume: Whether this Loop may resume a run that it finds in the folder.
    """

    def __init__(
        self, settings: RunDir, run_files: RunFiles, to_disk: Callable[[frozen.FrozenWeights, State], State]
    ) -> None:
        self.settings = settings
        self.path = settings.path.absolute()
        self.logs = Logs(self.path)
        self.frozen = frozen.FrozenWeights(self.path / CHECKPOINTS, run_files)
        url = url_of(settings)
        self.mirror = None if url is None else RunFolderMirror(url, settings.keep, run_files.uploads)
        upload = None if self.mirror is None else self.mirror.queue_push
        self.checkpoints = CheckpointWriter(self.logs, run_files, functools.partial(to_disk, self.frozen), upload)
        self.claimed = False
        self.may_resume = settings.resume
        self._run_files = run_files

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer during the block. Raise if the folder holds a run that may not be resumed."""
        self.checkpoints.keep = self.settings.keep
        with contextlib.ExitStack() as stack:
            ranks.on_main(lambda: self._lock(stack))
            stack.callback(self.checkpoints.wait_for_pruning)
            yield

    def read_newest(self, parameters: list[Tensor]) -> LoadedCheckpoint | None:
        """Read the checkpoint to resume from, if there is any. Sharded tensors are sharded like ``parameters``."""

        def read() -> LoadedCheckpoint | None:
            paths = checkpoint_files.list_checkpoints(self.checkpoints.path, self._remote_checkpoints())
            download = None if self.mirror is None else self.mirror.download_checkpoint
            checkpoint = checkpoint_files.read_newest(paths, download)
            return checkpoint and frozen.restore_from_files(checkpoint)

        return reading.broadcast(read, parameters)

    def claim(self, checkpoint: LoadedCheckpoint | None) -> None:
        """Take the folder over, and roll it back to the checkpoint that the Loop has loaded."""
        self.checkpoints.serial = ranks.on_main(lambda: self._roll_back(checkpoint))
        sizes = None if checkpoint is None else checkpoint.state.get("logs before AtEnd")
        self.checkpoints.sizes_before_end = sizes and without_host_names(sizes)
        if checkpoint is not None:
            self._run_files.run_id = checkpoint.state.get("mark")

    def drop_at_end_logs(self) -> None:
        """Remove from the logs what AtEnd logged."""
        if ranks.rank() == 0 and self.checkpoints.sizes_before_end is not None:
            self.logs.truncate(self.checkpoints.sizes_before_end)
        self.checkpoints.sizes_before_end = None

    def _lock(self, stack: contextlib.ExitStack) -> None:
        if self.path.is_file():
            raise PipelineError(f"run_dir={str(self.settings)!r} is a file. Name a folder.")
        if not self.claimed and self.mirror is None:
            self._refuse_existing_run()  # before the lock adds its file
        self.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(self.path))
        if self.claimed:
            self._reopen()
        else:
            self._refuse_existing_run()
            if self.mirror is not None:
                self.mirror.pull()
        manifest.check_version(self.path)

    def _refuse_existing_run(self) -> None:
        if self.mirror is None:
            names = [*names_in(self.path), *names_in(self.checkpoints.path)]
        else:
            names = [*self.mirror.all_names(), *self.mirror.remote_checkpoints()]
        has_results = METRICS in names or checkpoint_files.checkpoint_names(names, ".pt")
        if not self.may_resume and (has_results or (MANIFEST in names and not self._never_started())):
            raise CheckpointError(
                f"{self.settings} already holds a run, and was left as it is. Resume it with "
                f"tp.RunDir({str(self.settings)!r}, resume=True), or start a new run with tp.RunDir.new(folder)."
            )

    def _never_started(self) -> bool:
        """Whether the folder only describes a run that failed before its loggers were open."""
        described = manifest.read_latest(self.settings)
        return described.get("format") == manifest.FORMAT and "status" not in described

    def _reopen(self) -> None:
        """Prepare for a further call of ``run()`` on the same Loop."""
        if self._newest_serial() > self.checkpoints.serial or (self.mirror is not None and not self.mirror.is_writer()):
            raise CheckpointError(
                f"Another run has written to {self.settings} since this Loop last did. "
                "Build a new Loop with resume=True to continue from there."
            )
        if self.mirror is not None:
            self.mirror.become_writer()
        self.logs.drop_incomplete_row()

    def _remote_checkpoints(self) -> list[str]:
        return [] if self.mirror is None else self.mirror.remote_checkpoints()

    def _newest_serial(self) -> int:
        names = [*names_in(self.checkpoints.path), *self._remote_checkpoints()]
        serials = map(checkpoint_files.serial_of, checkpoint_files.checkpoint_names(names, ".pt", DAMAGED_SUFFIX))
        return max(serials, default=0)

    def _roll_back(self, checkpoint: LoadedCheckpoint | None) -> int:
        """Undo what was written after ``checkpoint``. Returns the newest serial number that is in use."""
        if self.mirror is not None:
            self.mirror.become_writer()
        self.checkpoints.path.mkdir(exist_ok=True)
        for folder in (self.path, self.checkpoints.path):
            for name in filter(is_partial, names_in(folder)):  # the temporary files of killed processes
                remove(folder / name)
        if checkpoint is None:
            self._clear()
            return self._newest_serial()
        self.frozen.reuse_files(checkpoint)
        for path in checkpoint.damaged:
            path.rename(path.with_suffix(DAMAGED_SUFFIX))
        # A state that the user saved has no log sizes, and logs in a folder without a manifest are not torchpipe's.
        if "logs" in checkpoint.state and (self.path / MANIFEST).exists():
            self.logs.truncate(checkpoint.state["logs"])
        self.logs.drop_incomplete_row()
        return self._newest_serial()

    def _clear(self) -> None:
        """Make room for a run that starts from scratch, without losing any file."""
        # A launch that died before its first checkpoint has left its id, and perhaps weight files that carry it.
        path = self.path / RUN_ID
        earlier = re.fullmatch(rb"[0-9a-f]+", path.read_bytes()) if path.exists() else None
        self._run_files.run_id = self._run_files.run_id or (earlier[0].decode() if earlier else new_id())
        write_bytes(path, self._run_files.run_id.encode())
        if manifest.read(self.path) is not None:
            self.logs.archive(self.path / name for name in manifest.DESCRIPTIONS)
            self.logs.truncate({})
            return
        in_the_way = [self.path / name for name in (MANIFEST, METRICS) if (self.path / name).exists()]
        for path, moved in zip(in_the_way, set_aside(in_the_way)):
            warn(f"{path} does not belong to this run, which needs that name. The file is now {moved.name}.")
