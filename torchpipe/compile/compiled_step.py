"""A Step that runs as a graph for as long as everything that its Python code reads stays the same.

``torch.compile``'s tracer supplies the guards, and repeats the code's side effects after each run of the graph.
"""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import cpu, sharded_step, stretches, torch_private, traced_counts
from torchpipe.compile.assignments import assign
from torchpipe.compile.dynamic_axes import BatchShapes
from torchpipe.compile.gradient_buffers import GradientBuffers
from torchpipe.compile.graph import Graph, mark_loss
from torchpipe.compile.joint_gradients import JointGradients, equal_batch_divisor
from torchpipe.compile.torch_private.dynamo import is_graph_break, traced_code
from torchpipe.compile.verify import Fallback, first_line
from torchpipe.compile.watched_methods import WatchedMethods
from torchpipe.core.context import Scope, traced
from torchpipe.core.direct_loss import DirectLoss
from torchpipe.core.item_counts import is_scalar
from torchpipe.core.node import Node, Role
from torchpipe.core.plan import Plan
from torchpipe.core.read_outputs import keys_read, only_keys
from torchpipe.core.update import LossNode
from torchpipe.ops.flow import pick
from torchpipe.ops.steps import StepNode
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.modules import has_collectives_in_forward
from torchpipe.utils.nested import snapshot, tensors

MOST_GRAPHS = 16
PATIENCE = 64  # how often a further graph must come up before it is worth compiling
_UNTRACED = object()
_VALUE_GUARDS = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH")


def _forward(
    step: StepNode,
    scope: Scope,
    selects: tuple[Any, ...] | None,
    parameter_count: int,
    read: tuple[Any, ...] | None,
    data: Any,
) -> Any:
    """The function that is traced. Its own bytecode runs only when the guards of all traces fail."""
    if not torch.compiler.is_compiling():
        return _UNTRACED
    calls: list[Any] = []
    traced.scope, traced.calls = scope, calls
    output = loss = step.run_in_modes(data)
    traced.scope, traced.calls = None, []
    if selects is not None:
        for key in selects:
            loss = pick(loss, key)
        if isinstance(loss, Tensor):
            mark_loss(loss, parameter_count)
    if read is not None and (type(output) in (tuple, dict) or hasattr(output, "_fields")):
        output = only_keys(output, read, kept=("targets",))  # which cost nothing, and are looked at for their shape
    return output, calls


def _call_later(owner: Any, method: str, /, *arguments: Any, **options: Any) -> None:
    """Traced in place of a call to a logger or to ``warnings.warn``. The call is made after the graph has run."""
    traced.calls.append((owner, method, snapshot(arguments), options))


