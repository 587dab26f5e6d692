"""Loggers, which receive the values that a run logs.

``Loop(loggers=...)`` takes any of these, your own :class:`Logger`, a SummaryWriter, a ``logging.Logger``, or a
function ``fn(name, value, step)``, which is called for each number.
"""

from torchpipe.loggers.base import Logger
from torchpipe.loggers.local import CSV, TensorBoard
from torchpipe.loggers.mlflow_tracking import MLflow
from torchpipe.loggers.weights_and_biases import WandB

__all__ = ["CSV", "Logger", "MLflow", "TensorBoard", "WandB"]
