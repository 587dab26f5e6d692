"""Reading what a run folder says of its run, which may still be going on."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchpipe.core.metrics_buffer import Record
from torchpipe.loggers.table import COLUMNS
from torchpipe.storage.files import PathLike, from_csv_text
from torchpipe.storage.remote import readable, url_of
from torchpipe.storage.run_files import MANIFEST, TABLE
from torchpipe.utils.errors import CheckpointError


def records_in(run_dir: PathLike) -> Iterator[Record]:
    """The rows of ``metrics.csv``."""
    path = _inside(run_dir, TABLE)
    try:
        with readable(path) as local:
            content = local.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(
            f"There is no {path}.", "Name the folder of a run, as it was given to run_dir=."
        ) from None
    repair = "If another program has saved it, put the run's own file back."
    # A run may be in the middle of writing its last row.
    whole_rows = content[: content.rfind(b"\n") + 1]
    try:
        rows = csv.reader(io.StringIO(whole_rows.decode("utf-8-sig"), newline=""))
        if tuple(header := next(rows, COLUMNS)) != COLUMNS:
            raise ValueError(f"it begins with {','.join(header)[:80]!r}")
        for name, epoch, step, value in filter(any, rows):
            yield Record(from_csv_text(name), float(value), "scalar", int(step), int(epoch))
    except (ValueError, csv.Error) as error:
        raise CheckpointError(f"{path} is not UTF-8 with rows of {','.join(COLUMNS)}: {error}.", repair) from error


def manifest_in(run_dir: PathLike) -> dict[str, Any]:
    """``run.json``, with the hyperparameters of the latest launch. The curves need neither."""
    try:
        with readable(_inside(run_dir, MANIFEST)) as local:
            manifest = json.loads(local.read_bytes())
        return {**manifest, "hparams": dict([manifest, *manifest.get("changes", ())][-1]["hparams"])}
    except (FileNotFoundError, ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return {"hparams": {}}


def _inside(run_dir: PathLike, name: str) -> PathLike:
    url = url_of(run_dir)
    return Path(run_dir, name) if url is None else f"{url}/{name}"
