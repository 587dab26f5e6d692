"""Step: the operator that runs the model, and its default forward."""

import functools
import inspect
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchpipe.core.context import Scope, running_scope
from torchpipe.core.item_counts import ItemCount, count_of_labels, is_scalar, item_count
from torchpipe.core.loss_path import ModelNode
from torchpipe.core.node import SKIP, Node, owners
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.reduction_watch import LAYERS_WITH_FAST_PATH, ReductionWatch
from torchpipe.core.traits import Traits
from torchpipe.ops.criteria import Criterion, Scores, call_without_broadcast, scores_of, squeezed_shape
from torchpipe.ops.labels import LabelUse, UnknownCountWatch, has_class_indices, label_use, probed_label_use
from torchpipe.utils import rng_state
from torchpipe.utils.batches import are_tokens, samples_in, targets_of
from torchpipe.utils.devices import Device, named_roots, resolve_device, widest_float
from torchpipe.utils.errors import PipelineError, one_of, warn
from torchpipe.utils.modules import unwrap
from torchpipe.utils.nested import tensors
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import objects_in

Precision = Literal["bf16", "fp16"]

_AUTOCAST = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_OWN_FORWARD = "Write tp.Step(forward=lambda module, sample: ...), or in fit step=lambda module, sample: ..."
_MOST_LOOKS = 3  # at batches whose labels do not show how a model's own loss uses them. Each look is a host sync.
_NAMES_OF_MODULES = {("module",), ("model",), ("net",), ("network",)}


class StepOutput(NamedTuple):
    """What the default forward of a Step gives."""

    loss: Any
    predictions: Any
    targets: Any


class Step(Operation):
    """Run the module on a batch. Subclass it and write ``forward(module, sample)``, or pass ``forward=``.

    The default forward gives ``(loss, predictions, targets)``. A batch ``(inputs, targets)`` goes to
    ``module(inputs)``. A mapping goes to ``module(**batch)``, and its ``labels`` are the targets. The predictions are
    the output's ``logits`` if it has them. The loss is the criterion's, or without one the output's ``loss``. An
    unlabelled batch gives None for loss and targets.

    Args:
        criterion: Called as ``criterion(predictions, targets)``. torch's elementwise criteria get targets ``(N,)`` in
            the shape of predictions ``(N, 1)``. Its cross-entropy gets a mapping batch's logits ``(N, T, C)`` token by
            token, with the labels shifted for a causal Hugging Face model.
        gradient: Whether autograd is on. None means on exactly when the chain holds a Backward.
        device: Where the module and each batch are moved. None is the module's device, ``"auto"`` the best there is.
        forward: A function ``forward(module, sample)`` to use in place of the default.
        precision: ``"bf16"`` or ``"fp16"`` autocast, around forward only. fp16 brings a scaler unless one is given.

    Autograd is switched off with ``no_grad``, never ``inference_mode``. ``labels`` are left out of the call if forward
    takes none. The criterion moves to ``device`` too, but a module that an operator holds does not. A batch may nest
    tuples, lists, mappings, dataclasses and objects with a ``to`` method, and keeps its types. Each branch of a Split
    may have its own Step. A Step is never copied, so all positions share your subclass's attributes.

    Example::

        step = tp.Step(torch.nn.CrossEntropyLoss())
        loss, predictions, targets = step(net, (x, y))

        energy = tp.Step(forward=lambda module, batch: module(batch[0]).square().mean())
    """

    traits = Traits(is_opaque=False, returns_step_output=True)
    criterion: Any = None
    gradient: bool | None = None
    precision: Precision | None = None
    # Subclasses often have a `_forward` or `_device` of their own.
    __device: Device | None = None
    __forward: Callable[[Any, Any], Any] | None = None

    def __init__(
        self,
        criterion: Callable[..., Any] | None = None,
        gradient: bool | None = None,
        device: Device | None = None,
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        precision: Precision | None = None,
    ) -> None:
        if isinstance(criterion, type):
            raise PipelineError(f"The criterion {criterion.__name__} is a class.", f"Write {criterion.__name__}().")
        if isinstance(gradient, (str, torch.device)):
            raise PipelineError("Step's second argument is gradient.", f"Write device={gradient!r}.")
        is_default = forward is None and type(self).forward is Step.forward
        if is_default and inspect.isfunction(criterion) and criterion.__code__.co_varnames[:1] in _NAMES_OF_MODULES:
            raise PipelineError("Step's first argument is the criterion.", "Write tp.Step(forward=...).")
        self.criterion = criterion
        self.gradient = one_of("gradient", gradient, None, True, False)
        self.precision = one_of("precision", precision, *_AUTOCAST)
        self.__device = device
        self.__forward = forward

    @property
    def device(self) -> Any:
        """The device that this Step runs on. Outside a run, None if it follows its module."""
        running = running_scope()
        if running is not None:
            return running.device
        return None if self.__device is None else resolve_device(self.__device)

    @device.setter
    def device(self, device: Device | None) -> None:
        self.__device = device

    def forward(self, module: Any, sample: Any) -> Any:  # type: ignore[override]
        """Return what the operators on the right get."""
        if self.__forward is not None:
            return self.__forward(module, sample)
        return StepOutput(*default_forward(module, sample, self.criterion, self.criterion))

    def __make_node__(self) -> Node[Any]:
        if self.__forward is None:
            return StepNode(self, self.__device)
        return StepNode(self, self.__device, is_opaque=True, returns_step_output=False)


