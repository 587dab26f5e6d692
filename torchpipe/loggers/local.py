"""The loggers that write to the local disk, and that every run folder has: TensorBoard, CSV and the run's status."""

import collections
import csv
import functools
import os
import time
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchpipe.core.metrics_buffer import WATCH, WATCHED_QUANTITIES, split_layer
from torchpipe.loggers import media
from torchpipe.loggers.base import Logger, Status
from torchpipe.storage import manifest
from torchpipe.storage.files import PathLike, Unwritten, csv_text, encodable
from torchpipe.storage.layout import EVENT_FILE_TAG, METRICS, METRICS_COLUMNS
from torchpipe.storage.log_files import Logs, read_metrics
from torchpipe.storage.remote import url_of
from torchpipe.utils.errors import PipelineError, require

_LARGEST_BIN = 1e19  # TensorBoard's usual bins end soon after, and leave out what is larger


def run_folder_loggers(logs: Logs, recorder: Any) -> list[Logger]:
    """The loggers of a run folder. ``recorder`` is the Recorder of the run's History."""
    events, table = TensorBoard(logs.folder), CSV(logs.folder / METRICS)
    events._unwritten = table._unwritten = logs.unwritten
    return [events, table, RunStatus(logs, recorder)]


class RunStatus(Logger):
    """Records in ``run.json`` how the run ended, and which metrics should rise or fall. A kill leaves "running".

    If the user logs under an automatic name, such as ``train/lr``, the automatic values end there. ``automatic rows``
    then says how many of that name's first rows in ``metrics.csv`` are not the user's.
    """

    def __init__(self, logs: Logs, recorder: Any) -> None:
        self._folder, self._unwritten = logs.folder, logs.unwritten
        self._recorder = recorder
        self._automatic_rows: dict[str, int] = {}
        self._written: Mapping[str, str] = {}

    def open(self, step: int) -> None:
        manifest.update(self._folder, status="running", reason=None)

    def flush(self) -> None:
        if (taken := self._recorder.taken_names()).keys() != self._automatic_rows.keys():
            self._unwritten.flush()
            rows = collections.Counter(name for name, *_ in read_metrics(self._folder))
            self._automatic_rows = {name: max(0, rows[name] - count) for name, count in taken.items()}
            manifest.update(self._folder, **{"automatic rows": self._automatic_rows})
        if (directions := self._recorder.known_directions()) != self._written:
            manifest.update(self._folder, directions=directions)
            self._written = directions

    def ended(self, status: Status, reason: str) -> None:
        self.flush()
        manifest.update(self._folder, status=status, reason=reason)