class CompiledStep:
    """Runs the Step of one node as a compiled graph.

    Attributes:
        runs: How often each graph has run, up to ``PATIENCE``. This count, and never a clock, decides what is compiled.
        lengths: For each dynamic graph, the lengths of the batch that it was compiled for.
        on_torch_kernels: For each graph that runs as it was traced, the reason.
        break_reason: Why the Step is compiled in stretches from now on.
        fallback_reason: Why the Step runs eagerly from now on.
        selects: The keys that lead from the Step's output to the loss, if the graph also computes the gradients.
    """

    def __init__(self, node: StepNode, plan: Plan, buffers: GradientBuffers | None) -> None:
        self._buffers = buffers
        self.on_torch_kernels: dict[str, str] = {}
        self.break_reason: str | None = None
        self._read = keys_read(node, plan.nodes) if buffers is not None or node.scope.is_output_dropped else None
        self.node = node
        self.plan = plan
        self.scope = node.scope
        self.runs: dict[str, int] = {}
        self.lengths: dict[str, list[int]] = {}
        self.batches = BatchShapes()
        self.fallback_reason: str | None = None
        self.backward: LossNode[Any] | None = None
        self.selects: tuple[Any, ...] | None = None
        self._warned = self._has_side_effects = False
        self._direct = DirectLoss(node, plan.nodes)
        self._gradients: JointGradients | None = None
        self._partial_reason: str | None = None
        self._grad_output: Tensor | None = None
        self._method_changes = 0
        self._chain_reason = self._read_chain()
        self._start_without_traces()

    def _start_without_traces(self) -> None:
        self._graphs: list[Graph] = []
        self._methods = WatchedMethods()
        self._traced_code: list[CodeType] = []
        self._tracer: Callable[..., Any] | None = None
        # Traces are kept with a function's code, so each node has a copy of the function.
        original: Any = _forward if self.break_reason is None else stretches.forward
        self._function = FunctionType(original.__code__.replace(), dict(original.__globals__))
        self._entries = [self._function.__code__]  # the code at which the traces begin
        self._run_traced = torch_private.without_tracing(self._function) or (lambda *_: _UNTRACED)
        self._forget_traces = torch_private.free_traces_with(self, self._entries)

    def _drop_traces(self) -> None:
        self._forget_traces()
        self._start_without_traces()

    def _read_chain(self) -> str | None:
        """Find the Backward that this Step feeds, and the path to it. Returns any reason to fall back to eager."""
        node, plan = self.node, self.plan
        if has_collectives_in_forward(self.scope.module):
            self.run = sharded_step.compiled(node)  # type: ignore[method-assign,assignment]
            return None
        if self.scope.device.type not in ("cpu", "cuda"):
            return f"compiling works on the CPU and on CUDA, and not on {self.scope.device.type}"
        backwards = [backward for update in plan.updates for backward in update.backwards]
        fed = self._direct.backwards
        if len(fed) > 1 or any(backward.retains_graph for backward in fed):
            return "several Backwards share its graph. Add the losses up, or give each Backward a Step of its own"
        if any(backward.op.create_graph for backward in fed):
            return "its Backward has create_graph=True, and a compiled graph cannot be differentiated twice"
        self._others_follow = any(other not in fed and other.number > node.number for other in backwards)
        if fed:
            self.backward = fed[0]
            self.selects = None if any(map(_may_use_graph, self._direct.between)) else self._direct.selects
        return None

    def hand_over_gradients(self, loss: Tensor) -> Tensor | None:
        """Give the parameters the gradients that came with ``loss``, or return a loss that autograd can take."""
        gradients_at_hand, self._gradients = self._gradients, None
        if gradients_at_hand is None or gradients_at_hand.loss is not loss or self.backward is None:
            return loss
        return None if gradients_at_hand.deposit(self.backward, self._buffers) else gradients_at_hand.attached()

    def with_graph(self, loss: Any) -> Any:
        gradients, self._gradients = self._gradients, None
        return loss if gradients is None or gradients.loss is not loss else gradients.attached()

    def run(self, data: Any) -> Any:
        self._gradients = None
        self.scope.flush()
        if reason := self._chain_reason or self.fallback_reason or torch_private.global_hook_reason():
            self._warn(f"runs eagerly: {reason}")
            return self._run_eagerly(data)
        if self.break_reason is not None:
            self._warn(f"is compiled in stretches, as its trace breaks: {self.break_reason}")
            return self._run_stretches(data)
        self._has_side_effects = is_break = False
        try:
            output = self._run_compiled(data)
        except Exception as error:
            if self._has_side_effects:
                raise
            reason, is_break = _reason(error), _fallback_in(error) is None and is_graph_break(error)
        if reason:
            # Nothing has run yet. If the fault is the Step's own, running it raises that, and compiling stays on.
            output = self._run_eagerly(data)
            if is_break:
                self.break_reason, self.runs = reason, {}
                self._drop_traces()
            else:
                self.fallback_reason = reason
            self._warn(f"{'is compiled in stretches, as its trace breaks' if is_break else 'runs eagerly'}: {reason}")
        elif self._partial_reason:
            self._warn(self._partial_reason)
        return output

    def _run_eagerly(self, data: Any) -> Any:
        self.scope.run.settle()  # the Step may read a count or a learning rate
        return self.node.run_eagerly(data)

    def _note_changes(self, batch: list[Tensor]) -> None:
        if self.batches.note(batch):
            self._drop_traces()  # a resumed run would not have the traces for the earlier axes
        if self._methods.have_changed():
            self._method_changes += 1
            self._drop_traces()
            if self._method_changes > MOST_GRAPHS:
                raise Fallback(f"a method that it calls has been replaced more than {MOST_GRAPHS} times")

    def _run_stretches(self, data: Any) -> Any:
        """Any call may trace a new stretch, and none can be undone, so a fallback holds from the next batch on."""
        try:
            self._note_changes(batch := tensors(data))
        except Fallback as error:
            self.fallback_reason = str(error)
        # Without autograd, only an eager run shows what a loss is a mean over.
        if self.fallback_reason or (self.node.counts_items and not self.node.wants_graph):
            return self._run_eagerly(data)
        calls = traced.calls = []
        try:
            return self._trace((self.node, data), batch)
        finally:
            for owner, method, given, options in calls:
                getattr(owner, method)(*given, **options)

    def _run_compiled(self, data: Any) -> Any:
        self._note_changes(batch := tensors(data))
        # A new parameter group changes which gradients are wanted.
        parameter_count = len(self._wanted() or ())
        read = None if self.node.is_looking else self._read
        arguments = self.node, self.scope, self.selects, parameter_count, read, data
        result: Any = self._run_traced(*arguments)
        if result is _UNTRACED:
            result = self._trace(arguments, batch)
        if result is _UNTRACED:
            raise Fallback("torch.compile is switched off")
        self._has_side_effects = True
        output, calls = result
        for owner, method, given, options in calls:
            getattr(owner, method)(*given, **options)
        return output

    def _trace(self, arguments: tuple[Any, ...], batch: list[Tensor]) -> Any:
        self.scope.run.settle()  # the Step may read a count or a learning rate
        self.scope.traced_indices = self.scope.indices
        is_whole = self.break_reason is None
        if self._tracer is None:
            # Made on first use, where a Python that torch.compile does not support leads to an eager run.
            this = weakref.proxy(self)
            self._tracer = torch.compile(
                self._function,
                backend=lambda module, inputs: _entry(this, this._add_graph(module, inputs)),
                fullgraph=is_whole,
                dynamic=False,  # but for the axes that are marked
                options={"guard_filter_fn": lambda guards: this._note_guards(guards)},
            )
        with (
            torch_private.strict_tracing(2 * MOST_GRAPHS, _call_later, cpu.plugin().substitutes, is_whole),
            torch_private.marked_dynamic(self.batches.dynamic_axes(batch)),
        ):
            return self._tracer(*arguments)

    def _wanted(self) -> list[Tensor] | None:
        """The parameters to differentiate, or None for all."""
        update = None if self.backward is None else self.backward.updates[0]
        return None if update is None or update.is_only_update else update.parameters()

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"Despite compile=True, {self.node} in {self.scope.name!r} {message.rstrip('.')}.")

    def _add_graph(self, module: GraphModule, inputs: Sequence[Any]) -> Graph:
        self._traced_code += traced_code()
        self._entries += traced_code()[:1] if self.break_reason else []
        self._graphs.append(Graph(module, inputs, self.node.counts_items, self._gives_norm()))
        return self._graphs[-1]

    def _gives_norm(self) -> bool:
        """Whether the next node, on the CPU, needs the norm of the graph's gradients as they are."""
        if self.backward is None or self._buffers is not None or self.scope.device.type != "cpu":
            return False
        update = self.backward.updates[0]
        is_next = any(node.reads_norm and node.number == self.backward.number + 1 for node in update.nodes)
        counts = update.accumulation.length, len(update.backwards), len(update.optimizes), self.scope.process_group.size
        return is_next and set(counts) == {1} and not update.scaling.is_present

    def _note_guards(self, guards: Sequence[Any]) -> list[bool]:
        """Name the newest graph by the values that it depends on: a name that is the same in every process."""
        if self._graphs and not self._graphs[-1].name:
            graph = self._graphs[-1]
            for guard in guards:
                is_value = guard.guard_type in _VALUE_GUARDS and isinstance(guard.value, (int, float, str))
                if is_value and not guard.name.startswith("read["):  # which outputs are kept changes no result
                    graph.guarded_values[guard.name] = repr(guard.value)
            graph.set_name(with_code=self.break_reason is not None)
        self.scope.traces_indices |= any("traced_indices" in guard.name for guard in guards)
        self._methods.add(_classes_in(guards), self._traced_code)
        return [True] * len(guards)

    def _run_graph(self, graph: Graph, inputs: tuple[Any, ...]) -> Any:
        if self.runs.get(graph.name, -1) < PATIENCE and not self._is_worth_compiling(graph.name):
            self._has_side_effects = True
            return graph.traced(*inputs)
        grad_output = None if graph.loss is None else self._next_grad_output()
        if grad_output is not None:
            self._direct.clear_gradients()
        if graph.compiled is None:
            wanted = None if (own := self._wanted()) is None else set(own)
            lengths = graph.lengths(inputs)
            if lengths:
                lengths = self.lengths.setdefault(graph.name, lengths)
            graph.on_torch_kernels = self.on_torch_kernels.get(graph.name)
            graph.compile(inputs, lengths, grad_output, wanted, self._others_follow)
        if not graph.is_valid_for(inputs):
            return self._run_graph(graph.for_other_sizes, inputs)
        if not graph.is_checked:
            resident = set(map(id, inputs)) - set(map(id, tensors(self.scope.sample)))
            if grad_output is self._grad_output:
                resident.add(id(grad_output))
            graph.check(inputs, grad_output, resident, self._buffers)
            self._partial_reason = graph.warning
            if graph.on_torch_kernels is not None:
                self.on_torch_kernels[graph.name] = graph.on_torch_kernels
        self._has_side_effects = True
        if grad_output is None:
            return graph.compiled(*inputs)
        outputs, self._gradients = graph.run_with_gradients(inputs, grad_output, self._buffers)
        return outputs

    def _run_stretch(self, graph: Graph, inputs: tuple[Any, ...]) -> Any:
        """A stretch is compiled once it has run ``PATIENCE`` times, which show whether it is differentiated twice."""
        runs = self.runs[graph.name] = min(self.runs.get(graph.name, 0) + 1, PATIENCE + 2)
        if len(self.runs) > 2 * MOST_GRAPHS - 1:
            self.fallback_reason = f"it has needed {2 * MOST_GRAPHS} graphs for its stretches"
        # What goes on from a loss is a few calls, whose autograd graph shows what the loss is a mean over.
        takes_loss = any(is_scalar(each) and each.grad_fn is not None for each in inputs)
        makes_leaf = graph.module.graph.find_nodes(op="call_method", target="requires_grad_")
        stays_traced = takes_loss or makes_leaf or self.fallback_reason or graph.name in self.on_torch_kernels
        is_compiled = runs > PATIENCE + 1 and not stays_traced
        try:
            outputs = self._run_graph(graph, inputs) if is_compiled else graph.traced(*inputs)
        except Fallback as error:
            self.on_torch_kernels[graph.name], is_compiled = str(error), False
            outputs = graph.traced(*inputs)
        stretches.watch_for_second_derivative(outputs, functools.partial(self._differentiated_twice, is_compiled))
        return outputs

    def _differentiated_twice(self, is_compiled: bool) -> None:
        self.fallback_reason = stretches.TWICE
        if is_compiled:
            raise PipelineError(
                f"{self.node} cannot be compiled: {stretches.TWICE}.", "Run again; it then runs eagerly."
            )

    def _is_worth_compiling(self, name: str) -> bool:
        """Count a graph. The first to come up twice is compiled: many models set something up in their first call."""
        if name not in self.runs and len(self.runs) >= MOST_GRAPHS:
            raise Fallback(self._what_changes())
        is_first = name in self.runs and max(self.runs.values()) < PATIENCE
        self.runs[name] = PATIENCE if is_first else min(self.runs.get(name, 0) + 1, PATIENCE)
        return self.runs[name] == PATIENCE

    def _next_grad_output(self) -> Tensor:
        """The ``grad_output`` of the loss. A scaler's factor has to be in it from the start, or fp16 underflows."""
        assert self.backward is not None
        if self._grad_output is None or self._grad_output.device != self.scope.device:
            share = equal_batch_divisor(self.backward)
            self._grad_output = torch.full((), 1 / share, dtype=torch.float64, device=self.scope.device)
        return self.backward.updates[0].scaling.scale(self._grad_output)

    def _what_changes(self) -> str:
        before, now = [graph.guarded_values for graph in [self._graphs[-1], *self._graphs][-2:]]
        changed = [
            f"{_readable(name)} went from {before[name]} to {now[name]}"
            for name in now
            if name in before and before[name] != now[name]
        ]
        return (
            f"it has needed more than {MOST_GRAPHS} graphs{f' (last, {changed[0]})' if changed else ''}. "
            "Keep a number that changes in a tensor"
        )

    def state_dict(self) -> dict[str, Any]:
        lengths = {name: list(values) for name, values in self.lengths.items()}
        rungs = {"on torch kernels": dict(self.on_torch_kernels), "break": self.break_reason}
        state = {"met": dict(self.runs), "refusal": self.fallback_reason, "usual": lengths}
        return state | rungs | self.batches.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.runs, self.fallback_reason = dict(state["met"]), state["refusal"]
        self.lengths = dict(state.get("usual", {}))
        self.on_torch_kernels = dict(state.get("on torch kernels", {}))
        had_break, self.break_reason = self.break_reason, state.get("break")
        had_dynamic_axes = self.batches.has_dynamic_axes
        self.batches.load_state_dict(state)
        if had_dynamic_axes or self.batches.has_dynamic_axes or had_break != self.break_reason:
            self._drop_traces()


