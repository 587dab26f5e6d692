"""Train PyTorch models with small operators that chain with ``**``."""

import importlib
from typing import TYPE_CHECKING, Any

from torchpipe import accumulators, callbacks, data, distributed, flow, loggers, metrics, pytorch, steps
from torchpipe.accumulators import Collect, Max, Mean, Min, Std, Sum, Worst
from torchpipe.callbacks import EarlyStop, Log, OnBest, Save, StopAfter, StopOnNan, Unfreeze, Watch
from torchpipe.core.context import Context, context
from torchpipe.core.node import SKIP
from torchpipe.core.operation import Operation, Pipeline
from torchpipe.core.stateful import Stateful
from torchpipe.core.traits import Traits
from torchpipe.data import Feed, rng
from torchpipe.flow import Every, Flatten, If, Lambda, Select, Split, To, ToAll
from torchpipe.loop.epoch import Epoch
from torchpipe.loop.loop import Loop
from torchpipe.metrics import Accuracy, Metric
from torchpipe.ops.accumulators import Accumulator
from torchpipe.ops.stages import AtEnd, AtStart, Repeat
from torchpipe.ops.wrappers import Evaluating, OnMain
from torchpipe.pytorch import (
    EMA,
    Backward,
    ClipGrad,
    Detach,
    GradNorm,
    Optimize,
    PerUpdate,
    Schedule,
    SkipSpikes,
    UpdateGradScaler,
    ZeroGrad,
)
from torchpipe.report.comparing import compare
from torchpipe.report.history import History
from torchpipe.steps import Step, WholeBatch
from torchpipe.storage.reading import load_checkpoint
from torchpipe.storage.run_folder import RunDir
from torchpipe.upgrade import pickles as _pickles
from torchpipe.utils import torchtraining_names as _other_names
from torchpipe.utils.errors import CheckpointError, NonFiniteError, PipelineError, TorchpipeWarning
from torchpipe.utils.version import __version__

if TYPE_CHECKING:
    from torchpipe import detection as detection
    from torchpipe import export as export
    from torchpipe import layers as layers
    from torchpipe import losses as losses
    from torchpipe import models as models
    from torchpipe import recipes as recipes
    from torchpipe import testing as testing
    from torchpipe.diagnose import check, explain, find_learning_rate, profile
    from torchpipe.models import seed
    from torchpipe.recipes import evaluate, fit, predict, recipe
    from torchpipe.sweeps import Runs, diff, sweep

_pickles.alias_moved_modules()

_TOOLBOXES = ("detection", "export", "layers", "losses", "models", "recipes", "testing")
_LOADED_ON_FIRST_USE = {
    "Runs": "sweeps",
    "check": "diagnose",
    "diff": "sweeps",
    "evaluate": "recipes",
    "explain": "diagnose",
    "find_learning_rate": "diagnose",
    "fit": "recipes",
    "predict": "recipes",
    "profile": "diagnose",
    "recipe": "recipes",
    "seed": "models",
    "sweep": "sweeps",
}

__all__ = [
    "EMA",
    "SKIP",
    "Accumulator",
    "Accuracy",
    "AtEnd",
    "AtStart",
    "Backward",
    "CheckpointError",
    "ClipGrad",
    "Collect",
    "Context",
    "Detach",
    "EarlyStop",
    "Epoch",
    "Evaluating",
    "Every",
    "Feed",
    "Flatten",
    "GradNorm",
    "History",
    "If",
    "Lambda",
    "Log",
    "Loop",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "NonFiniteError",
    "OnBest",
    "OnMain",
    "Operation",
    "Optimize",
    "PerUpdate",
    "Pipeline",
    "PipelineError",
    "Repeat",
    "RunDir",
    "Runs",
    "Save",
    "Schedule",
    "Select",
    "SkipSpikes",
    "Split",
    "Stateful",
    "Std",
    "Step",
    "StopAfter",
    "StopOnNan",
    "Sum",
    "To",
    "ToAll",
    "TorchpipeWarning",
    "Traits",
    "Unfreeze",
    "UpdateGradScaler",
    "Watch",
    "WholeBatch",
    "Worst",
    "ZeroGrad",
    "__version__",
    "accumulators",
    "callbacks",
    "check",
    "compare",
    "context",
    "data",
    "diff",
    "distributed",
    "evaluate",
    "explain",
    "find_learning_rate",
    "fit",
    "flow",
    "load_checkpoint",
    "loggers",
    "metrics",
    "predict",
    "profile",
    "pytorch",
    "recipe",
    "rng",
    "seed",
    "steps",
    "sweep",
]


if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in _TOOLBOXES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _LOADED_ON_FIRST_USE:
            return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_FIRST_USE[name]}"), name)
        raise _other_names.missing(__name__, name)

    # These modules have namesakes in torchtraining.
    for _module in (accumulators, callbacks, metrics):
        _module.__getattr__ = _other_names.refuser(_module.__name__)


def __dir__() -> list[str]:
    return sorted([*__all__, *_TOOLBOXES])
