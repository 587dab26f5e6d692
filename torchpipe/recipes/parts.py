"""What training and evaluation recipes share: their data, their Step and their report."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchpipe.accumulators import Mean
from torchpipe.base.devices import Device
from torchpipe.base.errors import PipelineError
from torchpipe.callbacks import Log
from torchpipe.core.accumulator import Accumulator
from torchpipe.core.operation import Operation
from torchpipe.data import Feed
from torchpipe.flow import Select
from torchpipe.losses import Weighted
from torchpipe.metrics import Metric
from torchpipe.recipes.steps import Scored, SelfScoring, Supervised
from torchpipe.steps import Precision, Step

Criteria = Callable[..., Any] | Mapping[str, Callable[..., Any]] | None
Metrics = Mapping[str, Callable[..., Any]] | None
AnyStep = Step | type[Step] | Callable[[Any, Any], Any]

DEFAULT_BATCH_SIZE = 32


def batched(data: Any, batch_size: int | None, shuffle: bool = False) -> Any:
    """``data`` as batches. Whatever gives batches already is left alone."""
    parts = list(data.values()) if isinstance(data, Mapping) else list(data) if type(data) is tuple else [data]
    if all(isinstance(part, (Feed, DataLoader)) for part in parts):
        return data
    is_stream = isinstance(data, IterableDataset)
    holds_samples = (isinstance(data, Dataset) and not is_stream) or all(hasattr(part, "shape") for part in parts)
    if batch_size is None and not holds_samples:
        return data
    return Feed(data, DEFAULT_BATCH_SIZE if batch_size is None else batch_size, shuffle=shuffle and not is_stream)


def built_step(step: AnyStep, criterion: Criteria, device: Device | None, precision: Precision | None) -> Step:
    if isinstance(criterion, Mapping):
        criterion = Weighted(criterion)
    if isinstance(step, type) and issubclass(step, Step):
        given: dict[str, Any] = {"device": device, "precision": precision}
        # What was not given is left out of the chain as it prints.
        return step(criterion, **{name: value for name, value in given.items() if value is not None})
    if isinstance(step, Step):
        if criterion is not None or precision is not None or device not in (None, "auto"):
            raise PipelineError(
                f"{step!r} is built already, so give the criterion, device and precision to it. "
                f"Or pass its class: step={type(step).__name__}."
            )
        return step
    if isinstance(step, Operation) or not callable(step):
        raise PipelineError(f"step is a Step, its class, or a function of (module, sample), not {step!r}.")
    if criterion is not None:
        raise PipelineError("A step function computes its own loss. Call the criterion inside it.")
    return Step(device=device, forward=step, precision=precision)


def _select(step: Step, *fields: str) -> Select:
    """By name where the Step is known to give names. A user's own may give a plain tuple."""
    named = isinstance(step, (Supervised, SelfScoring))
    return Select(*fields) if named else Select(**{field: Scored._fields.index(field) for field in fields})


def loss_of(step: Step) -> Select:
    return _select(step, "loss")


def predictions_of(step: Step) -> Select:
    return _select(step, "predictions")


def reports(step: Step, metrics: Metrics) -> list[Operation]:
    """The branches that log a pass: its loss first, then the loss's parts and the metrics."""
    branches: list[Operation] = [loss_of(step) ** Mean() ** Log("loss")]
    if _may_have_parts(step):
        branches.append(Select("losses") ** Mean() ** Log("loss"))
    if isinstance(step, SelfScoring):
        branches.append(Select("metrics") ** Mean() ** Log("metrics"))
    if metrics is not None and not hasattr(metrics, "items"):
        raise PipelineError('metrics maps names to metrics. Write metrics={"accuracy": tp.Accuracy()}.')
    for name, metric in (metrics or {}).items():
        if name == "loss":
            raise PipelineError('The name "loss" is taken by the loss. Give that metric another.')
        if isinstance(metric, Operation) and not isinstance(metric, Accumulator) and not hasattr(metric, "__iter__"):
            raise PipelineError(f"The metric {metric!r} gives a value for each batch. Add ** tp.Mean() to it.")
        gathering = metric if isinstance(metric, Operation) else Metric(metric)
        branches.append(_select(step, "predictions", "targets") ** gathering ** Log(name))
    return branches


def _may_have_parts(step: Step) -> bool:
    is_torchs = type(step.criterion).__module__ == "torch.nn.modules.loss"
    return isinstance(step, (Supervised, SelfScoring)) and not is_torchs
