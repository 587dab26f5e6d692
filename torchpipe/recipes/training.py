"""The usual training loop, written out from a few options."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from torchpipe.core.operation import Operand, Operation, Pipeline
from torchpipe.data.cursor import Cursor
from torchpipe.loop.epoch import Epoch
from torchpipe.loop.loop import Loop
from torchpipe.ops.callbacks import EarlyStop, Mode
from torchpipe.ops.flow import Every, Select, Split
from torchpipe.ops.save import Save
from torchpipe.ops.steps import Precision
from torchpipe.optim.schedule import watches_a_value
from torchpipe.pytorch import Backward, ClipGrad, Optimize, Schedule, ZeroGrad
from torchpipe.recipes.after import later_stages
from torchpipe.recipes.parts import (
    AnyStep,
    Collate,
    Criteria,
    Metrics,
    Size,
    batched,
    built_steps,
    check_used,
    device_to_copy_to,
    loss_of,
    named_metrics,
    reports,
)
from torchpipe.recipes.steps import Supervised
from torchpipe.report.history import History
from torchpipe.storage.files import PathLike
from torchpipe.storage.run_folder import RunDir
from torchpipe.utils.devices import Device
from torchpipe.utils.errors import PipelineError, one_of, whole_number
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.tracebacks import short_traceback

ScheduleOn = Literal["update", "epoch", "metric"]


class Options(TypedDict, total=False):
    """The optional arguments of :func:`recipe`, so that an editor completes them for :func:`fit`."""

    updates: int | None
    batch_size: int | None
    metrics: Metrics
    valid_metrics: Metrics
    step: AnyStep
    valid_step: AnyStep | None
    scheduler: Any
    schedule_on: ScheduleOn | None
    accumulate: int
    clip: float | None
    precision: Precision | None
    device: Device | None
    compile: bool
    validate_every: int | None
    monitor: str
    mode: Mode | None
    patience: int | None
    delta: float
    restore: bool | None
    save: PathLike | None
    after: Operand | Sequence[Operand] | None
    run_dir: RunDir | PathLike | None
    loggers: Iterable[Any]
    hparams: Any
    progress: bool
    collate: Collate
    workers: int
    size: Size
    drop_last: bool


@short_traceback
def recipe(
    module: nn.Module,
    train: Any,
    valid: Any = None,
    *,
    optimizer: Optimizer,
    criterion: Criteria = None,
    epochs: int | None = None,
    updates: int | None = None,
    batch_size: int | None = None,
    metrics: Metrics = None,
    valid_metrics: Metrics = None,
    step: AnyStep = Supervised,
    valid_step: AnyStep | None = None,
    scheduler: Any = None,
    schedule_on: ScheduleOn | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    precision: Precision | None = None,
    device: Device | None = "auto",
    compile: bool = False,
    validate_every: int | None = None,
    monitor: str = "loss",
    mode: Mode | None = None,
    patience: int | None = None,
    delta: float = 0.0,
    restore: bool | None = None,
    save: PathLike | None = None,
    after: Operand | Sequence[Operand] | None = None,
    run_dir: RunDir | PathLike | None = None,
    loggers: Iterable[Any] = (),
    hparams: Any = None,
    progress: bool = True,
    collate: Collate = None,
    workers: int = 0,
    size: Size = None,
    drop_last: bool = False,
) -> Loop:
    """Build the Loop that :func:`fit` runs. Print it to see its operators.

    Args:
        module: The model.
        train: A Feed, a DataLoader or other ready batches; or tensors, arrays or a Dataset, which are shuffled.
        valid: The same, for validation after each epoch.
        optimizer: The optimizer.
        criterion: ``criterion(predictions, targets)``, or a mapping of them, which are summed and logged apart as
            ``loss/<name>``. With None the model gives its own loss, as Hugging Face models do.
        epochs: The number of passes over ``train``. It may be left out with ``updates``.
        updates: The number of optimizer steps. With ``epochs`` too, the run ends at whichever comes first.
        batch_size: For data that is not in batches yet; 32 by default. With it, a list is a list of samples.
        metrics: Maps names to accumulators such as ``Accuracy()``, torchmetrics objects, or functions
            ``f(predictions, targets)`` of a whole pass.
        valid_metrics: More metrics, for validation only. One that has the name of one of ``metrics`` replaces it there.
        step: A Step's class, a Step, or a function ``f(module, sample)``. It gives ``(loss, predictions, targets)``.
        valid_step: The same for validation, if that differs. With metrics, its loss may be None.
        scheduler: A scheduler, or ``lambda total: ...``, which makes one from the number of ticks.
        schedule_on: ``"update"``, ``"epoch"`` or ``"metric"``. It may be left out for ReduceLROnPlateau (metric), and
            for OneCycleLR, CyclicLR and a function (update).
        accumulate: How many batches make one update.
        clip: The largest norm of an update's gradient.
        precision: ``"bf16"`` or ``"fp16"``.
        device: Where to train. None is where the module is.
        compile: As for an Epoch.
        validate_every: Validate after this many batches, not once an epoch. The Loop's rounds are then that long, and
            the last one ends with the epochs. For data without a length, ``epochs`` counts these rounds.
        monitor: What early stopping, saving and ``schedule_on="metric"`` watch: ``"loss"`` or another logged name. It
            is the value on ``valid`` if there is one.
        mode: ``"min"`` or ``"max"``. It may be left out for a loss, and for a metric that has ``higher_is_better``.
        patience: Stop after this many validations without a gain.
        delta: The least gain that counts for ``patience`` and ``restore``.
        restore: Whether the module ends with its best weights. By default it does with ``patience``.
        save: A file for the best weights. With ``patience`` and ``run_dir`` the default is ``best.pt`` in that folder.
        after: An operator or function, or a list of them. Each is a stage that follows validation, also where
            ``patience`` ends the run, and gets the round's summaries, such as ``{"valid/loss": 0.3, ...}``.
            A function runs inside :class:`Evaluating`, unless it calls ``train`` or ``eval`` itself.
        run_dir: As for a Loop.
        loggers: As for a Loop.
        hparams: As for a Loop.
        progress: As for a Loop.
        collate: Makes a batch from a list of samples. With it, a list is a list of samples.
        workers: How many processes load the samples.
        size: As for an Epoch: a function of the batch that gives its weight, such as its number of tokens.
        drop_last: Leave out a short last batch in training.
    """
    if not hasattr(optimizer, "param_groups"):
        raise PipelineError(
            f"optimizer= needs one such as torch.optim.AdamW(module.parameters()), not {short_repr(optimizer)}."
        )
    if valid is None and (valid_metrics or valid_step is not None):
        raise PipelineError(
            f"{'valid_metrics' if valid_metrics else 'valid_step'}= is for validation, and there is no data for that.",
            "Give it after the training data: tp.fit(module, train, valid, ...).",
        )
    forward, valid_forward = built_steps(step, valid_step, criterion, device, precision)
    report = reports(forward, metrics)
    watched = named_metrics("metrics", metrics) | named_metrics("valid_metrics", valid_metrics)
    loading: dict[str, Any] = {"collate": collate, "workers": workers}
    loading["device"] = device_to_copy_to(forward, module, size)
    batches = batched(train, batch_size, shuffle=True, drop_last=drop_last, **loading)
    held_out = None if valid is None else batched(valid, batch_size, **loading)
    check_used(batches is not train, drop_last=drop_last)
    check_used(batches is not train or held_out is not valid, collate=collate, workers=workers)
    schedule_on = _schedule_on(scheduler, schedule_on)
    length = _length(batches, epochs, updates, validate_every, accumulate)

    learn = loss_of(forward) ** ZeroGrad(optimizer) ** Backward()
    if clip is not None:
        learn **= ClipGrad(norm=clip)
    learn **= Optimize(optimizer) if accumulate == 1 else Optimize(optimizer, accumulate=accumulate)
    if schedule_on == "update":
        learn **= Schedule(scheduler)

    options: dict[str, Any] = {name: value for name, value in (("size", size), ("compile", compile)) if value}
    per_round: dict[str, Any] = {} if validate_every is None else {"batches": validate_every}
    scored: Operation = forward
    if step is Supervised and criterion is None and not metrics and not compile:
        # A language model's logits are its largest tensor. Dropped here, they are freed before the backward pass.
        scored **= Select(loss="loss", losses="losses")
    stages: list[Operation] = [Epoch(scored ** Split(learn, *report), module, batches, **per_round, **options)]
    if schedule_on == "epoch":
        stages[0] **= _each_epoch(Schedule(scheduler), length.rounds_per_epoch, validate_every)
    if valid is not None:
        if valid_forward.gradient:
            options["train"] = False
        report = reports(valid_forward, watched, needs_loss=valid_step is None)
        stages.append(Epoch(valid_forward ** Split(*report), module, held_out, **options))

    prefix = "train/" if valid is None else "valid/"
    monitor = monitor.removeprefix(prefix)
    names = ["loss", *watched]
    # Another Step may log names of its own.
    if (valid_step or step) is Supervised and not any(f"{monitor}/".startswith(f"{name}/") for name in names):
        raise PipelineError(f"monitor={monitor!r} is not logged. Choose among {names}, or add it to metrics=.")
    if save is None and patience is not None and run_dir is not None:
        save = (run_dir if isinstance(run_dir, RunDir) else RunDir(run_dir)) / "best.pt"
    restores = patience is not None if one_of("restore", restore, None, True, False) is None else restore
    later = later_stages(after)
    direction: dict[str, Any] = {} if mode is None else {"mode": mode}
    watchers: list[Operation] = []
    if schedule_on == "metric":
        _check_plateau(scheduler, monitor, mode)
        watchers.append(Schedule(scheduler, use_data=True))
    if save is not None:
        watchers.append(Save(module, save, **direction))
    if patience is not None or restores:
        early_stop: Callable[..., EarlyStop] = functools.partial(EarlyStop, **direction, delta=delta)
        # A stop leaves out the round's later stages. So the best weights are kept first, and patience is judged last.
        stops_last = patience is not None and bool(later)
        if restores:
            watchers.append(early_stop(None if stops_last else patience, restore=module))
        elif not stops_last:
            watchers.append(early_stop(patience))
        if stops_last:
            later.append(Select(prefix + monitor) ** early_stop(patience))
    if watchers:
        stages[-1] = Pipeline(stages[-1], Select(monitor), *watchers)
    return Loop(
        *stages,
        *later,
        epochs=length.rounds,
        updates=length.updates,
        run_dir=run_dir,
        loggers=loggers,
        hparams=hparams,
        progress=progress,
    )


@short_traceback
def fit(
    module: nn.Module,
    train: Any,
    valid: Any = None,
    *,
    optimizer: Optimizer,
    criterion: Criteria = None,
    epochs: int | None = None,
    **options: Unpack[Options],
) -> History:
    """Train ``module`` and return the History. It is ``recipe(...).run()``; see :func:`recipe` for the options.

    Example::

        criterion = torch.nn.CrossEntropyLoss()
        history = tp.fit(net, (x, y), optimizer=opt, criterion=criterion, epochs=2, batch_size=16)
    """
    return recipe(module, train, valid, optimizer=optimizer, criterion=criterion, epochs=epochs, **options).run()


def _schedule_on(scheduler: Any, given: ScheduleOn | None) -> ScheduleOn | None:
    if scheduler is None:
        if given is not None:
            raise PipelineError(f"schedule_on={given!r} needs a scheduler=.")
        return None
    if given is not None:
        one_of("schedule_on", given, "update", "epoch", "metric")
        if given == "metric" and getattr(scheduler, "__module__", None) == lr_scheduler.__name__:
            one_of('With schedule_on="metric", the scheduler', type(scheduler).__name__, "ReduceLROnPlateau")
        return given
    if watches_a_value(scheduler):
        return "metric"
    if isinstance(scheduler, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)) or not hasattr(scheduler, "step"):
        return "update"
    raise PipelineError(
        f'Does this {type(scheduler).__name__} count updates or epochs? Write schedule_on="update" or "epoch".'
    )


class _Length(NamedTuple):
    """The Loop's limits, and how many rounds make an epoch if that is whole."""

    rounds: int | None
    updates: int | None
    rounds_per_epoch: int | None = 1


