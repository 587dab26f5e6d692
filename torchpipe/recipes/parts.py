"""What training and evaluation recipes share: their data, their Step and their report."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchpipe.core.operation import Operation
from torchpipe.data import Feed
from torchpipe.losses import Weighted
from torchpipe.ops import flow
from torchpipe.ops.accumulators import Accumulator, Mean
from torchpipe.ops.any_metric import Metric
from torchpipe.ops.log import Log
from torchpipe.ops.steps import Precision, Step
from torchpipe.recipes.steps import Scored, SelfScoring, Supervised
from torchpipe.utils.devices import STREAMED, Device, device_of
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr

Criteria = Callable[..., Any] | Mapping[str, Callable[..., Any]] | None
Metrics = Mapping[str, Callable[..., Any]] | None
AnyStep = Step | type[Step] | Callable[[Any, Any], Any]
Collate = Callable[[list[Any]], Any] | None
Size = Callable[[Any], Any] | None

DEFAULT_BATCH_SIZE = 32


def batched(data: Any, batch_size: int | None, shuffle: bool = False, **options: Any) -> Any:
    """``data`` as batches, with those ``options`` of a Feed that are set. Whatever gives batches is left alone."""
    options = {name: value for name, value in options.items() if value}
    if not _needs_batching(data, batch_size, "collate" in options):
        return data
    shuffle = shuffle and not isinstance(data, IterableDataset)
    return Feed(data, DEFAULT_BATCH_SIZE if batch_size is None else batch_size, shuffle=shuffle, **options)


def device_to_copy_to(step: Step, module: Any, size: Size) -> Device | None:
    """Where a Feed should copy batches ahead to. ``size`` must get them on the host, or it would wait for each."""
    device = step.device or device_of(module)
    return device if device is not None and device.type in STREAMED and size is None else None


def _needs_batching(data: Any, batch_size: int | None, has_collate: bool) -> bool:
    parts = list(data.values()) if isinstance(data, Mapping) else list(data) if type(data) is tuple else [data]
    if all(isinstance(part, (Feed, DataLoader)) for part in parts):
        return False
    is_indexed = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    return batch_size is not None or has_collate or is_indexed or all(hasattr(part, "shape") for part in parts)


def check_used(has_samples: bool, **options: Any) -> None:
    """Refuse options for making batches where all the data is in batches already."""
    unused = [f"{name}=" for name, value in options.items() if value]
    if unused and not has_samples:
        raise PipelineError(
            f"The data is in batches already, so {' and '.join(unused)} would do nothing.",
            "Set that on your Feed or DataLoader, or give the samples with batch_size=.",
        )


def built_steps(
    step: AnyStep, valid_step: AnyStep | None, criterion: Criteria, device: Device | None, precision: Precision | None
) -> tuple[Step, Step]:
    """The Steps of training and validation. An option is refused only if neither can take it."""
    if valid_step is None:
        return (built := built_step(step, criterion, device, precision)), built

    def build(own: AnyStep, other: AnyStep, name: str) -> Step:
        own_criterion = None if isinstance(other, type) and not isinstance(own, type) else criterion
        if isinstance(own, Step) and not isinstance(other, Step):
            return built_step(own, own_criterion, None, None, name)
        return built_step(own, own_criterion, device, precision, name)

    return build(step, valid_step, "step"), build(valid_step, step, "valid_step")


def built_step(
    step: AnyStep, criterion: Criteria, device: Device | None, precision: Precision | None, option: str = "step"
) -> Step:
    if isinstance(criterion, (list, tuple)):
        raise PipelineError(
            "Several criteria need names, in a mapping.", 'Write criterion={"l1": nn.L1Loss(), "l2": nn.MSELoss()}.'
        )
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
                f"Or pass its class: {option}={type(step).__name__}."
            )
        return step
    if isinstance(step, Operation) or not callable(step):
        raise PipelineError(f"{option} is a Step, its class, or a function of (module, sample), not {step!r}.")
    if criterion is not None:
        raise PipelineError("A step function computes its own loss. Call the criterion inside it.")
    return Step(device=device, forward=step, precision=precision)


class Select(flow.Select):
    """Picks from what a user's own step gives. A tensor has entries too, and they would pass for the fields."""

    traits = flow.Select.traits

    def forward(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            raise PipelineError(
                f"step= must give (loss, predictions, targets), and gave a mapping with the keys {list(data)}.",
                'Return (loss, None, None), and log other values with tp.context().log("name", value).',
            )
        first = data[0] if isinstance(data, (tuple, list)) and data else None
        if hasattr(data, "shape") or (isinstance(first, Tensor) and first.ndim > 1 and self.keys == (1,)):
            raise PipelineError(
                f"step= must give (loss, predictions, targets), and gave {short_repr(data)}.",
                "With only predictions to give, return (None, predictions, None).",
            )
        return super().forward(data)


def _select(step: Step, *fields: str) -> flow.Select:
    """By name where the Step is known to give names. A user's own may give a plain tuple."""
    named = isinstance(step, (Supervised, SelfScoring))
    return flow.Select(*fields) if named else Select(**{field: Scored._fields.index(field) for field in fields})


def loss_of(step: Step) -> flow.Select:
    return _select(step, "loss")


def predictions_of(step: Step) -> flow.Select:
    return _select(step, "predictions")


def named_metrics(option: str, metrics: Metrics) -> dict[str, Callable[..., Any]]:
    if metrics is not None and not hasattr(metrics, "items"):
        raise PipelineError(f'{option} maps names to metrics. Write {option}={{"accuracy": tp.Accuracy()}}.')
    return {} if metrics is None else dict(metrics.items())


def reports(step: Step, metrics: Metrics, needs_loss: bool = True) -> list[Operation]:
    """The branches that log a pass: its loss, the loss's parts and the metrics. Metrics may make the loss optional."""
    loss = loss_of(step) ** Mean() ** Log("loss")
    branches: list[Operation] = [loss if needs_loss or not metrics else flow.If(_has_loss, loss)]
    if _may_have_parts(step):
        branches.append(flow.Select("losses") ** Mean() ** Log("loss"))
    if isinstance(step, SelfScoring):
        branches.append(flow.Select("metrics") ** Mean() ** Log("metrics"))
    for name, metric in named_metrics("metrics", metrics).items():
        if name == "loss":
            raise PipelineError('The name "loss" is taken by the loss. Give that metric another.')
        if isinstance(metric, Operation) and not isinstance(metric, Accumulator) and not hasattr(metric, "__iter__"):
            raise PipelineError(f"The metric {metric!r} gives a value for each batch. Add ** tp.Mean() to it.")
        gathering = metric if isinstance(metric, Operation) else Metric(metric)
        branches.append(_select(step, "predictions", "targets") ** gathering ** Log(name))
    return branches


def _has_loss(output: Any) -> bool:
    return not isinstance(output, (tuple, list)) or output[0] is not None


def _may_have_parts(step: Step) -> bool:
    is_torchs = type(step.criterion).__module__ == "torch.nn.modules.loss"
    return isinstance(step, (Supervised, SelfScoring)) and not is_torchs
