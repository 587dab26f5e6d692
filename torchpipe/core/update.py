"""An update: the nodes that serve one optimizer step, and the gradient accumulation that they share."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchpipe.core.context import Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.item_counts import ItemCount
from torchpipe.core.journal import Journal, MicroBatch
from torchpipe.core.loss_path import LossPath
from torchpipe.core.node import Branch, CopiedNode, Node, Op, Role
from torchpipe.core.process_group import GradientReducer
from torchpipe.core.scaling import Scaling
from torchpipe.core.traits import overridden_methods
from torchpipe.utils.devices import READ_WITHOUT_SYNC, is_free_to_read, named_roots, widest_float
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import gradients_of, multiply, parameters_of
from torchpipe.utils.modules import overlap
from torchpipe.utils.sharding import sharded_like
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import tensor_version

MOST_GRADIENT_BYTES = 1 << 30  # of all ranks together, in a checkpoint. Beyond that it holds their mean.
_UPDATE_ROLES = (Role.ZERO_GRAD, Role.BACKWARD, Role.PRE_STEP, Role.OPTIMIZE, Role.SCALER, Role.POST_STEP)


class UpdateNode(CopiedNode[Op]):
    """A node that can be part of an update. The parameters of its ``subject`` decide which update it joins.

    Attributes:
        updates: The updates that it has joined. Only a ZeroGrad may serve several.
        follows: The Optimize nodes whose steps it waits for.
    """

    role = Role.POST_STEP
    accumulate = 1
    scaler: torch.amp.GradScaler | None = None
    by_position = False  # it has no subject, and serves the optimizers next to it
    is_read_only = False  # it changes nothing, so it may stand in an If or Every branch of its own
    may_drop = False  # it may drop its update
    reads_norm = False  # it begins with the gradients' norm, and keeps the update's `known_norm` true
    needs_loss = False  # it cannot act in a process that has skipped the batch
    has_own_closure = False  # an Optimize whose closure makes the gradients, so that it needs no Backward
    sums_loss = False  # a Backward whose criterion has `reduction="sum"`. An update's Backwards agree on that.

    def __init__(self, op: Op, **traits: Any) -> None:
        super().__init__(op, **{"passes_input": True, "needs_all_ranks": True, **traits})
        self.updates: list[Update] = []
        self.follows: list[UpdateNode[Any]] = []
        self.scaling = Scaling()
        self.splits_graph = False  # each launches its kernels through the queue, or flushes it
        self._overrides_forward = "forward" in overridden_methods(op)

    def infer(self, frequency: Frequency) -> Frequency:
        is_per_update = self.updates and self.role is not Role.BACKWARD
        super().infer(self.updates[0].frequency(frequency) if is_per_update else frequency)
        return frequency

    def act(self) -> Any:
        """Do this node's part of the update, which needs no input."""

    def act_without_input(self) -> None:
        """Act when no value is passing through the chain: in a closure, or after the last batch."""
        if self._overrides_forward:
            self.live.forward(None)
        else:
            self.act()


class LossNode(UpdateNode[Op]):
    """What the engine needs from the node of a Backward."""

    role = Role.BACKWARD
    path: LossPath
    latest_loss: Any = None  # detached, and only if a closure needs it
    keeps_loss = False
    retains_graph = False  # a later backward pass needs its graph

    def backpropagate(self, value: Any) -> None:
        """Add the gradients of a loss, weighted by its share of the update."""
        raise NotImplementedError


class Grads(Protocol):
    """The segment that computes an update's gradients. ``update_segments.py`` documents the methods."""

    def __call__(self, micro_batch: MicroBatch | None = None) -> list[Any]: ...

    def losses(self, inputs: dict[Node[Any], Any]) -> Iterator[Any]: ...


class Apply(Protocol):
    """The segment that applies an update's gradients."""

    def __call__(self) -> None: ...

    def before(self, optimize: UpdateNode[Any]) -> None: ...


class Observer(Protocol):
    """Measures an update. All processes call it: when the gradients are finished, and after the last Optimize."""

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...


def is_update_node(node: Node[Any]) -> TypeGuard[UpdateNode[Any]]:
    return node.role in _UPDATE_ROLES


def is_backward(node: Node[Any]) -> TypeGuard[LossNode[Any]]:
    return node.role is Role.BACKWARD