def _has_rnn_dropout(module: Any) -> bool:
    layers = (layer for root in named_roots(module).values() for layer in root.modules())
    return any(isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1 for layer in layers)


def default_forward(module: Any, sample: Any, criterion: Any, compute: Any) -> tuple[Any, Any, Any]:
    """The loss, predictions and targets of a batch. ``compute`` is the criterion, or its method that gives parts."""
    if not callable(module):
        raise PipelineError(
            f"The default Step calls one module, and got a {type(module).__name__}.",
            _OWN_FORWARD,
        )
    if isinstance(sample, (tuple, list)) and len(sample) not in (1, 2):
        raise PipelineError(
            f"The default Step takes a batch (inputs, targets), and this one has {len(sample)} parts.",
            _OWN_FORWARD,
        )
    targets = targets_of(sample)
    output = call_module(module, sample, own_loss=criterion is None)
    predictions = output if type(output) is torch.Tensor else field_of(output, "logits", output)
    if criterion is None:
        return field_of(output, "loss", None) if isinstance(sample, Mapping) else None, predictions, targets
    if targets is None and not getattr(type(criterion), "__needs_no_targets__", False):
        return None, predictions, None
    if getattr(type(criterion), "__takes_all_heads__", False):
        return watched(criterion, compute, output, targets), tensors(output)[0], targets
    return watched(criterion, call_criterion, compute, predictions, targets), predictions, targets


def watched(criterion: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Compute a criterion's loss. If there is no autograd graph and its items are counted, watch the calls."""
    scope = None if torch.is_grad_enabled() or torch.compiler.is_compiling() else running_scope()
    if scope is None or (watch := scope.reductions) is None:
        return function(*args)
    if str(getattr(criterion, "__module__", "")).startswith("torch.nn."):
        return watch.call(function, *args)  # the fast path
    with watch:
        return function(*args)


def field_of(output: Any, name: str, default: Any) -> Any:
    return output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)


def call_module(module: Any, sample: Any, own_loss: bool) -> Any:
    """The module's output for a batch. ``own_loss`` says that the module's own loss is wanted."""
    if isinstance(sample, (tuple, list)):
        return module(sample[0])
    if not isinstance(sample, Mapping):
        return module(sample)
    # A column "label" is left out too, so that the missing targets are what gets reported.
    unwanted = [key for key in ("labels", "label") if key in sample and not _takes(module, key)]
    if not own_loss and _uses_labels_for_its_loss_only(module):
        unwanted.append("labels")
    return module(**({key: value for key, value in sample.items() if key not in unwanted} if unwanted else sample))


