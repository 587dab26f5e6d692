"""``tp.testing.check_operator``: test an operator for reuse, pickling and exact resume."""

import contextlib
import io
import pickle
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.core.context import Run, Scope
from torchpipe.core.node import Role
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.plan import Plan, Probe
from torchpipe.core.stateful import Stateful
from torchpipe.core.traits import traits_of
from torchpipe.diagnose.dry_run import restored
from torchpipe.distributed import ranks
from torchpipe.loop.epoch import Epoch
from torchpipe.loop.runner import Runner
from torchpipe.ops.accumulators import Accumulator, accumulators_among
from torchpipe.ops.flow import Split
from torchpipe.utils import rng_state
from torchpipe.utils.batches import samples_in
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import leaves, snapshot
from torchpipe.utils.state_dicts import is_same

_PASSES = 2
_ASSIGN_IN_RESET = "Assign all its state afresh in reset(), as self.values = [], and not with self.values.clear()."


def check_operator(op: Operand, samples: Iterable[Any], *, module: Any = None) -> None:
    """Raise an AssertionError, with the repair, unless an operator or a chain can be reused, pickled and resumed.

    It runs two passes over ``samples`` in real Loops, and compares what comes out, what is logged and why the run
    stops. ``op``, ``module`` and the global RNG state are left as they were.

    - Reuse: it leaves its input alone, and shares no state with another instance. An accumulator starts blank in each
      pass, and its ``merge``, if it has one, gives the result of the whole. Accumulators and Stateful operators keep
      separate state at each position in a chain.
    - Pickling: a pickled copy behaves as the original.
    - Resume: a fresh copy that loads a checkpoint, taken after any sample, continues exactly. So does a run that
      is extended after its end.

    Args:
        op: A freshly made operator, or a chain. Give a PerUpdate in a whole chain, from the Step to Optimize.
        samples: Two or more values to give it, one after another.
        module: The module for a Step. It is pickled together with ``op``.
    """
    op, samples = as_operator(op), list(samples)
    if len(samples) < 2:
        raise PipelineError("check_operator needs at least two samples, so that it can stop and resume between them.")
    with rng_state.preserved(), ranks.alone(), warnings.catch_warnings():
        # A scheduler watches its optimizer through a patch that pickling drops, and then warns falsely.
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
        checks = _OperatorChecks(op, nn.Identity() if module is None else module, samples)
        checks.check_input()
        checks.check_copies()
        if isinstance(op, Accumulator):
            checks.check_passes()
            checks.check_merge()
        if isinstance(op, (Accumulator, Stateful)):
            checks.check_nodes()
        checks.check_resume()
        checks.check_extending()


class _Recording:
    """Runs an operator over samples, and records its outputs and logs. ``saves`` adds a checkpoint per sample."""

    def __init__(
        self, op: Operation, module: Any, samples: list[Any], *, train: bool = True, saves: bool = False
    ) -> None:
        outputs: list[Any] = []
        logged: list[Any] = []
        self.outputs, self.logged = outputs, logged
        self.saved: list[tuple[bytes, int, int]] = []
        self.samples = snapshot(samples)
        self._modules = list(named_roots(module).values())
        chain = op ** (lambda output: outputs.append(snapshot(output)))
        self._runner = Runner([Epoch(chain, module, self.samples, name="checked", train=train)], trial=True)
        self._runner.run.metrics_buffer.listeners.append(lambda record: logged.append(record[:2]))
        if saves:
            self._runner.checkpointer.use(self, every=1)

    def run(self, state: dict[str, Any] | None = None, one_epoch: bool = False) -> None:
        self._runner.prepare(_PASSES, updates=None)
        if state is not None:
            self._runner.resume(state)
        self._runner.go(one_epoch)

    def save(self, state: dict[str, Any]) -> None:
        file = io.BytesIO()
        torch.save(state, file)
        self.saved.append((file.getvalue(), len(self.outputs), len(self.logged)))

    def mark_logs(self) -> None:
        pass

    def outcome(self, outputs: int = 0, logged: int = 0) -> dict[str, Any]:
        """The run's results, without so many first outputs and logged values."""
        return {
            "outputs": self.outputs[outputs:],
            "logged values": self.logged[logged:],
            "reason to stop": self._runner.run.stop_reason,
            "weights": snapshot([module.state_dict() for module in self._modules]),
        }