class Accumulation:
    """Weights micro-batches as they come, without knowing the item counts of the later ones.

    Each is weighted by ``items / (unit * length)``, where ``unit`` is the item count of the first. So equal
    micro-batches repeat ``loss / accumulate`` bit for bit, and unequal ones need one correction at the end.

    Attributes:
        length: The number of micro-batches in one update.
        seen: The number so far.
        items: The sum of their item counts, over all processes.
        divisor: The total by which the gradients are divided so far.
        ignored: How many of this process's items do not count, if that is known only on the device.
        has_means: The loss of some micro-batch was a mean. Sums need no correction.
        is_open: Gradients are waiting for more micro-batches.
    """

    def __init__(self, length: int = 1) -> None:
        self.length = length
        self.ignored: Tensor | None = None
        self.has_means = True
        self.set(0, 0, 0)

    def set(self, seen: int, unit: float, items: float) -> None:
        self.seen = seen
        self.unit = unit
        self.items = items
        self.divisor = unit * self.length
        self.is_open = 0 < seen < self.length

    def add(self, items: float, ignored: Tensor | None, is_mean: bool) -> bool:
        """Count a micro-batch. Returns whether the optimizer steps now."""
        self.has_means = is_mean or (self.is_open and self.has_means)
        if self.is_open:
            self.set(self.seen + 1, self.unit or items, self.items + items)
            if ignored is not None:
                self.ignored = ignored if self.ignored is None else self.ignored + ignored
        else:
            self.set(1, items, items)
            self.ignored = ignored
        return self.seen == self.length and self.items > 0

    def correction(self, ignored: Tensor | None) -> float | Tensor:
        """The factor that turns the gradients into those of one large batch. ``ignored`` is over all processes."""
        divisor = self.divisor
        self.divisor = self.items
        self.ignored = None
        if ignored is None:
            return divisor / self.items
        counted = self.items - ignored
        return (divisor / counted).where(counted > 0, 0)


