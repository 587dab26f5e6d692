"""Watch: logging each layer's activations, gradient norm and update-to-weight ratio."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from torchpipe.core.metrics_buffer import WATCH
from torchpipe.core.node import CopiedNode, Node
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.traits import Traits
from torchpipe.core.update import Update
from torchpipe.ops.steps import StepNode, steps_among
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.devices import widest_float
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.gradients import parameters_of, whole_norm
from torchpipe.utils.modules import eagerly, has_collectives_in_forward, hooked, layer_paths, overlap
from torchpipe.utils.nested import map_tensors, tensors
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.sharding import whole
from torchpipe.utils.torch_private import is_compiled, is_in_function_transform


class Watch(Operation):
    """Log what each layer of ``module`` does in the first update, and in every ``every``-th after it.

    The names are ``watch/<quantity>/<layer>``, for the quantities ``activation_mean``, ``activation_std``,
    ``grad_norm`` and ``update_ratio``. It may stand anywhere in a chain that trains, and passes its input on.

    A layer is a module with parameters of its own, or without children. Its activations are its first floating output,
    over all calls of the update in all processes. ``grad_norm`` is unscaled and before clipping. ``update_ratio`` is
    the norm of the step over that of the parameters, or 1 if they were zero. TensorBoard shows all layers together
    under *Custom Scalars*, and progress bars leave them out.

    A resumed run may add or drop it. If an update is dropped, the next one is watched. A watched update copies the
    trained weights and has hooks, but in one process no host sync. A compiled model runs forward once more, eagerly,
    which copies it to main memory. Layers in TorchScript, under ``torch.vmap`` or in a function that you compiled have
    no activations logged.

    Example::

        learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)
        train = tp.Epoch(step ** learn ** tp.Watch(net, every=2), net, feed)
        figure = tp.Loop(train, epochs=3).run().plot("watch")
    """

    __node__: "_WatchNode"
    traits = Traits(is_opaque=False, passes_input=True, required_in_checkpoint=False)

    def __init__(self, module: nn.Module, every: int = 100) -> None:
        if not isinstance(module, nn.Module):
            raise PipelineError(f"Watch needs a module, not {short_repr(module)}.", "Write tp.Watch(model).")
        self.module = module
        self.every = whole_number("every", every)

    def forward(self, data: Any) -> Any:
        return data

    def state_dict(self) -> dict[str, Any]:
        return {
            "moments": [each.moments if each.update.accumulation.is_open else {} for each in self.__node__.observers]
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for observer, moments in zip(self.__node__.observers, state["moments"]):
            observer.moments = dict(moments)

    def __make_node__(self) -> Node[Any]:
        return _WatchNode(self)


class _WatchNode(CopiedNode[Watch]):
    """Follows each update that trains the module, or the first update if the module is frozen."""

    def __init__(self, op: Watch) -> None:
        super().__init__(op, keeps_state=True, needs_all_ranks=True)
        self.traits = self.traits.replace(state_per_rank=True)
        self.subject = op.module
        self.reads_input = self.splits_graph = False
        self.not_searched = self.free_arguments = tuple(vars(op))
        self.observers: list[_UpdateObserver] = []

    def start(self) -> None:
        if self.is_started:
            return
        super().start()
        plan = next(plan for plan in self.scope.run.plans if plan.scope is self.scope)
        updates = [update for update in plan.updates if update.optimizes]
        if not updates:
            raise PipelineError(
                f"{self} watches updates, and its chain has none.", "Put it in the chain that holds tp.Optimize."
            )
        own = [update for update in updates if any(overlap(self.subject, each) for each in update.optimizers())]
        for update in own or updates[:1]:
            if self.condition not in (None, update.condition):
                raise PipelineError(
                    f"{self} counts updates itself, and stands in a branch that runs for some batches only.",
                    "Take it out of that branch, and write tp.Watch(module, every=n).",
                )
            observer = _UpdateObserver(self.op, update, [other for other in own if other is not update])
            self.observers.append(observer)
            update.observers.append(observer)
            feeding = dict.fromkeys(step for backward in update.backwards for step in backward.path.steps)
            for step in steps_among(feeding or plan.steps):
                step.wrappers.append(lambda call, s=step, o=observer: functools.partial(o.forward, s, call))  # type: ignore[misc]


class _UpdateObserver:
    """Measures one update, when that is due.

    Attributes:
        moments: For each layer, the count, the sum and the sum of squares of its outputs in this update so far.
    """

    def __init__(self, op: Watch, update: Update, other_updates: list[Update]) -> None:
        self.op = op
        self.update = update
        self.scope = update.scope
        self.moments: dict[str, Tensor] = {}
        self._other_updates = other_updates
        self._batch: tuple[int, int] | None = None
        self._results: dict[str, Tensor] = {}
        self._weights_before: dict[str, list[tuple[Tensor, Tensor]]] = {}

    @property
    def _is_due(self) -> bool:
        scope, optimizer = self.scope, self.update.optimizes[0].subject
        if scope.run.updates[optimizer] % self.op.every or scope.in_closure:
            return False
        scope.flush()
        scope.run.settle()  # a gradient scaler may have dropped the latest step
        return scope.run.updates[optimizer] % self.op.every == 0

    def _layers(self) -> dict[nn.Module, str]:
        """The layers by their names in the Epoch's module, without the parts that only another update trains."""
        own = set(self.update.parameters())
        foreign = {parameter for other in self._other_updates for parameter in other.parameters()} - own
        paths = layer_paths(self.op.module) | layer_paths(self.scope.module)
        return {layer: paths[layer] or type(layer).__name__ for layer in _layers_in(self.op.module, own, foreign)}

    def forward(self, step: StepNode, call: Call, data: Any) -> Any:
        """Run a Step."""
        scope = self.scope
        if not self._is_due:
            return call(data)
        batch = scope.run.step, scope.run.evaluated
        if batch != self._batch and not self.update.accumulation.is_open:
            self.moments = {}
        self._batch = batch
        layers = (layer for root in (*scope.run.modules, self.op.module) for layer in root.modules())
        is_eager = scope.backend is None and not any(map(is_compiled, layers))
        if is_eager or has_collectives_in_forward(scope.module):
            with self._hooked():
                return call(data)
        # A hook would need a graph of its own, and an eager step would round differently. So forward runs twice.
        with self._undone(step), self._hooked(), eagerly(), scope.closure():
            scope.sample = map_tensors(lambda tensor: tensor.clone(), data)  # forward may write to its batch
            step.run_eagerly(scope.sample)
        return call(data)

    @contextlib.contextmanager
    def _undone(self, step: StepNode) -> Iterator[None]:
        scope = self.scope
        gradients = [parameter.grad for parameter in parameters_of(*scope.run.modules)]
        with rng_state.preserved(), Rollback(ignore=(Exception,)) as rollback:
            rollback.snapshot_reachable([step.op, scope.module], skip=[*gradients, *scope.run.optimizers])
            yield

    def _hooked(self) -> contextlib.AbstractContextManager[None]:
        names = self._layers()
        return hooked(names, lambda *_: None, lambda layer, outputs: self._add_output(names[layer], outputs))

    def _add_output(self, name: str, outputs: Any) -> None:
        if torch.compiler.is_compiling() or is_in_function_transform() or self.scope.is_padding:
            return
        output = next((each for each in tensors(outputs) if each.is_floating_point()), None)
        if output is None or output.is_nested or output.layout is not torch.strided or not output.numel():
            return
        values = whole(output.detach()).to(torch.promote_types(output.dtype, torch.float32))
        variance, mean = torch.stack(torch.var_mean(values, correction=0)).to(widest_float(values.device))
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * values.numel()
        self.moments[name] = moments + self.moments[name].to(moments) if name in self.moments else moments

    @torch.no_grad()
    def before_step(self) -> None:
        """The gradients are finished. They are still scaled, and not yet clipped."""
        if self.scope.in_closure:
            return
        self._results, self._weights_before = {}, {}
        if not self._is_due:
            return
        for name, (count, total, squares) in self._moments_of_all_ranks().items():
            self._results[f"activation_mean/{name}"] = mean = total / count
            self._results[f"activation_std/{name}"] = (squares / count - mean**2).clamp(min=0).sqrt()
        scale = self.update.scaling.scale(torch.ones((), device=self.scope.device))
        stepped = set(self.update.parameters())
        for layer, name in self._layers().items():
            parameters = [each for each in _own_parameters(layer) if each in stepped and each.requires_grad]
            gradients = [each.grad for each in parameters if each.grad is not None]
            if gradients and self.update.backwards:  # a closure of the user's has yet to make them
                norm = _norm(gradients)
                self._results[f"grad_norm/{name}"] = norm / scale.to(norm.device)
            if parameters:
                self._weights_before[name] = [(each, each.clone()) for each in parameters]

    def _moments_of_all_ranks(self) -> dict[str, Tensor]:
        group = self.scope.process_group
        if group.size == 1:
            return self.moments
        totals: dict[str, Any] = {}
        for of_rank in group.gather(map_tensors(lambda tensor: tensor.cpu(), self.moments)):
            for name, moments in of_rank.items():
                totals[name] = totals.get(name, 0) + moments
        return totals

    def after_step(self) -> None:
        """The last Optimize has run. If the step was dropped, the next update is watched instead."""
        if not (self._results or self._weights_before):
            return
        results, weights = self._results, self._weights_before
        self._results, self._weights_before, self.moments = {}, {}, {}
        self.scope.flush()
        self.scope.run.settle()
        if not self.update.stepped:
            return
        for name, pairs in weights.items():
            change = _norm([parameter.detach() - before for parameter, before in pairs])
            size = _norm([before for _, before in pairs])
            results[f"update_ratio/{name}"] = (change / size).where(size != 0, change.sign())
        for name, value in results.items():
            self.scope.log(f"{WATCH}/{name}", value)


def _layers_in(module: nn.Module, own: set[Tensor], foreign: set[Tensor]) -> Iterator[nn.Module]:
    """The modules that have parameters of their own, or no children."""
    if foreign and own.isdisjoint(module.parameters()) and not foreign.isdisjoint(module.parameters()):
        return
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    if not children or _own_parameters(module):
        yield module
    for child in children:
        yield from _layers_in(child, own, foreign)


def _own_parameters(layer: Any) -> list[Tensor]:
    return [*layer.parameters(recurse=False), *(layer.parametrizations.parameters() if is_parametrized(layer) else ())]


def _norm(parts: list[Tensor]) -> Tensor:
    return whole_norm([each.to(torch.promote_types(each.dtype, torch.float32)) for each in parts])
