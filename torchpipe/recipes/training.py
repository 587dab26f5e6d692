"""Build the usual training Loop from keyword options: recipe and fit."""

import math
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack

from torch import nn
from torch.optim import Optimizer

from torchpipe.core.operation import Operation, Pipeline
from torchpipe.data.cursor import Cursor
from torchpipe.flow import Every, Select, Split
from torchpipe.loop.epoch import Epoch
from torchpipe.loop.loop import Loop
from torchpipe.ops.callbacks import EarlyStop, Mode
from torchpipe.ops.save import Save
from torchpipe.ops.steps import Precision
from torchpipe.optim.skip_spikes import SkipSpikes
from torchpipe.pytorch import Backward, ClipGrad, Optimize, Schedule, ZeroGrad
from torchpipe.recipes import option_checks, parts
from torchpipe.recipes.after import After, after_stages
from torchpipe.recipes.option_checks import ScheduleOn
from torchpipe.recipes.parts import AnyStep, Collate, Criteria, Metrics, Size, without_none
from torchpipe.recipes.steps import Supervised
from torchpipe.report.history import History
from torchpipe.storage.files import PathLike
from torchpipe.storage.run_folder import RunDir
from torchpipe.utils.devices import ASYNC_COPY_DEVICES, Device, device_of
from torchpipe.utils.errors import PipelineError, one_of, whole_number
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.tracebacks import short_traceback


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
    micro_batch: int | Literal["auto"] | None
    skip_spikes: bool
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
    after: After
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
    micro_batch: int | Literal["auto"] | None = None,
    skip_spikes: bool = False,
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
    after: After = None,
    run_dir: RunDir | PathLike | None = None,
    loggers: Iterable[Any] = (),
    hparams: Any = None,
    progress: bool = True,
    collate: Collate = None,
    workers: int = 0,
    size: Size = None,
    drop_last: bool = False,
) -> Loop:
    """Build the Loop that :func:`fit` runs. Print it to see its operators; ``tp.recipes.as_code`` writes its code.

    Args:
        module: The model.
        train: A Feed, a DataLoader or another iterable of batches; or tensors, arrays or a Dataset, which are shuffled.
        valid: Data in the same forms, for validation after each epoch.
        optimizer: The optimizer.
        criterion: ``criterion(predictions, targets)``, or a mapping of criteria, which are summed and each logged as
            ``loss/<name>``. With None the model returns its own loss, as Hugging Face models do.
        epochs: The number of epochs. Optional if ``updates`` is given.
        updates: The number of optimizer steps. With ``epochs`` too, the run ends at whichever limit comes first.
        batch_size: For data that is not batched yet; 32 by default. If given, a list is read as a list of samples.
        metrics: Maps names to accumulators such as ``Accuracy()``, torchmetrics objects, or functions
            ``f(predictions, targets)``, which get a whole epoch at once.
        valid_metrics: More metrics, for validation only. They replace ``metrics`` of the same name there.
        step: A Step class, a Step, or a function ``f(module, sample)``. It returns ``(loss, predictions, targets)``.
        valid_step: A different step for validation. With metrics, its loss may be None.
        scheduler: A learning rate scheduler, or ``lambda total: scheduler``, which gets the number of scheduler steps.
        schedule_on: When the scheduler steps: ``"update"``, ``"epoch"`` or ``"metric"``. It is inferred for
            ReduceLROnPlateau (metric), and for OneCycleLR, CyclicLR and a function (update).
        accumulate: The number of batches of gradient accumulation for each optimizer step.
        micro_batch: As for an Epoch: the most samples in memory at once, or ``"auto"``. The update stays the same.
        skip_spikes: Drop the updates whose gradients are not finite or far too large, with :class:`SkipSpikes`.
        clip: The maximum gradient norm.
        precision: ``"bf16"`` or ``"fp16"``, for autocast.
        device: Where to train. None leaves the module on its device.
        compile: As for an Epoch.
        validate_every: Validate after this many batches instead of once per epoch. The Loop then counts each interval
            as an epoch, and the last interval may be short. For data without a length, ``epochs`` counts intervals.
        monitor: The logged name that early stopping, ``save`` and ``schedule_on="metric"`` follow. It means the
            validation value if there is ``valid``, and the training value otherwise.
        mode: ``"min"`` or ``"max"``. It is inferred for a loss, and for a metric that has ``higher_is_better``.
        patience: Stop after this many validations without improvement.
        delta: The smallest improvement that counts for ``patience`` and ``restore``.
        restore: Whether to load the best weights at the end. The default is True if ``patience`` is given.
        save: A file for the best weights. With ``patience`` and ``run_dir`` the default is ``best.pt`` in that folder.
        after: An operator, a function, or a list of them. Each runs after validation, even in the epoch that
            ``patience`` stops, and gets the epoch's summaries, such as ``{"valid/loss": 0.3, ...}``.
            A function runs inside :class:`Evaluating`, unless it calls ``train`` or ``eval`` itself.
        run_dir: As for a Loop.
        loggers: As for a Loop.
        hparams: As for a Loop.
        progress: As for a Loop.
        collate: Makes a batch from a list of samples. If given, a list is read as a list of samples.
        workers: The number of worker processes that load samples.
        size: As for an Epoch: a function that returns a batch's item count, such as its number of tokens.
        drop_last: Drop an incomplete last batch in training.

    ``collate``, ``workers`` and ``drop_last`` are errors if the data is batched already. On CUDA, batches that are made
    here are pinned and copied ahead, unless ``size`` reads them; for your own DataLoader, write ``tp.Feed(loader,
    device="cuda")``. ``validate_every`` must be a multiple of ``accumulate``, and training still ends after ``epochs``,
    rounded up to a whole optimizer step. ``criterion`` goes to whichever of ``step`` and ``valid_step`` is a class.

    ``after`` takes any stage, such as another Epoch or ``tp.AtEnd(test)``, and each sees what the earlier ones logged.
    If one stops the run, the rest are skipped, but the best weights have been kept.
    """
    option_checks.check_model(module, step, valid_step)
    if not hasattr(optimizer, "param_groups"):
        raise PipelineError(
            f"optimizer= needs an instance such as torch.optim.AdamW(module.parameters()), not {short_repr(optimizer)}."
        )
    if valid is None and (valid_metrics or valid_step is not None):
        raise PipelineError(
            f"{'valid_metrics' if valid_metrics else 'valid_step'}= is for validation, but valid is None.",
            "Pass validation data after the training data: tp.fit(module, train, valid, ...).",
        )
    if clip is not None and not (isinstance(clip, (int, float)) and clip > 0):
        raise PipelineError(f"clip must be a positive number, such as 1.0, not {short_repr(clip)}.")
    schedule_on = option_checks.checked_schedule_on(scheduler, schedule_on)
    metrics = option_checks.checked_metrics("metrics", metrics)
    valid_metrics = metrics | option_checks.checked_metrics("valid_metrics", valid_metrics)
    forward, valid_forward = parts.build_steps(step, valid_step, criterion, device, precision)

    # The data. A Feed copies batches to a GPU ahead of time, unless `size` reads them: that would be a host sync.
    feed_options: dict[str, Any] = {"collate": collate, "workers": workers}
    target = forward.device or device_of(module)
    if target is not None and target.type in ASYNC_COPY_DEVICES and size is None:
        feed_options["device"] = target
    batches = parts.as_batches(train, batch_size, shuffle=True, drop_last=drop_last, **feed_options)
    valid_batches = None if valid is None else parts.as_batches(valid, batch_size, **feed_options)
    option_checks.check_batching_options(batches is not train, drop_last=drop_last)
    has_samples = batches is not train or valid_batches is not valid
    option_checks.check_batching_options(has_samples, collate=collate, workers=workers)
    epochs, updates, intervals = _loop_length(module, batches, epochs, updates, validate_every, accumulate)

    # Training.
    learn = parts.select_fields(forward, "loss") ** ZeroGrad(optimizer) ** Backward()
    if skip_spikes:
        learn **= SkipSpikes()
    if clip is not None:
        learn **= ClipGrad(norm=clip)
    learn **= Optimize(optimizer) if accumulate == 1 else Optimize(optimizer, accumulate=accumulate)
    if schedule_on == "update":
        learn **= Schedule(scheduler)
    chain: Operation = forward
    if step is Supervised and criterion is None and not metrics and not compile:
        # Drop the logits, a language model's largest tensor, so that they are freed before the backward pass.
        chain **= Select(loss="loss", losses="losses")
    chain **= Split(learn, *parts.logging_branches(forward, metrics))
    options = without_none(size=size, compile=compile or None, micro_batch=micro_batch)
    stages: list[Operation] = [Epoch(chain, module, batches, **without_none(batches=validate_every), **options)]
    if schedule_on == "epoch":
        if intervals is None:
            raise PipelineError(
                f'schedule_on="epoch" needs validate_every={validate_every} to divide the number of batches in an '
                'epoch. Choose a divisor, or write the schedule in optimizer steps, with schedule_on="update".'
            )
        stages[0] **= Schedule(scheduler) if intervals == 1 else Every(intervals, Schedule(scheduler))

    # Validation.
    if valid is not None:
        if valid_forward.gradient:
            options["train"] = False
        report = parts.logging_branches(valid_forward, valid_metrics, needs_loss=valid_step is None)
        stages.append(Epoch(valid_forward ** Split(*report), module, valid_batches, **options))

    # The callbacks that follow the monitored value.
    prefix = "train/" if valid is None else "valid/"
    monitor = monitor.removeprefix(prefix)
    if save is None and patience is not None and run_dir is not None:
        save = (run_dir if isinstance(run_dir, RunDir) else RunDir(run_dir)) / "best.pt"
    if one_of("restore", restore, None, True, False) is None:
        restore = patience is not None
    has_early_stop = patience is not None or bool(restore)
    if has_early_stop and not delta >= 0:
        repair = "Write 0 to count any improvement." if math.isnan(delta) else f"Write {-delta}."
        raise PipelineError("delta is the smallest improvement that counts, in either mode.", repair)
    needs_direction = mode in (None, "auto") and (has_early_stop or save is not None)
    option_checks.check_monitor(monitor, valid_metrics, valid_step or step, needs_direction)
    last_stages, direction = after_stages(after), without_none(mode=mode)
    callbacks: list[Operation] = []
    if schedule_on == "metric":
        option_checks.check_plateau_mode(scheduler, monitor, mode)
        callbacks.append(Schedule(scheduler, use_data=True))
    if save is not None:
        callbacks.append(Save(module, save, **direction))
    if patience is not None and last_stages:
        # A stop skips the epoch's remaining stages. So keep the best weights first, and check the patience last.
        last_stages.append(Select(prefix + monitor) ** EarlyStop(patience, **direction, delta=delta))
        patience = None
    if restore or patience is not None:
        restoring = without_none(restore=module if restore else None)
        callbacks.append(EarlyStop(patience, **direction, delta=delta, **restoring))
    if callbacks:
        stages[-1] = Pipeline(stages[-1], Select(monitor), *callbacks)
    return Loop(
        *stages,
        *last_stages,
        epochs=epochs,
        updates=updates,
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


def _loop_length(
    module: nn.Module,
    batches: Any,
    epochs: int | None,
    updates: int | None,
    validate_every: int | None,
    accumulate: int,
) -> tuple[int | None, int | None, int | None]:
    """Return the Loop's ``epochs`` and ``updates``, and the number of validation intervals in one epoch of the data.

    A Loop counts each interval as an epoch. The number of intervals is None if they do not divide the data evenly.
    """
    if epochs is None and updates is None:
        raise PipelineError("Say how long to train, with epochs= or updates=.")
    epochs = None if epochs is None else whole_number("epochs", epochs)
    updates = None if updates is None else whole_number("updates", updates)
    if validate_every is None:
        return epochs, updates, 1
    every, accumulate = whole_number("validate_every", validate_every), whole_number("accumulate", accumulate)
    if every % accumulate:
        raise PipelineError(f"validate_every={every} must be a multiple of accumulate={accumulate}.")
    cursor = Cursor(batches, training=True)
    cursor.join(parts.mesh_of(module))
    per_epoch = cursor.planned()
    if per_epoch is None:
        return epochs, updates, 1
    intervals = None if per_epoch % every else per_epoch // every
    if epochs is None:
        return None, updates, intervals
    total = epochs * per_epoch
    if total % every:  # a limit on the updates cuts the last interval short
        total_updates = math.ceil(total / accumulate)
        updates = min(total_updates, updates or total_updates)
    return math.ceil(total / every), updates, intervals
