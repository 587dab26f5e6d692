"""TensorBoard events, through tensorboardX or a user's SummaryWriter."""

import os
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchpipe.loggers import media
from torchpipe.loggers.base import Logger, local_path
from torchpipe.storage.files import PathLike, encodable
from torchpipe.utils.errors import require

FILE_MARK = ".torchpipe-"


class TensorBoard(Logger):
    """Write TensorBoard events to a folder, or to a tensorboardX or torch SummaryWriter, which is left open."""

    def __init__(self, target: PathLike | Any) -> None:
        is_folder = isinstance(target, (str, os.PathLike))
        self._folder = os.path.abspath(local_path("TensorBoard", target)) if is_folder else None
        self._writer: Any = target if self._folder is None else None

    def open(self, step: int) -> None:
        if self._folder is not None:
            self._writer = _direct_writer(self._folder, step)

    def hparams(self, values: Mapping[str, Any]) -> None:
        values = {encodable(name): encodable(it) if isinstance(it, str) else it for name, it in values.items()}
        if self._folder is None:
            self._writer.add_hparams(dict(values), {})
            return
        from tensorboardX.summary import hparams

        # `add_hparams` would make a run of its own, apart from the curves. With no experiment written, TensorBoard
        # works out the columns from all runs' values and scalars.
        self._writer.file_writer.add_summary(hparams(dict(values), {})[1])

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._writer.add_scalar(encodable(name), value, step)

    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        self._writer.add_text(encodable(name), encodable(value), step)

    def histogram(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        self._writer.add_histogram(encodable(name), value.numpy(), step)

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


def _direct_writer(folder: str, step: int) -> Any:
    """A SummaryWriter without tensorboardX's background queue, which ``flush`` does not drain.

    Nor is the host's name in its file's name.
    """
    from tensorboardX import SummaryWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter

    os.makedirs(folder, exist_ok=True)

    class File(RecordWriter):  # type: ignore[misc]
        def write_event(self, event: Any) -> None:
            self.write(event.SerializeToString())

        def add_summary(self, summary: Any, global_step: int | None = None, walltime: float | None = None) -> None:
            self.write_event(Event(summary=summary, step=global_step, wall_time=walltime or time.time()))

    # Files opened in the same second would share a name. TensorBoard reads them in the order of their names.
    now = time.time_ns()
    file = File(os.path.join(folder, f"events.out.tfevents.{now // 10**9}{FILE_MARK}{now}"))
    file.write_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
    # This makes a TensorBoard that is already running drop the points that a restart has abandoned.
    file.write_event(Event(step=step + 1, wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))

    class Writer(SummaryWriter):  # type: ignore[misc]
        def _get_file_writer(self) -> Any:
            self.file_writer, self.all_writers = file, {folder: file}
            self._get_comet_logger()  # `close` expects that it was made
            return file

    return Writer(folder)