class CSV(Logger):
    """Append each scalar to a file, as a row ``name,epoch,step,value``.

    Values keep all their digits. A name that a spreadsheet would take for a formula gets a ``'`` in front.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = _local_path("CSV", path)
        self._unwritten = Unwritten()
        self._rows: Any = None

    def open(self, step: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("ab").close()
        self._unwritten.flush()
        self._rows = csv.writer(types.SimpleNamespace(write=lambda row: self._unwritten.add(self.path, row.encode())))
        if not self.path.stat().st_size:
            self._rows.writerow(METRICS_COLUMNS)
        elif not _ends_with_newline(self.path):
            self._rows.writerow(())  # or the next row would be joined to the incomplete row of a killed run

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._rows.writerow((csv_text(name), epoch, step, value))

    def flush(self) -> None:
        self._unwritten.flush()

    def close(self) -> None:
        self.flush()


class TensorBoard(Logger):
    """Write TensorBoard events to a folder, or to a tensorboardX or torch SummaryWriter, which is left open.

    tensorboardX turns characters other than letters, digits and ``_-./`` in a name into ``_``.
    """

    def __init__(self, target: PathLike | Any) -> None:
        is_folder = isinstance(target, (str, os.PathLike))
        self._folder = os.path.abspath(_local_path("TensorBoard", target)) if is_folder else None
        self._writer: Any = target if self._folder is None else None
        self._has_layer_charts = False
        self._unwritten = Unwritten()

    def open(self, step: int) -> None:
        if self._folder is not None:
            self._writer = _direct_writer(self._folder, step, self._unwritten)

    def hparams(self, values: Mapping[str, Any]) -> None:
        values = {encodable(name): encodable(it) if isinstance(it, str) else it for name, it in values.items()}
        if self._folder is None:
            self._writer.add_hparams(dict(values), {})
            return
        from tensorboardX.summary import hparams

        # `add_hparams` would create a separate run, without the curves. Since no experiment summary is written,
        # TensorBoard derives the columns from the hyperparameters and scalars of all runs.
        self._writer.file_writer.add_summary(hparams(dict(values), {})[1])

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        if not self._has_layer_charts and split_layer(name)[1] and self._folder is not None:
            # The tab "Custom Scalars" then has one chart of all layers for each quantity.
            charts = {each: ["Multiline", [f".*{WATCH}/{each}/"]] for each in WATCHED_QUANTITIES}
            self._writer.add_custom_scalars({WATCH: charts})
            self._has_layer_charts = True
        self._writer.add_scalar(encodable(name), value, step)

    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        self._writer.add_text(encodable(name), encodable(value), step)

    def histogram(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        bins = {"bins": media.bin_edges(value)} if value.abs().max() > _LARGEST_BIN else {}
        with np.errstate(over="ignore"):  # in the sum of squares
            self._writer.add_histogram(encodable(name), value.numpy(), step, **bins)

    def image(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        require("PIL", "images", "Logging an image to TensorBoard")
        self._writer.add_image(encodable(name), value.numpy(), step)

    def audio(self, name: str, value: tuple[Tensor, int], step: int, epoch: int) -> None:
        samples, rate = value
        name = encodable(name)
        if not any(base.__module__.startswith("tensorboardX") for base in type(self._writer).__mro__):
            self._writer.add_audio(name, samples, step, rate)
            return
        from tensorboardX.proto.summary_pb2 import Summary

        # tensorboardX would need the package soundfile for this.
        audio = Summary.Audio(
            sample_rate=rate,
            num_channels=1,
            length_frames=len(samples),
            encoded_audio_string=media.wav(samples, rate),
            content_type="audio/wav",
        )
        self._writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=name, audio=audio)]), step)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        self.flush()
        if self._folder is not None and self._writer is not None:
            writer, self._writer = self._writer, None
            writer.close()


def _local_path(logger: str, path: PathLike) -> Path:
    """The path that a logger appends to. A URL is refused, but a RunDir at a URL stands for its local mirror."""
    if (url := url_of(os.fspath(path))) is not None:
        raise PipelineError(
            f"{logger} writes to this machine's disk, and {url!r} is a URL.",
            "Give the Loop a run_dir at that URL: it gets TensorBoard events and metrics.csv.",
        )
    return Path(path).expanduser()


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() in b"\r\n"


def _direct_writer(folder: str, step: int, unwritten: Unwritten) -> Any:
    """A SummaryWriter without tensorboardX's queue, which ``flush`` does not drain. The file name omits the host."""
    from tensorboardX import SummaryWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter

    os.makedirs(folder, exist_ok=True)

    class File(RecordWriter):  # type: ignore[misc]
        def __init__(self, path: Path) -> None:
            path.touch()
            self._writer = types.SimpleNamespace(write=functools.partial(unwritten.add, path))
            self.flush = self.close = unwritten.flush

        def write_event(self, event: Any) -> None:
            self.write(event.SerializeToString())

        def add_summary(self, summary: Any, global_step: int | None = None, walltime: float | None = None) -> None:
            self.write_event(Event(summary=summary, step=global_step, wall_time=walltime or time.time()))

    # Files opened in the same second would share a name. TensorBoard reads them in the order of their names.
    now = time.time_ns()
    file = File(Path(folder, f"events.out.tfevents.{now // 10**9}{EVENT_FILE_TAG}{now}"))
    file.write_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
    # This makes a TensorBoard that is already running drop the points after the step that the run resumes from.
    file.write_event(Event(step=step + 1, wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))

    class Writer(SummaryWriter):  # type: ignore[misc]
        def _get_file_writer(self) -> Any:
            self.file_writer, self.all_writers = file, {folder: file}
            self._get_comet_logger()  # `close` expects this logger to exist
            return file

    return Writer(folder)
