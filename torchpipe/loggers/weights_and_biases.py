"""The Weights & Biases logger."""

import html
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchpipe.loggers import media
from torchpipe.loggers.base import Logger, Status
from torchpipe.utils.errors import PipelineError, require
from torchpipe.utils.redaction import REDACTED, redact_command
from torchpipe.utils.reprs import short_repr

# wandb drops values whose step is lower than the last, as happens after a resume. So the step is logged as a metric.
STEP = "global_step"
# Any code but 0 marks a run as failed. wandb itself gives 255 for Ctrl-C.
_EXIT_CODES = {"finished": 0, "stopped": 0, "interrupted": 255, "diverged": 1, "failed": 1}


class WandB(Logger):
    """Log to Weights & Biases. It needs the extra ``wandb``.

    Args:
        run: A run from ``wandb.init``, which is left open. Without one, a run is started when the Loop runs, on rank 0
            only, and finished when ``run()`` returns, as failed after an error; a later ``run()`` resumes it.
        options: For ``wandb.init``, such as ``project="digits"`` or ``mode="offline"``.

    Charts use the column ``global_step``. The exit code is 0 also after an early stop, 255 after a signal, and 1 after
    divergence or an error. A run that is started here gets the command line without its secrets, and the host's name
    only through ``WANDB_HOST`` or ``settings=``.
    """

    def __init__(self, run: Any = None, **options: Any) -> None:
        self._wandb = require("wandb", "wandb", "tp.loggers.WandB")
        if run is not None and (options or not hasattr(run, "define_metric")):
            raise PipelineError(
                f"WandB takes a run or the options for one, and got {short_repr(run)}{' and options' * bool(options)}. "
                'Write WandB(wandb.init(...)) or WandB(project="name").'
            )
        self._run, self._owns_run, self._options = run, run is None, options
        self._row: dict[str, Any] = {}

    def open(self, step: int) -> None:
        if self._owns_run:
            self._run = self._start_run()
            self._options = {**self._options, "id": self._run.id, "resume": "allow"}
        self._run.define_metric(STEP, hidden=True)
        self._charted = {STEP}
        self._exit_code = 0

    def _start_run(self) -> Any:
        """Call ``wandb.init`` without the host name, and with a command line whose secrets are redacted."""
        settings = {"host": os.environ.get("WANDB_HOST", REDACTED)}
        command, sys.argv = sys.argv, redact_command(sys.argv)
        try:
            return self._wandb.init(**{"reinit": "create_new", "settings": settings, **self._options})
        finally:
            sys.argv = command

    def hparams(self, values: Mapping[str, Any]) -> None:
        self._run.config.update(dict(values), allow_val_change=True)

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._add(name, value, step, epoch)

    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        self._add(name, self._wandb.Html(f"<pre>{html.escape(value)}</pre>", inject=False), step, epoch)

    def histogram(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        counted = np.histogram(value.numpy(), media.bin_edges(value))
        self._add(name, self._wandb.Histogram(np_histogram=counted), step, epoch)

    def image(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        picture = require("PIL.Image", "images", "Logging an image to W&B").fromarray(value.permute(1, 2, 0).numpy())
        self._add(name, self._wandb.Image(picture), step, epoch)

    def audio(self, name: str, value: tuple[Tensor, int], step: int, epoch: int) -> None:
        # Given samples, wandb would need the package soundfile. It copies a file when its row is logged.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "sound.wav")
            path.write_bytes(media.wav(*value))
            self._add(name, self._wandb.Audio(str(path)), step, epoch)
            self.flush()

    def file(self, path: Path) -> None:
        if "glob" in inspect.signature(self._run.save).parameters:
            self._run.save(path, base_path=path.parent, policy="now", glob=False)
        else:  # earlier versions take each path for a pattern, and upload their own folder at the end
            shutil.copy(path, self._run.dir)

    def _add(self, name: str, value: Any, step: int, epoch: int) -> None:
        """Add a value to the current row. Values of one step share a row, so they can be plotted against each other."""
        if name in self._row or (self._row.get(STEP), self._row.get("epoch")) != (step, epoch):
            self.flush()
        if name not in self._charted:
            self._charted.add(name)
            if "*" not in name:  # which wandb would take for a pattern
                self._run.define_metric(name, step_metric=STEP)
        self._row |= {STEP: step, "epoch": epoch, name: value}

    def flush(self) -> None:
        row, self._row = self._row, {}
        if row:
            self._run.log(row)

    def ended(self, status: Status, reason: str) -> None:
        self._exit_code = _EXIT_CODES[status]

    def close(self) -> None:
        try:
            self.flush()
        finally:
            if self._owns_run and self._run is not None:
                run, self._run = self._run, None
                run.finish(exit_code=self._exit_code)