def _entry(step: CompiledStep, graph: Graph) -> Callable[..., Any]:
    weak = weakref.proxy(graph)
    counted, assigned, is_whole = graph.counted, graph.assigned, step.break_reason is None

    def run(*inputs: Any) -> Any:
        outputs = step._run_graph(weak, inputs) if is_whole else step._run_stretch(weak, inputs)
        if counted:
            outputs = traced_counts.note_counts(step.scope, counted, outputs)
        return assign(assigned, inputs, outputs) if assigned else outputs

    return run


def _classes_in(guards: Sequence[Any]) -> list[type]:
    """The classes that a trace has read, and those of the objects that it has read."""
    return [guard.value if isinstance(guard.value, type) else type(guard.value) for guard in guards]


def _may_use_graph(node: Node[Any]) -> bool:
    """Whether a node between the Step and Backward may need the autograd graph, which a joint graph does not keep."""
    if node.is_reduced or node.role is Role.ACCUMULATOR:
        return False
    has_condition = node.traits.conditional and node.traits.returns_branch_output  # an If calls the user's function
    return node.traits.is_opaque or has_condition


def _fallback_in(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, Fallback):
        error = error.__cause__ or error.__context__
    return error


def _reason(error: Exception) -> str:
    """The first line of the tracer's error, and the line of the user's code at which it stopped."""
    nodes = re.findall(r'File "(.+)", line (\d+)', str(error).partition("from user code:")[2])
    return first_line(_fallback_in(error) or error) + (f" ({':'.join(nodes[-1])})" if nodes else "")


def _readable(source: str) -> str:
    """``step.scope.module._modules['head'].beta`` as ``module.head.beta``."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    source = re.sub(r"^(step\.)?scope\.(_scope\.)?(run\.)?", "", source)
    return source.replace("step.op.", "step.", 1)