class Update:
    """The nodes that serve one optimizer step, and the state that they share.

    Attributes:
        grads: Runs the nodes from the Step to Backward again, and returns each Backward's loss.
        apply: Runs the nodes after Backward: unscaling, clipping, the optimizer step, EMA and schedules.
        is_only_update: Its chain has no other update.
        sets_the_count: No other update steps more often, so ``Loop(updates=...)`` counts its steps.
        steps_on_empty_batch: An empty batch makes a step too, as differential privacy requires.
        updates_scaler: The gradient scaler is updated after its last Optimize.
        items: The item count of this batch in this process.
        counted_fraction: The fraction of those items that counts, if that is known only on the device.
        retries_first_step: An optimizer that runs out of memory at its first step gets a second try.
        is_sum: This batch's loss is a sum.
        journal: The inputs from which the present gradients were computed.
        known_norm: The gradients' norm, if the host has read it and nothing has changed them since.
        found_inf: The flag on the device that has held this batch's step back, if it is set.
        is_due: The optimizers step in this batch.
        stepped: The Optimize nodes that have stepped in this batch.
        steps_begun: How often an optimizer's own ``step`` was called. It may fail halfway, as in a closure.
    """

    grads: Grads
    apply: Apply

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.nodes: list[UpdateNode[Any]] = []
        self.zero_grads: list[UpdateNode[Any]] = []
        self.backwards: list[LossNode[Any]] = []
        self.optimizes: list[UpdateNode[Any]] = []
        self.observers: list[Observer] = []
        self.accumulation = Accumulation()
        self.scaling = Scaling()
        self.reducer: GradientReducer | None = None
        self.is_only_update = self.updates_scaler = True
        self.sets_the_count = self.is_due = self.steps_on_empty_batch = False
        self.steps_begun = 0
        self.items: float = 0
        self.counted_fraction: Tensor | None = None
        self.stepped: list[UpdateNode[Any]] = []
        self.is_sum = self.retries_first_step = False
        self.known_norm: float | None = None
        self.found_inf: Tensor | None = None
        self.micro_batch: MicroBatch | None = None
        self._journal: Journal | None = None
        self._is_counted = self._is_finished = False
        self._has_met = False  # all processes have been at the last Backward in this batch
        self._ignored_by_all: float | None = None  # the sum of `accumulation.ignored`, if the host knows it
        self._uncleared: list[tuple[UpdateNode[Any], Tensor, Tensor, int]] = []

    def add_node(self, node: UpdateNode[Any]) -> None:
        node.updates.append(self)
        self.nodes.append(node)
        self.nodes.sort(key=lambda each: each.number)
        self.zero_grads = [each for each in self.nodes if each.role is Role.ZERO_GRAD]
        self.backwards = list(filter(is_backward, self.nodes))
        self.optimizes = [each for each in self.nodes if each.role is Role.OPTIMIZE]

    @property
    def first(self) -> UpdateNode[Any]:
        """The node that adds each micro-batch to the accumulation."""
        return self.backwards[0] if self.backwards else self.optimizes[0]

    @property
    def condition(self) -> Branch | None:
        return self.first.condition

    @property
    def last_backward(self) -> int:
        """The number of the node after which the gradients are complete."""
        return (self.backwards[-1] if self.backwards else self.first).number

    def optimizers(self, after: int = -1) -> list[Optimizer]:
        return [optimize.subject for optimize in self.optimizes if optimize.number > after]

    def parameters(self) -> list[Tensor]:
        """The parameters of its optimizers, or without any those of the modules. Groups may be added at any time."""
        return parameters_of(*(self.optimizers() or named_roots(self.scope.module).values()))

    def frequency(self, batches: Frequency) -> Frequency:
        """How often it steps, given how often its nodes get an input."""
        counts = batches.grouped(self.accumulation.length).counts
        if counts is None and self.sets_the_count and self.scope.run.update_limit is not None:
            counts = [self.scope.run.update_limit]
        return Frequency(batches.unit and "update", counts)

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = Journal(self, is_whole=not self.accumulation.is_open)
        return self._journal

    def forget_journal(self) -> None:
        self._journal = self.micro_batch = None

    def add_microbatch(self, node: int, count: ItemCount | None = None) -> bool:
        """Add a micro-batch to the gradient accumulation. Its item count is all-reduced.

        Returns False if the batch is skipped: another process has skipped ``node``, or the run has all its updates.
        """
        scope = self.scope
        if scope.update_limit is not None and self.has_reached_limit:
            return False
        if self._uncleared:
            self._check_cleared()
        if count and count.is_scaled and self.accumulation.is_open and count.is_sum == self.accumulation.has_means:
            count = ItemCount(scope.size, is_sum=not count.is_sum)
        is_sum = (count is not None and count.is_sum) or self.first.sums_loss
        is_counted = count is not None and scope.size and not (is_sum and count.terms)
        items, counted = count[:2] if count is not None and is_counted else (scope.size, None)
        if self.steps_on_empty_batch and not scope.is_padding:
            items = items or 1
        sums: Sequence[float] | None = items, counted is not None, not is_sum
        if scope.process_group.size > 1:
            sums = self._all_reduce_counts(node, items, counted, is_sum)
        if sums is None:
            return False
        if not self._is_counted:
            if self.is_due:
                self.end_batch()  # a repeated branch has come round again
            self._is_counted = True
            self.items = items
            self.counted_fraction = ignored = None
            if counted is not None and items:
                self.counted_fraction = counted / items
                ignored = items - counted
            elif sums[1]:  # another process has ignored items, and all must join the all-reduce
                ignored = torch.zeros((), dtype=widest_float(scope.device), device=scope.device)
            self.is_sum = is_sum
            if self.micro_batch is not None:
                self.micro_batch.weighting = items, self.counted_fraction, is_sum
            elif not self.accumulation.is_open:
                self.forget_journal()
            self.is_due = self.accumulation.add(sums[0], ignored, is_mean=bool(sums[2]))
        return True

    def _all_reduce_counts(self, node: int, items: float, counted: Tensor | None, is_sum: bool) -> list[float] | None:
        """On the CPU, the ignored items so far go in the same message. None if some process has diverged."""
        is_on_host, ignored = self.scope.device.type in READ_WITHOUT_SYNC, 0.0
        if is_on_host and counted is not None and items:
            ignored += items - counted.item()
        if is_on_host and self.accumulation.is_open and self.accumulation.ignored is not None:
            ignored += self.accumulation.ignored.item()
        items = math.nan if self.scope.run.diverged else items
        sums = self.scope.process_group.all_reduce(node, items, counted is not None, not is_sum, ignored)
        if sums is None or math.isnan(sums[0]):
            return None
        if is_on_host and (self.is_due or not self._is_counted) and node == self.first.number:
            self._ignored_by_all = sums[3]
        self._has_met = node == self.last_backward
        return sums

    def join_without_loss(self, backward: LossNode[Any], missed: list[Node[Any]]) -> None:
        """Take part in the update of the other processes, which have reached a Backward that this one has skipped.

        The nodes in ``missed``, such as an Every around an EMA, then run without an input.
        """
        scope = self.scope
        running, size, is_padding = scope.node, scope.size, scope.is_padding
        scope.size, scope.is_padding = 0, True
        try:
            for zero_grad in () if self._is_counted else self.zero_grads:
                if zero_grad.number < backward.number:
                    zero_grad.act_without_input()
            if self.add_microbatch(backward.number, ItemCount(0, is_sum=True)) and backward is self.backwards[-1]:
                if self.is_due:
                    self.finish_gradients(again=True)
                self.apply()
                for node in missed:
                    scope.node = node
                    node.call(None)
        finally:
            scope.node, scope.size, scope.is_padding = running, size, is_padding

    @property
    def has_reached_limit(self) -> bool:
        """Whether its optimizers have taken the steps of ``Loop(updates=...)``, also in the middle of a batch."""
        limit, steps = self.scope.update_limit, self.scope.run.updates
        if limit is None or not self.optimizes or not self.scope.run.has_all_updates:
            return False
        return all(steps[each] >= limit for each in self.optimizers())

    def watch_uncleared(self, optimize: UpdateNode[Any]) -> None:
        """After an optimizer's first step: if no ZeroGrad clears its gradients, check that other code does."""
        if self.backwards and not any(overlap(zero.subject, optimize.subject) for zero in self.zero_grads):
            for parameter in parameters_of(optimize.subject):
                if parameter.grad is not None:
                    self._uncleared.append((optimize, parameter, parameter.grad, tensor_version(parameter.grad)))

    def _check_cleared(self) -> None:
        uncleared, self._uncleared = self._uncleared, []
        for optimize, parameter, gradient, version in uncleared:
            if parameter.grad is gradient and tensor_version(gradient) == version and gradient.any():
                raise never_cleared(optimize)

    def end_microbatch(self) -> None:
        """The last Optimize has run."""
        for observer in self.observers:
            observer.after_step()
        self._is_counted = False
        if self.updates_scaler and self.scaling.is_used:
            self.scaling.update()

    def divisor(self) -> float:
        """What this batch's loss is divided by. It also undoes the averaging of gradients over the processes."""
        processes = self.scope.process_group.data_size
        if self.is_sum:
            return 1 / processes
        return self.accumulation.divisor / (self.items * processes)

    def finish_gradients(self, again: bool = False) -> None:
        """Make the gradients those of one large batch. A later Backward may still add to them."""
        if self._is_finished and not again:
            return
        self._is_finished = True
        if self.reducer is not None:
            if self.scope.in_batch and not self._has_met and self.scope.node.number > self.last_backward:
                self._all_reduce_counts(self.last_backward, 0, None, is_sum=True)
            self.scope.flush()
            self.reducer.finish()
        if self.scope.queue is not None:
            self.scope.queue.keep_gradients(self.parameters())
        items, ignored = self.accumulation.items, self.accumulation.ignored
        if ignored is not None and self._ignored_by_all is not None:
            ignored = ignored.new_tensor(self._ignored_by_all) if self._ignored_by_all else None
        elif ignored is not None:
            ignored = self.scope.process_group.all_reduce_tensor(ignored)
        if ignored is not None and self.counted_fraction is not None:
            self.counted_fraction = self.counted_fraction * (items / (items - ignored)).nan_to_num(0, 0, 0)
        factor = self.accumulation.correction(ignored)
        if isinstance(factor, Tensor) and is_free_to_read(factor) and factor.item() == 1:
            factor = 1
        if self.backwards and self.accumulation.has_means and (isinstance(factor, Tensor) or factor != 1):
            self._multiply_gradients(factor)
        for observer in self.observers:
            observer.before_step()

    def _multiply_gradients(self, factor: float | Tensor) -> None:
        self.known_norm = None
        if isinstance(factor, Tensor):
            self.scope.launch(multiply, gradients_of(self.parameters()), inputs=[factor])
        else:
            self.scope.launch(multiply, gradients_of(self.parameters()), numbers=[factor])

    def unscale_gradients(self, after: int) -> list[Tensor]:
        """Finish and unscale the gradients of the optimizers after node ``after``. Returns their parameters."""
        self.finish_gradients()
        ahead = self.optimizers(after)
        for optimizer in ahead:
            self.scaling.unscale(optimizer)
        return parameters_of(*ahead) or self.parameters()

    def after_step(self, action: Callable[[], Any]) -> None:
        """Do the host's part of what follows a step: now, or once it is known that the scaler has not dropped it."""
        if self.scaling.if_stepped is None:
            action()
        else:
            self.scaling.if_stepped.append(action)

    def drop(self) -> None:
        """Make no step on the finished gradients, and undo what their forward passes have written."""
        scope = self.scope
        if scope.run.first_dropped is None:
            scope.run.first_dropped = self.journal.number
        if not self.stepped:
            scope.guard.restore_buffers()
        for undo in scope.run.on_drop:
            undo(self)
        for parameter in self.parameters():
            parameter.grad = None
        scope.run.skipped += 1
        scope.is_dropped = True
        self.is_due = False

    def end_batch(self) -> None:
        self._is_counted = self._is_finished = self._has_met = self.is_due = False
        self.micro_batch = self.found_inf = self.known_norm = self._ignored_by_all = None
        self.stepped.clear()
        if self.scaling.is_used:  # the operator that updates the scaler did not run for this batch
            self.scaling.update()

    def end_pass(self, step: bool) -> None:
        """If the last accumulation is short, step on its gradients, or with ``step=False`` drop it."""
        accumulation = self.accumulation
        if accumulation.is_open:
            accumulation.set(accumulation.length, accumulation.unit, accumulation.items)
            self.is_due = step and accumulation.items > 0
            try:
                self.apply()
                if self.is_due:
                    self.finish_gradients()
            finally:
                self.end_batch()
        accumulation.set(0, 0, 0)
        self.forget_journal()

    def drop_gradients(self) -> None:
        """Forget the accumulated micro-batches and their gradients."""
        self.end_pass(step=False)
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any] | None:
        """None on the ranks whose state is in rank 0's."""
        accumulation, scaler = self.accumulation, self.scaling.scaler
        ignored = accumulation.ignored if accumulation.is_open else None
        keeps_gradients = accumulation.is_open or not self.zero_grads
        if accumulation.is_open and self.reducer is not None and not self._fits_for_each_rank():
            # The gradients are averaged before the next step anyway, so this changes only how their sum rounds.
            group = self.scope.process_group
            self.reducer.finish()
            ignored = None if ignored is None else group.all_reduce_tensor(ignored) / group.data_size
            if group.data_rank and not any(map(is_sharded, self.parameters())):
                return None
        gradients = [parameter.grad for parameter in self.parameters()] if keeps_gradients else None
        return {
            "seen": accumulation.seen,
            "unit": accumulation.unit,  # the item count of the first micro-batch
            "weight": accumulation.items,  # that of all so far
            "shortfall": ignored,  # the labels among them that the loss ignores
            "has means": accumulation.has_means,
            "gradients": gradients,
            "scaler": scaler.state_dict() if scaler is not None and self.scaling.is_owned else None,
        }

    def _fits_for_each_rank(self) -> bool:
        """Whether a checkpoint can hold each rank's own gradients. All of them pass through rank 0's memory."""
        trained = [each for each in self.parameters() if each.requires_grad]
        size = sum(each.numel() * each.itemsize for each in trained) * self.scope.process_group.data_size
        return size <= MOST_GRADIENT_BYTES and not any(map(is_sharded, trained))

    def load_state_dict(self, state: dict[str, Any], of_all_ranks: Sequence[Any] | None = None) -> None:
        """``of_all_ranks`` has what each process saved, if the world size has changed since."""
        if of_all_ranks is not None:
            state = _merged(of_all_ranks, self.scope.process_group.data_rank)
        self.accumulation.set(state["seen"], state["unit"], state["weight"])
        self.accumulation.ignored = state["shortfall"]
        self.accumulation.has_means = state.get("has means", not self.first.sums_loss)
        self.forget_journal()
        parameters = self.parameters()
        for parameter, gradient in zip(parameters, state["gradients"] or [None] * len(parameters)):
            if gradient is None:
                parameter.grad = None
            elif gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device)
            else:
                # In the parameter's memory layout.
                dtype = getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype
                parameter.grad = torch.empty_like(parameter, dtype=dtype).copy_(sharded_like(gradient, parameter))
        if self.scaling.is_owned and self.scaling.scaler is not None and state["scaler"]:
            self.scaling.scaler.load_state_dict(state["scaler"])


def never_cleared(optimize: UpdateNode[Any]) -> PipelineError:
    return PipelineError(
        f"Nothing clears the gradients of {optimize}, so they would add up over the whole run.",
        "Put tp.ZeroGrad(optimizer) before Backward.",
    )


def _merged(states: Sequence[Any], rank: int) -> dict[str, Any]:
    """One state with the mean of the ranks' gradients. Rank 0 takes all the ignored items."""
    gradients, ignored = states[0]["gradients"], states[0]["shortfall"]
    if gradients is not None:
        gradients = [_mean(of_ranks) for of_ranks in zip(*(state["gradients"] for state in states))]
    if ignored is not None:
        ignored = sum(state["shortfall"] for state in states) * (rank == 0)
    return {**states[0], "gradients": gradients, "shortfall": ignored}


def _mean(gradients: tuple[Tensor | None, ...]) -> Tensor | None:
    held = [gradient for gradient in gradients if gradient is not None]
    if not held:
        return None
    return held[0] if is_sharded(held[0]) else sum(held[1:], held[0]) / len(gradients)