def _length(batches: Any, epochs: int | None, updates: int | None, every: int | None, accumulate: int) -> _Length:
    if epochs is None and updates is None:
        raise PipelineError("Say how long to train, with epochs= or updates=.")
    epochs = None if epochs is None else whole_number("epochs", epochs)
    updates = None if updates is None else whole_number("updates", updates)
    if every is None:
        return _Length(epochs, updates)
    every = whole_number("validate_every", every)
    per_epoch = Cursor(batches, training=True).planned()
    if per_epoch is None:
        return _Length(epochs, updates)
    rounds_per_epoch = None if per_epoch % every else per_epoch // every
    if epochs is None:
        return _Length(None, updates, rounds_per_epoch)
    total = epochs * per_epoch
    if total % every:  # the last round is short
        in_epochs = -(-total // whole_number("accumulate", accumulate))
        updates = min(in_epochs, updates or in_epochs)
    return _Length(-(-total // every), updates, rounds_per_epoch)


def _each_epoch(op: Operation, rounds_per_epoch: int | None, validate_every: int | None) -> Operation:
    if rounds_per_epoch is None:
        raise PipelineError(
            f'schedule_on="epoch" needs validate_every={validate_every} to divide the number of batches in an '
            'epoch. Choose one that does, or write the schedule in updates, with schedule_on="update".'
        )
    return op if rounds_per_epoch == 1 else Every(rounds_per_epoch, op)


def _check_plateau(scheduler: Any, monitor: str, mode: Mode | None) -> None:
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) and mode not in (None, "auto", scheduler.mode):
        raise PipelineError(
            f"The ReduceLROnPlateau has mode={scheduler.mode!r}, but watches {monitor!r}. Give it mode={mode!r}."
        )