def _uses_labels_for_its_loss_only(module: Any) -> bool:
    """True of a Hugging Face model, unless it is an encoder-decoder, which makes its decoder's inputs from them."""
    config = getattr(unwrap(module) if isinstance(module, nn.Module) else module, "config", None)
    return getattr(config, "is_encoder_decoder", None) is False


def _takes(module: Any, name: str) -> bool:
    # The tracer of compile=True warns of any cache that it meets.
    names = _names.__wrapped__ if torch.compiler.is_compiling() else _names
    return not isinstance(module, nn.Module) or names(type(unwrap(module)).forward, name)


@functools.lru_cache(maxsize=64)
def _names(forward: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(p.name == name or p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters)


def call_criterion(criterion: Any, predictions: Any, targets: Any) -> Any:
    """``criterion(predictions, targets)``, with the shapes that torch's criteria expect."""
    if not isinstance(predictions, Tensor) or not isinstance(targets, Tensor):
        _check_predictions(criterion, predictions)
        return criterion(predictions, targets)
    if predictions.shape == targets.shape or (predictions.ndim == 2 and targets.ndim == 1 and predictions.shape[1] > 1):
        return criterion(predictions, targets)  # the fast path
    known = Criterion(criterion)
    if known.is_by_element and squeezed_shape(predictions) == squeezed_shape(targets):
        return criterion(predictions, targets.reshape(predictions.shape))
    scope = running_scope()
    if known.is_by_target and scope is not None and are_token_logits(scope, predictions, targets):
        if scope.label_use is not None and scope.label_use.shifts:
            # Shifting the labels, and not the logits, spares a copy of a language model's largest tensor.
            targets = functional.pad(targets[:, 1:], (0, 1), value=known.ignore_index)
        return criterion(predictions.flatten(0, 1), targets.flatten())
    return call_without_broadcast(criterion, predictions, targets)


def are_token_logits(scope: Scope, logits: Any, labels: Any) -> bool:
    """Whether a mapping batch has given logits ``(N, T, C)`` for labels ``(N, T)``, as Hugging Face models do."""
    has_shapes = isinstance(logits, Tensor) and logits.ndim == 3 and has_class_indices(labels)
    if not (has_shapes and logits.shape[:-1] == labels.shape and isinstance(scope.sample, Mapping)):
        return False
    return logits.shape[1] != logits.shape[2] or scope.label_use is not None  # torch's is (N, C, T)


def _check_predictions(criterion: Any, predictions: Any) -> None:
    """torch's criteria take one tensor, and torchvision's segmentation models give ``{"out": ...}``."""
    if isinstance(predictions, Mapping) and str(getattr(criterion, "__module__", "")).startswith("torch."):
        key = "out" if "out" in predictions else next(iter(predictions), "")
        raise PipelineError(
            f"The model gives a mapping with the keys {list(predictions)}, and the criterion takes one tensor.",
            f"Pick it in the criterion, as lambda output, targets: criterion(output[{key!r}], targets), or train all "
            "heads with tp.losses.Auxiliary(criterion).",
        )


class _FixedGradient(Step):
    def __init__(
        self,
        criterion: Callable[..., Any] | None = None,
        device: Device | None = None,
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(criterion, type(self).gradient, device, forward=forward, precision=precision)


class Train(_FixedGradient):
    """A Step with ``gradient=True``."""

    gradient = True


class Eval(_FixedGradient):
    """A Step with ``gradient=False``."""

    gradient = False


def _given_count(count: Any, samples: int) -> ItemCount:
    if isinstance(count, Tensor) and count.numel() == 1:
        return ItemCount(samples, count.detach().reshape(()).to(widest_float(count.device)))
    if not isinstance(count, numbers.Real) or not float(count) >= 0:
        raise PipelineError(f"set_num_items takes one number that is not negative, and got {short_repr(count)}.")
    return ItemCount(float(count))


def steps_among(nodes: Iterable[Node[Any]]) -> "list[StepNode]":
    return [node for node in nodes if isinstance(node, StepNode)]


class StepNode(ModelNode[Step]):
    """Sets autograd and autocast around a Step's forward, and counts the items that its loss is a mean over.

    Attributes:
        wants_scores: A metric asks whether the predictions are logits, and no batch has shown that yet.
        scores: The answer, if it is known.
    """

    def __init__(self, step: Step, device: Device | None, **traits: Any) -> None:
        super().__init__(step, **traits)
        self.criterion = step.criterion
        self.gradient = step.gradient
        self.device = device
        self.precision = one_of("precision", step.precision, *_AUTOCAST)
        self.autocast = _AUTOCAST[step.precision]
        self.holds = objects_in({"criterion": self.criterion})
        self.output_directions = {"0": "min"} if self.traits.returns_step_output else {}
        self._criterion = Criterion(step.criterion)
        self.sums_loss = self._criterion.option("reduction", None) == "sum"
        self.wants_scores = False
        self.scores: Scores | None = None
        self._probed: Callable[[], Any] = lambda: None  # the module that `_label_use` is of
        self._label_use: LabelUse | None = None
        self._looks_left = 0
        self.watch = ReductionWatch()
        self._unknown_counts = UnknownCountWatch()
        self._own_samples: ItemCount | None = None
        self._has_tokens_last = False
        self._normalised: dict[int, bool] = {}  # for each scalar of the output that is a weighted sum

    def bind(self) -> Call:
        backend = self.scope.backend
        self.run_whole = self.run_eagerly if backend is None else backend.forward(self.number)
        self._is_plain = self.autocast is None and backend is None
        self.gets_slices = any(owner.traits.repeats for owner in owners(self))
        layers = [layer for root in named_roots(self.scope.module).values() for layer in root.modules()]
        self._unwatched = [layer for layer in layers if isinstance(layer, LAYERS_WITH_FAST_PATH)]
        self._watches_criterion_only = self.traits.returns_step_output and self.criterion is not None
        self._is_probed = bool(layers) and self._probed() is layers[0]
        if self.scope.training and _has_rnn_dropout(self.scope.module):
            return self._forward_with_resumable_dropout
        return self._forward

    def _forward_with_resumable_dropout(self, data: Any) -> Any:
        """No checkpoint can hold the dropout state of cuDNN's RNNs. Drawing it for each batch costs a host sync."""
        if torch.are_deterministic_algorithms_enabled() or getattr(self.scope.run.files, "folder", None):
            rng_state.reseed_cudnn_dropout()
        return self._forward(data)

    def _forward(self, data: Any) -> Any:
        scope = self.scope
        scope.sample = data
        if not self._is_probed:
            self._probe()
        scope.label_use = self._label_use
        self.summed_gradients = None
        try:
            if scope.wants_plain_steps:
                output = self.run_eagerly(data)
            elif self.slices is not None and (joined := self.slices.run(data)):
                return joined[0]
            elif self._is_plain and self.wants_graph and torch.is_grad_enabled():
                output = self.op.forward(scope.module, data)  # the fast path
            else:
                output = self.run_whole(data)
        except ValueError as error:
            if scope.samples == 1 and "more than 1 value per channel" in str(error):
                error.add_note(
                    "BatchNorm cannot train on a batch of one sample. If it is the last, pass drop_last=True."
                )
            raise
        except RuntimeError as error:
            if "BCELoss are unsafe to autocast" not in str(error):
                raise
            raise PipelineError(
                f"torch refuses BCELoss under precision={self.precision!r} on a GPU, as 16-bit probabilities saturate.",
                "Take the last Sigmoid out of the model, and use BCEWithLogitsLoss.",
            ) from error
        if self.counts_items and (self.gets_slices or self.source is not None):  # its input may not be the whole batch
            samples = samples_in(data, None if self.gets_slices else scope.samples)
            self._own_samples = None if samples == scope.samples else ItemCount(samples)
        self.inspect_output(data, output)
        return output

    def inspect_output(self, batch: Any, output: Any) -> None:
        """Learn from an output what its losses are means over, and what its predictions are."""
        if self.counts_items:
            self._count_items(batch, output)
        if self.wants_scores and isinstance(output, tuple) and len(output) >= 3:
            self.wants_scores = False
            self.scores = scores_of(self.criterion, *output[:3])

    def _probe(self) -> None:
        self._is_probed = True
        roots = list(named_roots(self.scope.module).values())
        self._probed = weakref.ref(roots[0]) if roots else lambda: None
        is_needed = self.counts_items or self.criterion is not None
        self._label_use = probed_label_use(self.scope.module, self.scope.device) if is_needed else None
        is_known = self._label_use is not None and self._label_use.is_over_labels
        self._looks_left = 0 if is_known or self.criterion is not None else _MOST_LOOKS

    @property
    def is_looking(self) -> bool:
        """Whether it needs its own predictions, to see how the model's loss uses the labels."""
        return bool(self.counts_items and self.traits.returns_step_output and self._looks_left)

    def twin_of(self, scalar: Tensor) -> Tensor:
        """A scalar of the latest output, or if that has no autograd graph a twin that has one."""
        return scalar if scalar.requires_grad else self.watch.twin_of(scalar)

    def _count_items(self, batch: Any, output: Any) -> None:
        """Note what each scalar of the output is a mean over. A compiled graph has noted that already."""
        scope, is_default = self.scope, self.traits.returns_step_output
        given, scope.num_items = scope.num_items, None
        if is_default and is_scalar(output[0]):
            self._look_at_labels(*output[:3])
        elif given is None and not (self.wants_graph or self.watch.twins):
            return
        is_told_its_items = type(batch) is not tuple and isinstance(batch, Mapping) and "num_items_in_batch" in batch
        losses = output[0] if type(output) is StepOutput else output
        for position, scalar in enumerate(filter(is_scalar, [losses] if type(losses) is Tensor else tensors(losses))):
            noted = scope.item_counts.get(id(scalar))
            count = item_count(self.twin_of(scalar), scope.samples) if noted is None else noted[1]
            if count is not None and count.weights is not None:
                count = self._count_of_weighted_sum(position, count, count.weights)
            if given is not None:
                count = _given_count(given, scope.samples or 1)
            elif count is not None and scope.gathered_rows and count.terms == scope.gathered_rows[0]:
                count = ItemCount(scope.gathered_rows[1], is_sum=count.is_sum)  # each rank has this loss over all rows
            elif is_default and scalar is output[0]:
                count = self._count_of_default_loss(count, batch, output[2])
            if count is not None and is_told_its_items and batch["num_items_in_batch"] is not None:
                count = ItemCount(count.terms, is_sum=True)  # transformers has divided by the whole update's items
            scope.note_item_count(scalar, count)
        self.watch.twins.clear()

    def _count_of_weighted_sum(self, position: int, count: ItemCount, weights: Tensor) -> ItemCount:
        """Weights that add up to 1 make a sum a mean. The first batch with several decides, for one host sync."""
        is_open = position not in self._normalised and self.scope.samples > 1 and not weights.is_meta
        if is_open and (number := weights.item()) == 0:
            return ItemCount(0, is_sum=True)  # it adds nothing, whichever it is
        if is_open and number != 1:
            self._normalised[position] = number > 0
        return ItemCount(count.terms, weights.abs()) if self._normalised.get(position) else count

    def _look_at_labels(self, loss: Tensor, predictions: Any, targets: Any) -> None:
        self._has_tokens_last = self._criterion.is_by_target and are_token_logits(self.scope, predictions, targets)
        if self._looks_left:
            seen = label_use(self.twin_of(loss), predictions, targets) if has_class_indices(targets) else None
            self._label_use = seen or self._label_use
            self._looks_left = 0 if seen else self._looks_left - 1

    def _count_of_default_loss(self, count: ItemCount | None, batch: Any, targets: Any) -> ItemCount | None:
        scope, use = self.scope, self._label_use or LabelUse()
        if (count is not None and getattr(targets, "ndim", 0) < 2) or not has_class_indices(targets):
            return count
        if count is None and use.is_over_labels and self.criterion is None:  # the user has compiled the model
            count = use.item_count(targets, batch)
        if count is None or not count.are_labels:
            return count
        if use.shifts and count.terms == targets.numel() and (self.criterion is None or self._has_tokens_last):
            count = count._replace(terms=targets[..., 1:].numel())  # the last position has no label to predict
        if are_tokens(targets) and scope.counts_loss_items and scope.samples and not targets.is_meta:
            scope.tokens = count.counted
        return count

    def unseen_item_count(self) -> ItemCount | None:
        scope = self.scope
        if self._unknown_counts.is_watching and not self.sums_loss:
            targets = targets_of(scope.sample)
            may_be_ragged = has_class_indices(targets) and targets.ndim > 1
            count = count_of_labels(targets, self._criterion.ignore_index) if may_be_ragged else None
            self._unknown_counts.note(scope.batch, count, scope.size)
        return self._own_samples

    @property
    def has_classes_second(self) -> bool:
        """Whether the predictions went into one of torch's criteria, which take ``(N, C, ...)``."""
        return self.traits.returns_step_output and self._criterion.is_by_target and not self._has_tokens_last

    def labels(self) -> tuple[int, bool]:
        """The label that the loss ignores, and whether the loss compares each position with the next label."""
        use = self._label_use or LabelUse()
        if self.criterion is None:
            return use.ignore_index, use.shifts
        # A causal model with the user's own criterion leaves the shifting to that criterion.
        may_shift = self._has_tokens_last or not self._criterion.is_by_target
        return self._criterion.ignore_index, may_shift and use.shifts

    def end_pass(self) -> Any:
        if self._unknown_counts.end_pass():
            warn(
                f"The batches of {self.scope.name!r} differ in how many of their labels count, and it cannot be seen "
                "what the averaged value is a mean over, so each is weighted by its samples. Say which is right "
                "with size=, such as size=lambda batch: (batch[1] != -100).sum() or "
                "size=lambda batch: len(batch[1])."
            )
        return SKIP

    def run_eagerly(self, data: Any) -> Any:
        if torch.compiler.is_compiling() or self.wants_graph or not self.counts_items:
            return self.run_in_modes(data)
        if not self._watches_criterion_only:
            return self.run_watched(data)
        self.scope.reductions = self.watch
        try:
            return self.run_in_modes(data)
        finally:
            self.scope.reductions = None

    def run_watched(self, data: Any) -> Any:
        """Run the forward, and keep each scalar that it computes until its items are counted."""
        with self.watch.outside(self._unwatched) if self._unwatched else self.watch:
            return self.run_in_modes(data)

    def run_in_modes(self, data: Any) -> Any:
        """Call the Step's forward, with autograd and autocast set."""
        scope = self.scope
        if self.autocast is None and torch.is_grad_enabled() == self.wants_graph:
            return self.op.forward(scope.module, data)
        with torch.set_grad_enabled(self.wants_graph):
            if self.autocast is None:
                return self.op.forward(scope.module, data)
            # If autocast were held open across batches, it would keep its copies of weights that have since changed.
            with torch.autocast(scope.device.type, self.autocast):
                return self.op.forward(scope.module, data)
