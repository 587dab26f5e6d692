"""The logs in a run folder: the text log, and truncating and reading the metric logs.

A checkpoint records the size of each metric log. A resume truncates the logs to those sizes, so no value appears twice.
"""

import contextlib
import csv
import io
import logging.handlers
import os
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torchpipe.storage.files import PathLike, Unwritten, atomic, encodable, from_csv_text, names_in
from torchpipe.storage.layout import METRIC_LOG, METRICS, METRICS_COLUMNS, TEXT_LOG
from torchpipe.storage.remote import join, read_bytes
from torchpipe.upgrade.run_folders import HOST_NAME, without_host_names
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.redaction import redact

TEXT_LOG_BYTES = 1 << 20
_MAX_ROW_BYTES = 1 << 16


class Logs:
    """The logs in one run folder. Only rank 0 uses this class."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unwritten = Unwritten()
        self._handler: logging.Handler | None = None

    @contextlib.contextmanager
    def text_log_open(self) -> Iterator[None]:
        """Keep ``log.txt`` open during the block."""
        handler = self._handler = logging.handlers.RotatingFileHandler(
            self.folder / TEXT_LOG, maxBytes=TEXT_LOG_BYTES, backupCount=2, encoding="utf-8"
        )
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        # A failing disk is reported by the next checkpoint, with the repair.
        handler.handleError = lambda record: None  # type: ignore[method-assign]
        try:
            yield
        finally:
            self._handler = None
            with contextlib.suppress(OSError):
                handler.close()

    def note(self, line: str) -> None:
        """Add a line to ``log.txt``, with secrets redacted."""
        if self._handler is not None:
            self._handler.handle(logging.makeLogRecord({"msg": encodable(redact(line))}))

    def _metric_logs(self) -> list[Path]:
        return [self.folder / name for name in names_in(self.folder) if METRIC_LOG.fullmatch(name)]

    def truncate(self, sizes: Mapping[str, int]) -> None:
        """Truncate the metric logs. A newer file is emptied, not deleted: a running TensorBoard would get stuck."""
        self.unwritten.flush()
        sizes = without_host_names(sizes)
        for path in self._metric_logs():
            if path.stat().st_size > (size := sizes.get(HOST_NAME.sub("", path.name), 0)):
                os.truncate(path, size)

    def drop_incomplete_row(self) -> None:
        """A full disk or a power cut may cut off the last row of ``metrics.csv``, whose value would then be wrong."""
        self.unwritten.flush()
        with contextlib.suppress(FileNotFoundError), (self.folder / METRICS).open("r+b") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_ROW_BYTES))
            tail = file.read()
            if tail and not tail.endswith(b"\n"):
                file.truncate(start + tail.rfind(b"\n") + 1)

    def archive(self, more: Iterable[Path]) -> None:
        """Zip the metric logs and ``more``. They may be those of a finished run whose checkpoints were deleted."""
        if paths := [path for path in (*self._metric_logs(), *more) if path.exists() and path.stat().st_size]:
            with (
                atomic(self.folder / f"abandoned-{time.time_ns()}.zip") as temporary,
                zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive,
            ):
                for path in paths:
                    archive.write(path, path.name)


def read_metrics(run_dir: PathLike) -> Iterator[tuple[str, int, int, float]]:
    """The ``(name, epoch, step, value)`` rows of ``metrics.csv``. The folder may be a URL, and its run may be live."""
    path = join(run_dir, METRICS)
    try:
        content = read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"There is no {path}. Name the folder of a run, as it was given to run_dir=.") from None
    complete_rows = content[: content.rfind(b"\n") + 1]  # the run may be writing its last row
    try:
        rows = csv.reader(io.StringIO(complete_rows.decode("utf-8-sig"), newline=""))
        if tuple(header := next(rows, METRICS_COLUMNS)) != METRICS_COLUMNS:
            raise ValueError(f"it begins with {','.join(header)[:80]!r}")
        for name, epoch, step, value in filter(any, rows):
            if max(abs(int(epoch)), abs(int(step))) >> 63:
                raise ValueError(f"line {rows.line_num} has an impossible epoch or step")
            yield from_csv_text(name), int(epoch), int(step), float(value)
    except (ValueError, csv.Error) as error:
        raise CheckpointError(
            f"{path} is not UTF-8 with rows of {','.join(METRICS_COLUMNS)}: {error}.",
            "If another program has saved it, put the run's own file back.",
        ) from error
