"""Check the arguments of fit, evaluate and predict before any operator is built.

The operators would refuse most of these mistakes too, but their messages name operators that the caller never wrote.
"""

from collections.abc import Mapping
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler

from torchpipe.core.operation import Operation
from torchpipe.ops.accumulators import Accumulator
from torchpipe.optim.schedule import watches_a_value
from torchpipe.recipes.steps import Autoencoder, Supervised
from torchpipe.steps import Step
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, one_of
from torchpipe.utils.reprs import short_repr

ScheduleOn = Literal["update", "epoch", "metric"]


def check_model(module: Any, *steps: Any) -> None:
    """Refuse a model that is not a module. A tuple or mapping of modules needs a step that the user wrote."""
    if not named_roots(module):
        raise PipelineError(f"The model must be a torch.nn.Module, not {short_repr(module)}.")
    if not callable(module) and any(step in (Step, Supervised, Autoencoder) for step in steps):
        raise PipelineError(
            f"The model is a {type(module).__name__}, not one module.",
            "Say how to call it: step=lambda module, sample: (loss, predictions, targets).",
        )


def check_batching_options(has_samples: bool, **options: Any) -> None:
    """Refuse options for making batches if all the data is already batched."""
    unused = [f"{name}=" for name, value in options.items() if value]
    if unused and not has_samples:
        raise PipelineError(
            f"The data is already batched, so {' and '.join(unused)} would do nothing.",
            "Set the option on your Feed or DataLoader, or pass the samples with batch_size=.",
        )


def checked_metrics(option: str, metrics: Any) -> dict[str, Any]:
    """Return the metrics as a dict. ``option`` is the argument's name."""
    if metrics is not None and not hasattr(metrics, "items"):
        raise PipelineError(f'{option} maps names to metrics. Write {option}={{"accuracy": tp.Accuracy()}}.')
    named = {} if metrics is None else dict(metrics.items())
    if "loss" in named:
        raise PipelineError('The name "loss" is taken by the loss. Give that metric another name.')
    for metric in named.values():
        if isinstance(metric, type) or not callable(metric):
            raise PipelineError(
                "A metric is an instance, such as tp.Accuracy(), or a function f(predictions, targets), "
                f"not {short_repr(metric)}."
            )
        if isinstance(metric, Operation) and not isinstance(metric, Accumulator) and not hasattr(metric, "__iter__"):
            raise PipelineError(f"The metric {metric!r} gives a value for each batch. Add ** tp.Mean() to it.")
    return named


def checked_schedule_on(scheduler: Any, schedule_on: ScheduleOn | None) -> ScheduleOn | None:
    """Return when the scheduler steps. If ``schedule_on`` is None, infer it from the scheduler's class."""
    if scheduler is None:
        if schedule_on is not None:
            raise PipelineError(f"schedule_on={schedule_on!r} needs a scheduler=.")
        return None
    if isinstance(scheduler, (type, Optimizer)) or not (hasattr(scheduler, "step") or callable(scheduler)):
        raise PipelineError(f"scheduler= needs a scheduler or `lambda total: scheduler`, not {short_repr(scheduler)}.")
    name = type(scheduler).__name__
    if schedule_on is not None:
        one_of("schedule_on", schedule_on, "update", "epoch", "metric")
    if watches_a_value(scheduler):
        if schedule_on not in (None, "metric"):
            raise PipelineError(f'A {name} needs a value to monitor. Write schedule_on="metric".')
        return "metric"
    if schedule_on == "metric" and getattr(scheduler, "__module__", None) == lr_scheduler.__name__:
        one_of('With schedule_on="metric", the scheduler', name, "ReduceLROnPlateau")
    if schedule_on is not None:
        return schedule_on
    if isinstance(scheduler, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)) or not hasattr(scheduler, "step"):
        return "update"
    raise PipelineError(f'Does this {name} count updates or epochs? Write schedule_on="update" or "epoch".')


def check_monitor(monitor: str, metrics: Mapping[str, Any], step: Any, needs_direction: bool) -> None:
    """Refuse a ``monitor`` that is certainly not logged, or for which ``mode`` certainly cannot be inferred."""
    logged = {"loss": None, **metrics}
    sources = [metric for name, metric in logged.items() if f"{monitor}/".startswith(f"{name}/")]
    if not sources and step is Supervised:  # another Step may log names of its own
        raise PipelineError(f"monitor={monitor!r} is not logged. Choose among {list(logged)}, or add it to metrics=.")
    # An operator or a MetricCollection may hold a metric that has `higher_is_better`. The Loop looks inside those.
    may_have_direction = "loss" in monitor.lower() or any(
        isinstance(metric, Operation)
        or hasattr(metric, "items")
        or getattr(metric, "higher_is_better", None) is not None
        for metric in sources
    )
    if needs_direction and not may_have_direction:
        raise PipelineError(f"Is a higher value of monitor={monitor!r} better?", 'Write mode="max" or mode="min".')


def check_plateau_mode(scheduler: Any, monitor: str, mode: str | None) -> None:
    """Refuse a ReduceLROnPlateau whose mode contradicts ``mode``."""
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) and mode not in (None, "auto", scheduler.mode):
        raise PipelineError(
            f"The ReduceLROnPlateau has mode={scheduler.mode!r}, but monitors {monitor!r}. Give it mode={mode!r}."
        )
