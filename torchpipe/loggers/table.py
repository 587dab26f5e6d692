"""Scalars as rows of a CSV file."""

import csv
from pathlib import Path
from typing import Any, TextIO

from torchpipe.base.files import PathLike, csv_text
from torchpipe.loggers.base import Logger

COLUMNS = ("name", "epoch", "step", "value")


class CSV(Logger):
    """Append each scalar to a file, as a row ``name,epoch,step,value``."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._file: TextIO | None = None
        self._rows: Any = None

    def open(self, step: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a", newline="", encoding="utf-8")
        self._rows = csv.writer(self._file)
        if self._file.tell() == 0:
            self._rows.writerow(COLUMNS)

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._rows.writerow((csv_text(name), epoch, step, value))

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
