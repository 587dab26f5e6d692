"""A chain, resolved once into places, and the way of one batch through them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchpipe.core.context import Scope
from torchpipe.core.directions import Directions
from torchpipe.core.frequency import Frequency
from torchpipe.core.linking import link
from torchpipe.core.node import SKIP, Node, Operator, StepNode
from torchpipe.core.process_group import Backend, Call, Data, ProcessGroup, SingleProcess
from torchpipe.utils.devices import device_of, named_roots, resolve_device
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import keep_state_dtypes
from torchpipe.utils.nested import batch_mover


class Probe:
    """Observes a run for ``tp.check`` and ``tp.profile``. This one changes nothing, and so costs nothing."""

    wants_eager = False  # every Step runs as it was written

    def wrap(self, node: Node[Any], call: Call) -> Call:
        """What a place's values are given to."""
        return call

    def wrap_end(self, node: Node[Any], end_pass: Callable[[], Any]) -> Callable[[], Any]:
        """What ends a pass at a place."""
        return end_pass

    def data(self, scope: Scope, source: Any) -> Data | None:
        """What a pass reads instead of its Epoch's data, if anything."""
        return None


class Chain:
    """The places of one sequence: the whole chain, or one branch. Each is also added to ``everywhere``."""

    def __init__(
        self,
        op: Operator,
        scope: Scope,
        everywhere: list[Node[Any]],
        is_stage: bool = False,
        owner: Node[Any] | None = None,
    ) -> None:
        self.scope = scope
        self.owner = owner
        self.number = 0 if owner is None else len(owner.branches)
        self.nodes: list[Node[Any]] = []
        for part in op.__parts__():
            node = part.__make_node__()
            node.attach(self, scope, len(everywhere), is_stage)
            self.nodes.append(node)
            everywhere.append(node)
            for branch in node.branch_operators():
                node.branches.append(Chain(branch, scope, everywhere, is_stage, node))
            if node.gives_branch_output and node.branches:
                node.gathers = all(any(inner.gathers for inner in branch.nodes) for branch in node.branches)

    def run(self, data: Any, start: int = 0) -> Any:
        """Feed a value through. This is the one loop that runs operators."""
        scope = self.scope
        try:
            for node in self.nodes[start:] if start else self.nodes:
                scope.node = node
                data = node.call(data)
                if data is SKIP:
                    break
        except Exception as error:
            node.annotate(error)
            raise
        return data

    def end_pass(self) -> Any:
        """Let each place emit to those on its right. Returns what came out at the end, or SKIP."""
        result = SKIP
        for node in self.nodes:
            self.scope.node = node
            try:
                emitted = node.call_end()
            except Exception as error:
                node.annotate(error)
                raise
            if emitted is not SKIP:
                result = self.run(emitted, node.index + 1)
        return result

    def expect(self, frequency: Frequency) -> Frequency:
        """Tell each place how often values will reach it."""
        for node in self.nodes:
            frequency = node.expect(frequency)
        return frequency

    def directions(self, incoming: Directions) -> Directions:
        """Tell each place which way its input improves."""
        for node in self.nodes:
            incoming = node.directions(incoming)
        return incoming