class _OperatorChecks:
    """Runs the operator under test once. Each check then compares a copy's results with those of that run."""

    def __init__(self, op: Operation, module: Any, samples: list[Any]) -> None:
        self.op, self.module, self.samples = op, module, samples
        self.start = rng_state.get_state()
        with self._failing("cannot be pickled", "Define its class and its functions at the top level of a module."):
            self.pickled = pickle.dumps((op, module))
            self._fresh()
        with restored([op, module]):
            self.original = self._ran(op, module)
            self.expected = self.original.outcome()

    def _fresh(self) -> tuple[Operation, Any]:
        op, module = pickle.loads(self.pickled)  # only ever the bytes that were made just above
        return op, module

    def _ran(self, op: Operation, module: Any, **options: bool) -> _Recording:
        rng_state.set_state(self.start)
        recording = _Recording(op, module, self.samples, **options)
        recording.run()
        return recording

    @contextlib.contextmanager
    def _failing(self, fault: str, repair: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            detail = str(error) if type(error) is _Differs else f"{type(error).__name__}: {error}"
            raise AssertionError(f"{self.op!r} {fault}: {detail.rstrip('.')}. {repair}") from error

    def check_input(self) -> None:
        repair = "Other branches of a Split get the same value, so work on a copy: x + 1, and not x += 1."
        with self._failing("changes its input in place", repair):
            _compare({"samples": self.original.samples}, {"samples": self.samples})

    def check_copies(self) -> None:
        with restored([self.op, self.module]):
            with self._failing("behaves differently after pickling", "Keep all its settings in its attributes."):
                _compare(self._ran(*self._fresh()).outcome(), self.expected)
            repair = "Keep its state in attributes that __init__ assigns, not in its class or in a global variable."
            with self._failing("cannot be reused, as a second instance behaves differently", repair):
                _compare(self._ran(*self._fresh()).outcome(), self.expected)

    def check_passes(self) -> None:
        # As evaluation, where both passes get the same random numbers.
        alone = self._ran(*self._fresh(), train=False).outputs
        with self._failing("cannot be reused, as its second pass differs from its first", _ASSIGN_IN_RESET):
            _compare({"outputs": alone[len(alone) // 2 :]}, {"outputs": alone[: len(alone) // 2]})

    def check_nodes(self) -> None:
        def shared_rng(data: Any) -> Any:
            rng_state.set_state(self.start)
            return data

        op, module = self._fresh()
        once = self._ran(shared_rng**op, module, train=False).outputs
        op, module = self._fresh()
        branch = shared_rng**op
        with self._failing("cannot be reused, as two positions in one chain disturb each other", _ASSIGN_IN_RESET):
            twice = self._ran(Split(branch, branch, return_modified=True), module, train=False).outputs
            _compare({"outputs": twice}, {"outputs": [(output, output) for output in once]})

    def check_merge(self) -> None:
        node = self.op.__make_node__()
        if node.role is not Role.ACCUMULATOR or node.traits.counts_inputs or type(node.op).merge is Accumulator.merge:
            return
        whole, first, second = (self._accumulated(part) for part in (slice(None), slice(0, None, 2), slice(1, None, 2)))
        with self._failing("would be wrong on several processes", "Let merge(other) add all of the other's state."):
            first.merge(second)
            with Scope(Run(), "checked").entered():
                _compare({"result": first.calculate()}, {"result": whole.calculate()}, close=True)

    def _accumulated(self, part: slice) -> Any:
        """The accumulator of a process that has received a part of the samples."""
        op, module = self._fresh()
        plan = Plan(op, Scope(Run(), "checked", module=module))
        with plan.scope.entered():
            plan.start(Probe())
            plan.bind()
            for plan.scope.batch, sample in list(enumerate(snapshot(self.samples)))[part]:
                plan.run_batch(sample, samples_in(sample))
        return accumulators_among(plan.nodes)[0].own

    def check_extending(self) -> None:
        repair = "Let end_run return a function that undoes its change, from a copy of what it overwrote."
        rng_state.set_state(self.start)
        in_two = _Recording(*self._fresh(), self.samples)
        with self._failing("differs when its run ends and is then extended", repair):
            in_two.run(one_epoch=True)
            in_two.run()
            _compare(in_two.outcome(), self.expected)

    def check_resume(self) -> None:
        repair = "Give it state_dict() and load_state_dict(state), and let them hold all that forward changes."
        own = [op for op in Operation.find(self.op, Operation) if traits_of(op).is_opaque]
        if own and all(isinstance(op, (Accumulator, Stateful)) for op in own):
            repair = "Assign all its state in reset(), as tensors, arrays, numbers, strings and containers of them."
        with self._failing("cannot be checkpointed", repair):
            saved = self._ran(*self._fresh(), saves=True).saved
        for file, outputs, logged in saved:
            state = torch.load(io.BytesIO(file), weights_only=True)
            with self._failing(f"does not resume exactly after sample {state['position']['step']}", repair):
                resumed = _Recording(*self._fresh(), self.samples)
                resumed.run(state)
                rest = {**self.original.outcome(outputs, logged), "weights": self.expected["weights"]}
                _compare(resumed.outcome(), rest)


class _Differs(Exception):
    pass


def _compare(got: Mapping[str, Any], expected: Mapping[str, Any], close: bool = False) -> None:
    for what in expected:
        ours, theirs = leaves(got[what]), leaves(expected[what])
        for one, other in zip(ours, theirs):
            if not _matches(one, other, close):
                raise _Differs(f"its {what} had {_difference(one, other)}")
        if len(ours) != len(theirs):
            raise _Differs(f"its {what} had {len(ours)} values in place of {len(theirs)}")


def _matches(one: Any, other: Any, close: bool) -> bool:
    if close and isinstance(one, (Tensor, np.ndarray, np.number, float)):
        with contextlib.suppress(AssertionError, TypeError):
            torch.testing.assert_close(one, other, rtol=1e-5, atol=1e-7, equal_nan=True)
            return True
    # An object without `__eq__`, such as a figure, differs from each of its copies.
    has_equality = any("__eq__" in vars(base) for base in type(one).__mro__[:-1])
    return is_same(one, other) if has_equality else type(one) is type(other)


def _difference(one: Any, other: Any) -> str:
    if isinstance(one, Tensor) and isinstance(other, Tensor) and (one.shape, one.dtype) == (other.shape, other.dtype):
        first = tuple((one != other).nonzero()[0])
        one, other = one[first].item(), other[first].item()
    return " in place of ".join(textwrap.shorten(repr(value), 80) for value in (one, other))
