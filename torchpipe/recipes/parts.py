"""Build the parts that fit, evaluate and predict share: the Feed, the Step and the logging branches."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchpipe.accumulators import Mean
from torchpipe.callbacks import Log
from torchpipe.core.operation import Operation
from torchpipe.data import Feed
from torchpipe.distributed import ranks
from torchpipe.distributed.mesh import Mesh, mesh_for
from torchpipe.flow import If, Select  # older pickles look for Select in this module
from torchpipe.losses import Weighted
from torchpipe.metrics import Metric
from torchpipe.ops.steps import Precision, Step
from torchpipe.recipes.steps import Scored, SelfScoring, Supervised
from torchpipe.utils.devices import Device, named_roots
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import note_call, short_repr

Criteria = Callable[..., Any] | Mapping[str, Callable[..., Any]] | None
Metrics = Mapping[str, Callable[..., Any]] | None
AnyStep = Step | type[Step] | Callable[[Any, Any], Any]
Collate = Callable[[list[Any]], Any] | None
Size = Callable[[Any], Any] | None

_DEFAULT_BATCH_SIZE = 32


def as_batches(data: Any, batch_size: int | None, shuffle: bool = False, **feed_options: Any) -> Any:
    """Put samples in a Feed. Data that is already batched is returned as it is."""
    if isinstance(data, (tuple, list)) and data and isinstance(data[0], (Feed, DataLoader)):
        raise PipelineError('To read several Feeds together, name them: {"a": feed, "b": other}.')
    feed_options = {name: value for name, value in feed_options.items() if value}
    parts = list(data.values()) if isinstance(data, Mapping) else list(data) if type(data) is tuple else [data]
    is_stream = isinstance(data, IterableDataset)
    are_columns = any(hasattr(part, "shape") for part in parts) and all(map(_holds_columns, parts))
    has_samples = (isinstance(data, Dataset) and not is_stream) or are_columns
    wants_batching = has_samples or batch_size is not None or "collate" in feed_options
    if not wants_batching or all(isinstance(part, (Feed, DataLoader)) for part in parts):
        return data
    batch_size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    if shuffle and not is_stream:
        feed_options["shuffle"] = True
    return note_call(Feed(data, batch_size, **feed_options), data, batch_size, **feed_options)


def _holds_columns(part: Any) -> bool:
    inner = part.values() if isinstance(part, Mapping) else part if type(part) is tuple else None
    return hasattr(part, "shape") if inner is None else all(map(_holds_columns, inner))


def mesh_of(module: Any) -> Mesh | None:
    """The grid of ranks that an Epoch would shard its data by. None in one process."""
    return mesh_for(list(named_roots(module).values())) if ranks.world_size() > 1 else None


def build_steps(
    step: AnyStep, valid_step: AnyStep | None, criterion: Criteria, device: Device | None, precision: Precision | None
) -> tuple[Step, Step]:
    """Build the Steps for training and validation. An option is refused only if neither Step can take it."""
    if valid_step is None:
        return (built := build_step(step, criterion, device, precision)), built

    def build(own: AnyStep, other: AnyStep, option: str) -> Step:
        own_criterion = None if isinstance(other, type) and not isinstance(own, type) else criterion
        if isinstance(own, Step) and not isinstance(other, Step):
            return build_step(own, own_criterion, None, None, option)
        return build_step(own, own_criterion, device, precision, option)

    return build(step, valid_step, "step"), build(valid_step, step, "valid_step")


def build_step(
    step: AnyStep, criterion: Criteria, device: Device | None, precision: Precision | None, option: str = "step"
) -> Step:
    """Turn a Step class, a Step or a function into a Step. ``option`` is the argument's name."""
    if isinstance(criterion, (list, tuple)):
        raise PipelineError(
            "Several criteria need names, in a mapping.", 'Write criterion={"l1": nn.L1Loss(), "l2": nn.MSELoss()}.'
        )
    if isinstance(criterion, Mapping):
        criterion = note_call(Weighted(criterion), criterion)
    if isinstance(step, type) and issubclass(step, Step):
        return step(criterion, **without_none(device=device, precision=precision))
    if isinstance(step, Step):
        if criterion is not None or precision is not None or device not in (None, "auto"):
            raise PipelineError(
                f"{step!r} is built already, so pass the criterion, device and precision to its constructor. "
                f"Or pass its class: {option}={type(step).__name__}."
            )
        return step
    if isinstance(step, Operation) or not callable(step):
        raise PipelineError(f"{option} is a Step, a Step class, or a function of (module, sample), not {step!r}.")
    if criterion is not None:
        raise PipelineError("A step function computes its own loss. Call the criterion inside the function.")
    return Step(device=device, forward=step, precision=precision)


def without_none(**options: Any) -> dict[str, Any]:
    """Drop the options that are None, so that the printed Loop shows only what the caller set."""
    return {name: value for name, value in options.items() if value is not None}


class _SelectFromTuple(Select):
    """A Select for the output of a user's step, which must be ``(loss, predictions, targets)``.

    A plain Select would index a bare tensor too, and silently take its rows for those fields.
    """

    traits = Select.traits

    def forward(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            raise PipelineError(
                f"step= must give (loss, predictions, targets), and gave a mapping with the keys {list(data)}.",
                'Return (loss, None, None), and log other values with tp.context().log("name", value).',
            )
        if isinstance(data, (tuple, list)):
            # `predict` picks field 1. A matrix in field 0 is the model's output, not a loss.
            is_wrong = len(data) <= max(self.keys) or (
                self.keys == (1,) and isinstance(data[0], Tensor) and data[0].ndim > 1
            )
        else:
            is_wrong = hasattr(data, "shape") or not hasattr(data, "__getitem__")
        if is_wrong:
            raise PipelineError(
                f"step= must give (loss, predictions, targets), and gave {short_repr(data)}.",
                "If there are only predictions, return (None, predictions, None).",
            )
        return super().forward(data)

    def __repr__(self) -> str:
        """Print as the public class."""
        return super().__repr__().replace(type(self).__name__, "Select")


def select_fields(step: Step, *fields: str) -> Select:
    """Pick fields of a Step's output: by name for the built-in Steps, and by position for a user's step."""
    if isinstance(step, (Supervised, SelfScoring)):
        return Select(*fields)
    return _SelectFromTuple(**{field: Scored._fields.index(field) for field in fields})


def logging_branches(step: Step, metrics: Mapping[str, Any], needs_loss: bool = True) -> list[Operation]:
    """Build the branches that log an epoch's mean loss, the terms of the loss, and the metrics.

    If there are metrics and ``needs_loss`` is False, the Step's loss may be None.
    """
    loss = select_fields(step, "loss") ** Mean() ** Log("loss")
    branches: list[Operation] = [loss if needs_loss or not metrics else If(_has_loss, loss)]
    is_torch_loss = type(step.criterion).__module__ == "torch.nn.modules.loss"  # these have no named terms
    if isinstance(step, (Supervised, SelfScoring)) and not is_torch_loss:
        branches.append(Select("losses") ** Mean() ** Log("loss"))
    if isinstance(step, SelfScoring):
        branches.append(Select("metrics") ** Mean() ** Log("metrics"))
    for name, metric in metrics.items():
        accumulator = metric if isinstance(metric, Operation) else Metric(metric)
        branches.append(select_fields(step, "predictions", "targets") ** accumulator ** Log(name))
    return branches


def _has_loss(output: Any) -> bool:
    return not isinstance(output, (tuple, list)) or output[0] is not None