class Plan:
    """A chain that is checked. Building one touches nothing outside it; ``move``, ``start`` and ``bind`` ready it."""

    def __init__(self, op: Operator, scope: Scope, is_stage: bool = False) -> None:
        self.scope = scope
        self.nodes: list[Node[Any]] = []
        self.root = Chain(op, scope, self.nodes, is_stage)
        self.steps = [node for node in self.nodes if isinstance(node, StepNode)]
        self.updates = link(self.nodes)
        self.trains = bool(self.updates)
        self._is_stage = is_stage
        self.find_directions()
        scope.run.plans.append(self)
        for step in self.steps:
            is_detached = any(owner.cuts_graph for owner in step.owners())
            step.wants_graph = self.trains and not is_detached if step.gradient is None else step.gradient
        devices = {resolve_device(step.device) for step in self.steps if step.device is not None}
        if len(devices) > 1:
            raise PipelineError(
                f"The Steps of one chain name different devices ({', '.join(sorted(map(str, devices)))}), but they "
                "share one module.",
                "Name the device once, or move tensors with tp.To.",
            )
        self._asked_device = devices.pop() if devices else None
        self._move: Call = lambda batch: batch

    def find_directions(self) -> None:
        """Work out which way each value improves. A stage gets what the plans before it have logged."""
        self.scope.directions = {}
        self.root.directions(dict(self.scope.run.directions) if self._is_stage else {})

    def _confirm_passing(self, node: Node[Any], call: Call, data: Any) -> Any:
        output = call(data)
        if node.is_taken_to_pass_input and output is not SKIP:
            node.is_taken_to_pass_input = False
            if output is not data:
                node.may_pass_input = False
                self.scope.run.directions.clear()
                for plan in self.scope.run.plans:
                    plan.find_directions()
        return output

    def criteria(self) -> list[torch.nn.Module]:
        """The Steps' criteria that are modules."""
        return [step.criterion for step in self.steps if isinstance(step.criterion, torch.nn.Module)]

    def modules(self) -> list[torch.nn.Module]:
        """The modules that it runs, and those that its operators hold."""
        held = (module for node in self.nodes for module in node.modules())
        return list(dict.fromkeys([*named_roots(self.scope.module).values(), *held]))

    def join(self, process_group: ProcessGroup) -> None:
        """Run with this team from now on."""
        self.scope.process_group = process_group
        for update in self.updates:
            update.reducer = process_group.reducer(update.parameters, update.last)

    def move(self) -> None:
        """Choose the device, and move the module and the criteria there."""
        device = self._asked_device or device_of(self.scope.module)
        if device is not None:
            self.scope.device = device
            self._move = batch_mover(device)
            self._move_modules(device)
        for update in self.updates:
            update.scaling.bind(self.scope.device)

    def _move_modules(self, device: torch.device) -> None:
        # With no device asked for, the module stays as it is: its parts may lie on several on purpose.
        roots = named_roots(self.scope.module).values() if self._asked_device else ()
        strays = [part for part in (*roots, *self.criteria()) if _strays_from(part, device)]
        if not strays:
            return
        for part in strays:
            part.to(device)
        for update in self.updates:
            for optimizer in update.optimizers():
                if optimizer.state:
                    # Loading is the public way to put each entry where its parameter now is.
                    state = optimizer.state_dict()
                    optimizer.load_state_dict(state)
                    keep_state_dtypes(optimizer, state)

    def start(self, probe: Probe) -> None:
        """Give each place its blank state."""
        for node in self._each_node():
            node.start()
            call = node.forward()
            if node.is_taken_to_pass_input:
                call = functools.partial(self._confirm_passing, node, call)
            if node.is_reduced:
                call = functools.partial(self.scope.on_result, call)
            node.call = probe.wrap(node, call)
            node.call_end = probe.wrap_end(node, node.end_pass)

    def bind(self) -> None:
        """A run, or a direct call, is about to begin."""
        for node in self.nodes:
            node.bind()

    def run_batch(self, batch: Any, samples: int, size: float | None = None) -> Any:
        """Take one batch to the device and through the chain. ``size`` is its weight, if that is not its samples."""
        scope = self.scope
        scope.samples = samples
        scope.size = samples if size is None else size
        scope.in_batch = True
        scope.sample = batch = self._move(batch)
        try:
            result = self.root.run(batch)
        finally:
            for update in self.updates:
                update.end_batch()
        scope.in_batch = False
        scope.batch += 1
        if scope.training:
            scope.run.step += 1
        else:
            scope.run.evaluated += 1
        return result

    @property
    def is_accumulating(self) -> bool:
        """Whether gradients are waiting for more micro-batches."""
        return any(update.accumulation.open for update in self.updates)

    def end_pass(self) -> dict[str, Any]:
        """Step open windows, let accumulators emit, and return the summary."""
        scope = self.scope
        scope.size = 1
        scope.padding = scope.in_batch = False
        for update in self.updates:
            update.end_pass(step=not scope.run.diverged)
        if scope.run.diverged:
            return self.abandon_pass()
        self.root.end_pass()
        return self._take_summary()

    def abandon_pass(self) -> dict[str, Any]:
        """End the pass with no further step and no emission."""
        for update in self.updates:
            update.end_pass(step=False)
        for node in self.nodes:
            node.abandon_pass()
        return self._take_summary()

    def end_run(self) -> list[Callable[[], Any]]:
        """Tell each place that the run has ended. Returns the functions that undo what they did."""
        undos = [node.end_run() for node in self._each_node()]
        return [undo for undo in undos if callable(undo)]

    def close(self) -> None:
        """Let go of the user's objects, so that they are freed as soon as the user drops them."""
        self.scope.module = self.scope.sample = None
        self.scope.process_group = SingleProcess()
        self.scope.backend = Backend()
        self.scope.run.modules = []
        self.scope.run.plans = []
        self.scope.run.schedules = {}
        self.scope.run.switched_optimizers = []
        self.scope.run.updates.clear()
        for node in self.nodes:
            node.close()

    def _each_node(self) -> Iterator[Node[Any]]:
        """For calls outside a pass, in which an operator may ask for its context too."""
        for node in self.nodes:
            self.scope.node = node
            yield node

    def _take_summary(self) -> dict[str, Any]:
        scope = self.scope
        scope.run.metrics_buffer.flush()
        summary = scope.summary
        scope.summary = {}
        scope.batch = 0
        scope.sample = None
        scope.padding = scope.in_batch = False
        return summary


def _strays_from(module: torch.nn.Module, device: torch.device) -> bool:
    return any(tensor.device != device for tensor in itertools.chain(module.parameters(), module.buffers()))
