"""A run folder's logs. A checkpoint notes their lengths, and a restart cuts them back, so each point is there once."""

import contextlib
import logging.handlers
import os
import re
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torchpipe.loggers import CSV, TensorBoard
from torchpipe.loggers.base import GuardedLogger
from torchpipe.loggers.tensorboard import FILE_MARK
from torchpipe.storage.files import atomic, encodable, names_in, sync
from torchpipe.storage.run_files import TABLE
from torchpipe.utils.redaction import redact

TEXT_LOG = "log.txt"
TEXT_LOG_BYTES = 1 << 20

_EVENTS = re.compile(rf"events\..*{re.escape(FILE_MARK)}[0-9]+")
_HOST = re.compile(rf"(?<=tfevents\.[0-9]{{10}})\..*(?={re.escape(FILE_MARK)})")
_ROW_BYTES = 1 << 16


def is_log(name: str) -> bool:
    """Whether a file of this name is cut back."""
    return name == TABLE or _EVENTS.fullmatch(name) is not None


def without_host(sizes: Mapping[str, int]) -> dict[str, int]:
    """The lengths of log files, by names that hold no host name. Event files of layout 2 have one."""
    return {_HOST.sub("", name): size for name, size in sizes.items()}


class Logs:
    """The logs in one folder. Only rank 0 uses them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.loggers = [GuardedLogger(TensorBoard(folder)), GuardedLogger(CSV(folder / TABLE))]
        self._text: logging.Handler | None = None

    @contextlib.contextmanager
    def text_open(self) -> Iterator[None]:
        """Keep ``log.txt`` open for the block."""
        text = self._text = logging.handlers.RotatingFileHandler(
            self.folder / TEXT_LOG, maxBytes=TEXT_LOG_BYTES, backupCount=2, encoding="utf-8"
        )
        text.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        try:
            yield
        finally:
            self._text = None
            text.close()

    def note(self, line: str) -> None:
        """Add a line to the text log."""
        if self._text is not None:
            self._text.handle(logging.makeLogRecord({"msg": encodable(redact(line))}))

    def _paths(self) -> list[Path]:
        return [self.folder / name for name in names_in(self.folder) if is_log(name)]

    def sizes(self) -> dict[str, int]:
        return without_host({path.name: path.stat().st_size for path in self._paths()})

    def sync(self) -> None:
        if (self.folder / TABLE).exists():
            sync(self.folder / TABLE)

    def cut(self, sizes: Mapping[str, int]) -> None:
        """A file that came later is emptied and stays: a live TensorBoard never gets past one that has vanished."""
        sizes = without_host(sizes)
        for path in self._paths():
            if path.stat().st_size > (size := sizes.get(_HOST.sub("", path.name), 0)):
                os.truncate(path, size)

    def drop_half_row(self) -> None:
        """A full disk or a power cut may leave one, whose value would read as another number."""
        with contextlib.suppress(FileNotFoundError), (self.folder / TABLE).open("r+b") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _ROW_BYTES))
            tail = file.read()
            if tail and not tail.endswith(b"\n"):
                file.truncate(start + tail.rfind(b"\n") + 1)

    def archive(self, more: Iterable[Path]) -> None:
        """With no checkpoint the run starts afresh. The logs may be a whole run's, whose checkpoints were deleted."""
        paths = [path for path in (*self._paths(), *more) if path.exists() and path.stat().st_size]
        if not paths:
            return
        with (
            atomic(self.folder / f"abandoned-{time.time_ns()}.zip") as temporary,
            zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive,
        ):
            for path in paths:
                archive.write(path, path.name)
