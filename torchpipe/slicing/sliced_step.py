"""Running a Step on slices of its batch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchpipe.core.direct_loss import DirectLoss
from torchpipe.core.item_counts import ItemCount, is_scalar, item_count, reductions
from torchpipe.core.plan import Plan
from torchpipe.core.read_outputs import keys_read, only_keys
from torchpipe.core.saved_buffers import SavedBuffers
from torchpipe.ops.flow import pick
from torchpipe.ops.steps import StepNode, steps_among
from torchpipe.optim.gradients import not_a_loss
from torchpipe.slicing import comparison
from torchpipe.slicing.gradients import SummedGradients, cached
from torchpipe.slicing.outputs import (
    CannotJoin,
    Joiner,
    Logged,
    Scalar,
    Terms,
    log_joinings,
    log_rule,
    unwrapped,
    weight_of,
)
from torchpipe.slicing.slice_size import AutomaticSize
from torchpipe.utils import rng_state
from torchpipe.utils.batch_slices import rows_of
from torchpipe.utils.batches import samples_in
from torchpipe.utils.errors import PipelineError, warn, whole_number
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.memory import is_out_of_memory, release_after
from torchpipe.utils.modules import has_collectives_in_forward, layer_paths
from torchpipe.utils.nested import copied, detach, map_tensors, tensors

MOST_COMPARED = 4  # samples

Split = Callable[[Any, int], Sequence[Any]]


class Slice(NamedTuple):
    batch: Any
    start: int
    samples: int


def checked_micro_batch(value: Any) -> int | Literal["auto"] | None:
    if isinstance(value, str) and value != "auto":
        raise PipelineError(f'micro_batch must be a number of samples, "auto" or None, not {value!r}.')
    return value if value in (None, "auto") else whole_number("micro_batch", value)


def slice_steps(plan: Plan, micro_batch: int | str | None, split: Split | None) -> list["SlicedStep"]:
    """Make each Step of a plan run on slices."""
    if micro_batch is None:
        return []
    if not plan.steps:
        raise PipelineError("micro_batch slices the batches of a Step, and this chain has none.", "Leave it out.")
    for update in plan.updates:
        update.retries_first_step = micro_batch == "auto"
        if update.steps_on_empty_batch:
            raise PipelineError(
                "micro_batch would change the gradients that Opacus keeps for each sample.",
                "Use its BatchMemoryManager.",
            )
    return [SlicedStep(step, plan, micro_batch, split) for step in steps_among(plan.nodes)]


class SlicedStep:
    """Gives a Step's output for a whole batch, with the activations of one slice at a time.

    A loss that goes straight to Backward has its gradients summed as the slices run. For any other output the slices
    run a second time, in the backward pass, with the same random numbers.

    Attributes:
        automatic: The slice size, for ``micro_batch="auto"``.
        size: The latest slice size.
    """

    def __init__(self, step: StepNode, plan: Plan, micro_batch: int | str, split: Split | None) -> None:
        self._step, self._scope, self._plan, self._split = step, step.scope, plan, split
        self.automatic = AutomaticSize() if micro_batch == "auto" else None
        self.size = micro_batch if isinstance(micro_batch, int) else 1
        self._direct = DirectLoss(step, plan.nodes)
        self._read = keys_read(step, plan.nodes) if self._scope.is_output_dropped else None
        self._joiner = Joiner()
        self._compared_modes: list[bool] | None = None
        self._logs: dict[Any, list[Logged]] = {}  # by name and kind
        self._log_rules: dict[Any, int | None] = {}
        self._tokens: list[Any] = []  # of each slice
        step.counts_items = True
        step.slices = self

    def run(self, batch: Any) -> Any | None:
        """The output, or None if the batch is small enough as it is."""
        scope = self._scope
        is_whole_batch = self._step.source is None and not self._step.gets_slices
        samples = scope.samples if is_whole_batch and scope.samples else samples_in(batch)
        if samples < 2 or (self.automatic is None and samples <= self.size):
            return None
        if self._compared_modes is None or (not scope.batch and self._compared_modes != self._modes()):
            self._compare(batch, samples)
        if self.automatic is None:
            return [self._run_slices(self._cut(batch, samples, self.size))]
        elements = sum(each.numel() for each in tensors(batch)) or samples
        rewind, buffers = rng_state.mark(scope.device), SavedBuffers(self._plan.modules())
        buffers.save()
        while True:
            self.size = self.automatic.for_batch(samples, elements)
            try:
                output = self._run_slices(self._cut(batch, samples, self.size))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1:
                    error.add_note("torchpipe: even a slice of one sample does not fit.")
                    raise
                release_after(error)
            else:
                self.automatic.finished(was_whole=self.size == samples)
                return [output]
            self.automatic.failed(elements * self.size / samples)
            rewind()
            buffers.restore()

    def _modes(self) -> list[bool]:
        return [layer.training for layer in layer_paths(self._scope.module)]

    def _cut(self, batch: Any, samples: int, size: int) -> list[Slice]:
        starts = range(0, samples, size)
        if size >= samples:
            return [Slice(batch, 0, samples)]
        if self._split is None:
            parts = [rows_of(batch, slice(start, start + size), samples) for start in starts]
        else:
            parts = list(self._split(batch, size))
        if len(parts) != len(starts) or parts[0] is batch:
            given = f"split= gave {len(parts)} slices" if self._split else "no part has a row for each sample"
            raise PipelineError(
                f"A batch of {samples} samples has to be cut into {len(starts)} slices of at most {size}, but {given}.",
                "Give the Epoch split=lambda batch, n: [...], which returns the slices of n samples in their order.",
            )
        return [Slice(part, start, min(size, samples - start)) for part, start in zip(parts, starts)]

    def _compare(self, batch: Any, samples: int) -> None:
        """Refuse a Step whose slices give another output than the whole does, and learn how each part joins."""
        step, scope = self._step, self._scope
        if scope.process_group.size > 1 and has_collectives_in_forward(scope.module):
            raise PipelineError(
                "micro_batch cannot slice a module that talks to other processes in forward, as fully_shard's does.",
                "Use a smaller batch with Optimize(..., accumulate=n).",
            )
        few = min(samples, MOST_COMPARED if self.automatic else max(2, min(self.size, MOST_COMPARED)))
        while True:
            try:
                slices = [self._cut(batch, samples, few - 1)[0], self._cut(batch, samples, 1)[few - 1]]
                return self._compare_on(self._cut(batch, samples, few)[0], slices)
            except Exception as error:
                if not is_out_of_memory(error):
                    if few < samples and not isinstance(error, PipelineError):
                        error.add_note(f"torchpipe: this ran on {few} samples. If they are cut wrongly, pass split=.")
                    raise
                release_after(error)
            if few == 2:  # nothing can be compared yet, so all that joins goes by its shape
                if (refusal := comparison.batch_norm_error(step)) is not None:
                    raise refusal
                return None
            few = 2

    def _compare_on(self, whole: Slice, slices: list[Slice], with_autocast: bool = False) -> None:
        """Rounding in 16 bits would hide a coupling, so ``precision=`` is left out unless the Step fails without it."""
        step, dtypes = self._step, set[torch.dtype]()

        def outputs(of: list[Slice], seed: int) -> list[Any]:
            self._logs = {}
            with comparison.dry_run(step, dtypes, with_autocast):
                rng_state.branch(seed)
                return [detach(self._forward(_copied(each), with_terms=True)) for each in of]

        try:
            (expected,), (again,) = outputs([whole], 0), outputs([whole], 1)
        except Exception as error:
            if with_autocast or step.autocast is None or is_out_of_memory(error):
                raise
            return self._compare_on(whole, slices, with_autocast=True)
        logs, joiner, tolerance = self._logs, Joiner(), comparison.tolerance_of(step, dtypes)
        try:
            Joiner().learn(expected, [again], [whole.samples], tolerance)
        except CannotJoin:  # it draws with NumPy or Python
            tolerance = torch.inf
            if (refusal := comparison.batch_norm_error(step)) is not None:
                raise refusal from None
        try:
            joiner.learn(expected, outputs(slices, 0), [each.samples for each in slices], tolerance)
        except CannotJoin as error:
            raise comparison.mismatch_error(step, str(error)) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise comparison.mismatch_error(step, f"what raises {type(error).__name__}") from error
        self._joiner, self._compared_modes = joiner, self._modes()
        self._log_rules = {key: log_rule(logs[key][0], self._logs[key], tolerance) for key in logs.keys() & self._logs}
        if joiner.has_terms and self._scope.backend is not None:
            warn(f"Despite compile=True, {step} runs eagerly on slices: its loss adds up means over different items.")

    def _run_slices(self, slices: list[Slice]) -> Any:
        step, scope, joiner = self._step, self._scope, self._joiner
        keys = self._direct.selects
        has_graph = any(each.requires_grad for each in tensors(slices[0].batch))
        summed = None
        self._logs, self._tokens = {}, []
        if not step.wants_graph:
            outputs = [self._forward(each, joiner.has_terms) for each in slices]
        elif keys is None or joiner.has_terms or has_graph:
            outputs = self._run_to_be_replayed(slices)
        else:
            self._direct.clear_gradients()
            summed = SummedGradients(self._direct.backwards[0].updates[0], self._parameters())
            with summed.collecting():
                outputs = [self._forward_and_backward(each, slices, keys, summed) for each in slices]
        try:
            output = joiner.join(outputs, [each.samples for each in slices], scope.note_item_count)
        except CannotJoin as error:
            raise comparison.mismatch_error(step, f"the form of {error}") from None
        if summed is not None and keys is not None:
            summed.loss = functools.reduce(pick, keys, output)
        step.summed_gradients = summed
        self._record_logs()
        if self._tokens:
            scope.tokens = sum(self._tokens)
        return output

    def _record_logs(self) -> None:
        for (name, kind), logged in self._logs.items():
            rule = self._log_rules.get((name, kind), 0)
            if rule is None and len(logged) > 1:
                self._log_rules[name, kind] = 0
                warn(
                    f"With micro_batch, {name!r} is logged as the mean of the slices' values, and the whole batch's "
                    "value differs. Return what it needs from forward, and compute it later in the chain."
                )
            *_, joined = itertools.islice(log_joinings(logged), (rule or 0) + 1)
            self._scope.record(name, joined, kind)

    def _parameters(self) -> list[Tensor]:
        run = self._scope.run
        return [each for each in parameters_of(*run.modules, *run.optimizers) if each.requires_grad]

    def _forward_and_backward(self, own: Slice, slices: list[Slice], keys: Any, summed: SummedGradients) -> Any:
        output, backend = self._forward(own), self._scope.backend
        path, scalar = [], output
        for key in keys:  # the joiner knows a named tuple's field by its position
            path.append(scalar._fields.index(key) if key in getattr(scalar, "_fields", ()) else key)
            scalar = scalar if isinstance(scalar, Scalar) else pick(scalar, key)
        loss = unwrapped(scalar)
        if backend is not None:
            loss = backend.with_graph(self._step.number, loss)
        if not isinstance(loss, Tensor) and loss is not None:
            raise not_a_loss(loss, self._step, own.batch)
        if loss is not None and loss.requires_grad:
            weight = weight_of(self._joiner.rule(tuple(path), scalar), scalar, own.samples)
            terms = scalar.items.terms if isinstance(weight, Tensor) else weight or 0
            summed.add(loss, weight, terms * sum(each.samples for each in slices) / own.samples)
        return detach(output)

    def _run_to_be_replayed(self, slices: list[Slice]) -> Any:
        outputs, rewinds, with_terms = [], [], self._joiner.has_terms
        for each in slices:
            rewinds.append(rng_state.mark(self._scope.device))
            output = self._forward(_copied(each), with_terms)
            outputs.append(map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), output))
            del output  # its graph holds the activations
        leaves = [*self._parameters(), *(each for own in slices for each in tensors(own.batch) if each.requires_grad)]

        def differentiate(number: int, incoming: list[Any]) -> Sequence[Any]:
            try:
                return self._replay(slices[number], rewinds[number], incoming, leaves)
            except Exception as error:
                if self.automatic is None or not is_out_of_memory(error):
                    raise
                release_after(error)
            # Smaller slices would draw other random numbers, so this time the activations wait in main memory.
            self.automatic.failed(sum(each.numel() for each in tensors(slices[number].batch)))
            with torch.autograd.graph.save_on_cpu():
                return self._replay(slices[number], rewinds[number], incoming, leaves)

        return cached(outputs, leaves, differentiate)

    def _replay(
        self, own: Slice, rewind: Callable[[], None], incoming: list[Any], leaves: list[Tensor]
    ) -> Sequence[Any]:
        scope = self._scope
        # The gradients stop at the inputs. What has made those gets them through the joined output's graph.
        inputs = {id(each): each.detach().requires_grad_() for each in tensors(own.batch) if each.requires_grad}
        own = own._replace(batch=map_tensors(lambda each: inputs.get(id(each), each), own.batch))
        leaves = [inputs.get(id(each), each) for each in leaves]
        node = scope.node
        back, buffers = rng_state.mark(scope.device), SavedBuffers(self._plan.modules())
        buffers.save()
        try:
            rewind()
            with scope.entered(), scope.closure(), torch.enable_grad():  # on a GPU this is autograd's own thread
                scope.node = self._step
                results = [each for each in tensors(self._forward(own, self._joiner.has_terms)) if each.requires_grad]
            wanted, gradients = zip(*(pair for pair in zip(results, incoming) if pair[1] is not None))
            return torch.autograd.grad(wanted, leaves, gradients, allow_unused=True)
        finally:
            scope.node = node
            buffers.restore()
            back()

    def _forward(self, own: Slice, with_terms: bool = False) -> Any:
        """The parts of a slice's output that the chain reads, with a Scalar or Terms for each scalar."""
        step, scope = self._step, self._scope
        with self._inside(own):
            noted, tokens = dict(scope.item_counts), scope.tokens
            scope.slice_logs.clear()
            output = step.run_watched(own.batch) if with_terms else step.run_whole(own.batch)
            kept = output if self._read is None else only_keys(output, self._read)
            terms = {id(each): _terms_of(step, each) for each in filter(is_scalar, tensors(kept)) if with_terms}
            step.inspect_output(own.batch, output)
            counts, scope.item_counts = scope.item_counts, noted
            if scope.tokens is not tokens:
                self._tokens.append(scope.tokens)
                scope.tokens = tokens
        loss_items = next((items for scalar, (_, items) in counts.items() if scalar not in noted), None)
        for key, value, count in scope.slice_logs:
            self._logs.setdefault(key, []).append(Logged(value, count, own.samples, loss_items))

        def wrapped(tensor: Tensor) -> Any:
            if not is_scalar(tensor):
                return tensor
            scalar = Scalar(tensor, counts[id(tensor)][1] if id(tensor) in counts else None)
            found = terms.get(id(tensor))
            return _with_rest(scalar, found) if found else scalar

        return map_tensors(wrapped, kept)

    @contextlib.contextmanager
    def _inside(self, own: Slice) -> Iterator[None]:
        """Within a block, the context is that of a slice."""
        scope = self._scope
        outside = {name: getattr(scope, name) for name in ("sample", "samples", "size", "rows", "traced_indices")}
        rows = scope.rows()
        scope.rows = lambda: None if rows is None else rows[own.start : own.start + own.samples]
        scope.sample, scope.in_slices = own.batch, True
        scope.size = scope.size and scope.size * own.samples / (scope.samples or own.samples)
        scope.samples = scope.samples and own.samples
        scope.traced_indices = None if scope.backend is None else scope.indices
        try:
            yield
        finally:
            vars(scope).update(outside, in_slices=False)


def _copied(own: Slice) -> Slice:
    """For a slice that will run again, since forward may write to its batch."""
    return own._replace(batch=copied(own.batch))


def _terms_of(step: StepNode, scalar: Tensor) -> tuple[Scalar, ...]:
    """The reductions that a scalar adds up, each times its factor. Empty unless there are several."""
    twin = step.twin_of(scalar)
    pairs = step.watch.first_to_include([each.node for each in reductions(twin.grad_fn)])
    if len(pairs) < 2:
        return ()
    terms = [each for _, each in pairs]  # their factors may be learned
    factors = torch.autograd.grad(twin, terms, retain_graph=True, create_graph=scalar.requires_grad)
    return tuple(
        Scalar(value * factor, item_count(each, step.scope.samples)) for (value, each), factor in zip(pairs, factors)
    )


def _with_rest(whole: Scalar, terms: tuple[Scalar, ...]) -> Terms:
    """The rest, such as a penalty, is known only in a slice in which each mean has items."""
    rest = whole.value - sum(term.value for term in terms)
    return Terms(whole, terms, Scalar(rest, ItemCount(1, rest.detach().isfinite().to(rest.dtype))))
