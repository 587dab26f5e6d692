"""Scalars as rows of a CSV file."""

import csv
import os
from pathlib import Path
from typing import Any, TextIO

from torchpipe.loggers.base import Logger, local_path
from torchpipe.storage.files import PathLike, csv_text

COLUMNS = ("name", "epoch", "step", "value")


class CSV(Logger):
    """Append each scalar to a file, as a row ``name,epoch,step,value``."""

    def __init__(self, path: PathLike) -> None:
        self.path = local_path("CSV", path)
        self._file: TextIO | None = None
        self._rows: Any = None

    def open(self, step: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a", newline="", encoding="utf-8")
        self._rows = csv.writer(self._file)
        if self._file.tell() == 0:
            self._rows.writerow(COLUMNS)
        elif not _ends_a_line(self.path):
            self._rows.writerow(())  # a killed run's half row would swallow the next

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._rows.writerow((csv_text(name), epoch, step, value))

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() in b"\r\n"
