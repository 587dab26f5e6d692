"""A chain resolved into nodes, and the way of one batch through them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torchpipe.core.context import Scope
from torchpipe.core.direction_inference import DirectionInference
from torchpipe.core.finite_guard import FiniteGuard
from torchpipe.core.frequency import Frequency
from torchpipe.core.held_objects import modules_of
from torchpipe.core.journal import recording
from torchpipe.core.linking import link
from torchpipe.core.loss_path import is_step
from torchpipe.core.node import SKIP, Node, Operator, Role, annotate, attach, branch_operators, owners
from torchpipe.core.process_group import ProcessGroup
from torchpipe.core.protocols import Call, Data
from torchpipe.utils.batches import batch_mover
from torchpipe.utils.devices import device_of, named_roots, resolve_device
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import keep_state_dtypes
from torchpipe.utils.state_dicts import is_sharded


class Probe:
    """Observes a run for ``tp.check`` and ``tp.profile``. This base class changes nothing, and costs nothing."""

    wants_eager = False  # no Step is compiled

    def wrap(self, node: Node[Any], call: Call) -> Call:
        """Wrap the function that gets a node's inputs."""
        return call

    def wrap_end(self, node: Node[Any], end_pass: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap a node's ``end_pass``."""
        return end_pass

    def data(self, scope: Scope, source: Any) -> Data | None:
        """What a pass reads in place of its Epoch's data, if anything."""
        return None


class Segment:
    """A sequence of nodes: a whole chain, or a branch of ``owner``. Each node is also appended to ``all_nodes``."""

    def __init__(
        self,
        op: Operator,
        scope: Scope,
        all_nodes: list[Node[Any]],
        is_stage: bool = False,
        owner: Node[Any] | None = None,
    ) -> None:
        self.scope = scope
        self.owner = owner
        self.number = 0 if owner is None else len(owner.branches)
        self.nodes: list[Node[Any]] = []
        for part in op.__parts__():
            node = part.__make_node__()
            attach(node, self, scope, len(all_nodes), is_stage)
            all_nodes.append(node)
            for branch in branch_operators(node):
                node.branches.append(Segment(branch, scope, all_nodes, is_stage, node))
            if node.traits.returns_branch_output and node.branches:
                reduces = all(any(inner.traits.reduces for inner in branch.nodes) for branch in node.branches)
                node.traits = node.traits.replace(reduces=reduces)

    def run(self, data: Any, start: int = 0) -> Any:
        """Feed a value through the nodes, until one returns SKIP."""
        scope = self.scope
        try:
            for node in self.nodes[start:] if start else self.nodes:
                scope.node = node
                data = node.call(data)
                if data is SKIP:
                    break
        except Exception as error:
            annotate(error, node)
            raise
        return data

    def end_pass(self) -> Any:
        """Let each node emit a result to the nodes on its right. Returns the last output, or SKIP."""
        result = SKIP
        for node in self.nodes:
            self.scope.node = node
            try:
                emitted = node.call_end()
            except Exception as error:
                annotate(error, node)
                raise
            if emitted is not SKIP:
                result = self.run(emitted, node.index + 1)
        return result

    def infer(self, frequency: Frequency) -> Frequency:
        """Tell each node how often it gets an input."""
        for node in self.nodes:
            frequency = node.infer(frequency)
        return frequency


class Plan:
    """A checked chain. Building it has no side effects. ``move``, ``start`` and ``bind`` make it ready to run."""

    def __init__(self, op: Operator, scope: Scope, is_stage: bool = False) -> None:
        self.scope = scope
        self.nodes: list[Node[Any]] = []
        self.root = Segment(op, scope, self.nodes, is_stage)
        self.steps = list(filter(is_step, self.nodes))
        self.updates = link(self.nodes)
        self.trains = bool(self.updates)
        scope.may_drop_updates = any(
            update.scaling.is_present or any(node.may_drop for node in update.nodes) for update in self.updates
        )
        self.directions = DirectionInference(self.root, scope, is_stage)
        scope.run.plans.append(self)
        self.guard = scope.guard = FiniteGuard(scope, self.updates, self.modules) if self.updates else None
        for step in self.steps:
            is_detached = any(owner.traits.cuts_graph for owner in owners(step))
            step.wants_graph = self.trains and not is_detached if step.gradient is None else step.gradient
        devices = {resolve_device(step.device) for step in self.steps if step.device is not None}
        if len(devices) > 1:
            raise PipelineError(
                f"The Steps of one chain name different devices ({', '.join(sorted(map(str, devices)))}), but they "
                "share one module.",
                "Name the device once, or move tensors with tp.To.",
            )
        self._named_device = devices.pop() if devices else None
        self._move_batch: Call = lambda batch: batch
        self._pending_copies: list[Any] = []

    def criteria(self) -> list[nn.Module]:
        """The Steps' criteria that are modules."""
        return [step.criterion for step in self.steps if isinstance(step.criterion, nn.Module)]

    def modules(self) -> list[nn.Module]:
        """The modules that the chain runs, and those that its operators hold."""
        held = (module for node in self.nodes for module in modules_of(node))
        return list(dict.fromkeys([*named_roots(self.scope.module).values(), *held]))

    def join(self, process_group: ProcessGroup) -> None:
        """Run in this process group from now on."""
        self.scope.process_group = process_group
        for update in self.updates:
            update.reducer = process_group.reducer(update.parameters)

    def move(self) -> None:
        """Choose the device, and move the module and the criteria to it."""
        device = self._named_device or device_of(self.scope.module)
        if device is not None:
            self.scope.device = device
            self._move_batch = batch_mover(device, self._pending_copies)
            self._move_modules(device)
        for update in self.updates:
            update.scaling.bind(self.scope.device)

    def _move_modules(self, device: torch.device) -> None:
        # If no Step names a device the module stays where it is, since it may lie on several devices on purpose.
        roots = named_roots(self.scope.module).values() if self._named_device else ()
        elsewhere = [module for module in (*roots, *self.criteria()) if not _is_on(module, device)]
        for module in elsewhere:
            module.to(device)
        for update in self.updates if elsewhere else ():
            for optimizer in update.optimizers():
                if optimizer.state:
                    # Loading is the public way to move an optimizer's state to its parameters.
                    state = optimizer.state_dict()
                    optimizer.load_state_dict(state)
                    keep_state_dtypes(optimizer, state)

    def start(self, probe: Probe) -> None:
        """Give each node blank state."""
        for update in self.updates:
            for node in {backward.path.nodes[0] for backward in update.backwards if backward.path.nodes}:
                node.wrappers.append(functools.partial(recording, update, node))
        for node in self._each_node():
            node.start()
            node.is_started = True
            node.wrappers.append(functools.partial(self.directions.confirming, node))
            if node.is_reduced:
                node.wrappers.append(lambda call: functools.partial(self.scope.call_on_result, call))
            node.wrappers.append(functools.partial(probe.wrap, node))
            node.call_end = probe.wrap_end(node, node.end_pass)

    def bind(self) -> None:
        """A run is about to begin."""
        if self.guard is not None:
            self.guard.forget_buffers()
        for node in self.nodes:
            node.call = node.bind() if self.scope.backend is None else self.scope.backend.wrap(node, node.bind())
            if is_step(node):
                node.call = self.scope.process_group.wrap_step(node, node.call)
            for wrap in node.wrappers:
                node.call = wrap(node.call)

    def run_batch(self, batch: Any, samples: int, size: float | None = None) -> Any:
        """Move one batch to the device and run the chain on it. ``size`` is its item count, if not its samples.

        A process that is out of data may give SKIP, and then only takes part in the other processes' updates.
        """
        scope = self.scope
        scope.samples = samples
        scope.size = samples if size is None else size
        scope.in_batch = True
        if scope.traces_indices:
            scope.traced_indices = scope.indices
        scope.sample = batch = self._move_batch(batch)
        guard = self.guard
        try:
            if guard is not None:
                guard.begin_batch()
            result = SKIP if batch is SKIP else self.root.run(batch)
            if scope.process_group.size > 1:
                scope.process_group.end_batch()
            if guard is not None:
                guard.end_batch()
        finally:
            scope.is_dropped = False
            scope.item_counts.clear()
            scope.repeats_before = 0
            for update in self.updates:
                update.end_batch()
            if scope.queue is not None:
                scope.queue.flush()
            while self._pending_copies:  # the source may refill its pinned memory; this batch's kernels are queued
                self._pending_copies.pop().synchronize()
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
        return any(update.accumulation.is_open for update in self.updates)

    def end_pass(self) -> dict[str, Any]:
        """Step on any accumulated gradients, let the accumulators emit, and return the summary."""
        scope = self.scope
        scope.size = 1
        scope.is_padding = scope.in_batch = False
        for update in self.updates:
            update.end_pass(step=not scope.run.diverged)
        scope.is_dropped = False
        scope.flush()
        scope.run.settle()
        if self.guard is not None:
            self.guard.verify()
            self.guard.forget_buffers()
        if scope.run.diverged:
            return self.abandon_pass()
        self.root.end_pass()
        return self._take_summary()

    def abandon_pass(self) -> dict[str, Any]:
        """End the pass without an optimizer step, and empty the accumulators."""
        for update in self.updates:
            update.end_pass(step=False)
        for node in self.nodes:
            if node.role is Role.ACCUMULATOR:
                node.start()
        return self._take_summary()

    def end_run(self) -> list[Callable[[], Any]]:
        """Call each node's ``end_run``. Returns the functions that undo those calls."""
        return list(filter(callable, [node.end_run() for node in self._each_node()]))

    def close(self) -> None:
        """Drop all references to the user's objects, so that they are freed as soon as the user drops them."""
        self.scope.close()
        self.guard = None
        for update in self.updates:
            update.forget_journal()
        release(self.nodes)

    def _each_node(self) -> Iterator[Node[Any]]:
        """Each node, made the running one, since an operator may call ``tp.context()`` outside a pass too."""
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
        scope.is_padding = scope.in_batch = False
        return summary


def release(nodes: list[Node[Any]]) -> None:
    """Empty the nodes. They refer to each other, so otherwise only the garbage collector would free what they hold."""
    for node in nodes:
        if (plan := vars(node).get("plan")) is not None:
            plan.close()
        vars(node).clear()


def _is_on(module: nn.Module, device: torch.device) -> bool:
    """``fully_shard`` has placed its own parameters, perhaps offloaded to the CPU."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return all(tensor.device == device or is_sharded(tensor) for tensor in tensors)
