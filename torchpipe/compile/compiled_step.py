"""A Step that runs as a graph for as long as everything that its Python code reads stays the same.

``torch.compile``'s tracer supplies the guards, and repeats the code's side effects after each run of the graph.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import cpu, torch_private
from torchpipe.compile.assignments import assign
from torchpipe.compile.dynamic_axes import BatchShapes
from torchpipe.compile.graph import Graph, mark_loss
from torchpipe.compile.joint_gradients import JointGradients, equal_batch_divisor
from torchpipe.compile.torch_private.dynamo import traced_code
from torchpipe.compile.verify import Fallback, first_line
from torchpipe.compile.watched_methods import WatchedMethods
from torchpipe.core.context import Scope, traced
from torchpipe.core.node import Node, Role
from torchpipe.core.plan import Plan
from torchpipe.core.update import LossNode, UpdateNode
from torchpipe.ops.flow import pick
from torchpipe.ops.steps import StepNode
from torchpipe.utils.errors import warn
from torchpipe.utils.modules import has_collectives_in_forward
from torchpipe.utils.nested import snapshot, tensors

MOST_GRAPHS = 16
PATIENCE = 64  # how often a further graph must come up before it is worth compiling
_UNTRACED = object()
_VALUE_GUARDS = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH")


def _forward(step: StepNode, scope: Scope, selects: tuple[Any, ...] | None, parameter_count: int, data: Any) -> Any:
    """The function that is traced. Its own bytecode runs only when the guards of all traces fail."""
    if not torch.compiler.is_compiling():
        return _UNTRACED
    calls: list[Any] = []
    traced.scope, traced.calls = scope, calls
    output = loss = step.run_eagerly(data)
    traced.scope, traced.calls = None, []
    if selects is not None:
        for key in selects:
            loss = pick(loss, key)
        if isinstance(loss, Tensor):
            mark_loss(loss, parameter_count)
    return output, calls


def _call_later(owner: Any, method: str, /, *arguments: Any, **options: Any) -> None:
    """Traced in place of a call to a logger or to ``warnings.warn``. The call is made after the graph has run."""
    traced.calls.append((owner, method, snapshot(arguments), options))


class CompiledStep:
    """Runs the Step of one node as a compiled graph.

    Attributes:
        runs: How often each graph has run, up to ``PATIENCE``. This count, and never a clock, decides what is compiled.
        lengths: For each dynamic graph, the lengths of the batch that it was compiled for.
        fallback_reason: Why the Step runs eagerly from now on.
        selects: The keys that lead from the Step's output to the loss, if the graph also computes the gradients.
    """

    def __init__(self, node: StepNode, plan: Plan) -> None:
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
        self._early_zero_grads: list[UpdateNode[Any]] = []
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
        self._function = FunctionType(_forward.__code__.replace(), dict(globals()))
        self._run_traced = torch_private.without_tracing(self._function) or (lambda *_: _UNTRACED)
        self._forget_traces = torch_private.free_traces_with(self, self._function)

    def _drop_traces(self) -> None:
        self._forget_traces()
        self._start_without_traces()

    def _read_chain(self) -> str | None:
        """Find the Backward that this Step feeds, and the path to it. Returns any reason to fall back to eager."""
        node, plan = self.node, self.plan
        if has_collectives_in_forward(self.scope.module):
            return "its module talks to other processes in forward"
        if self.scope.device.type not in ("cpu", "cuda"):
            return f"compiling works on the CPU and on CUDA, and not on {self.scope.device.type}"
        backwards = [backward for update in plan.updates for backward in update.backwards]
        fed = [backward for backward in backwards if node in backward.path.steps]
        if len(fed) > 1 or any(backward.retains_graph for backward in fed):
            return "several Backwards share its graph. Add the losses up, or give each Backward a Step of its own"
        if any(backward.op.create_graph for backward in fed):
            return "its Backward has create_graph=True, and a compiled graph cannot be differentiated twice"
        self._others_follow = any(other not in fed and other.number > node.number for other in backwards)
        if fed:
            self.backward = backward = fed[0]
            between = plan.nodes[node.number + 1 : backward.number]
            is_direct = backward.condition is node.condition and backward.op.gradient is None
            if is_direct and not any(map(_may_use_graph, between)):
                self.selects = backward.path.selections()
            self._early_zero_grads = [
                zero for zero in backward.updates[0].zero_grads if zero in between and zero.condition is node.condition
            ]
        return None

    def hand_over_gradients(self, loss: Tensor) -> Tensor | None:
        """Give the parameters the gradients that came with ``loss``, or return a loss that autograd can take."""
        gradients_at_hand, self._gradients = self._gradients, None
        if gradients_at_hand is None or gradients_at_hand.loss is not loss or self.backward is None:
            return loss
        return None if gradients_at_hand.deposit(self.backward) else gradients_at_hand.attached()

    def run(self, data: Any) -> Any:
        self._gradients = None
        if reason := self._chain_reason or self.fallback_reason or torch_private.global_hook_reason():
            self._warn(f"runs eagerly: {reason}")
            return self.node.run_eagerly(data)
        self._has_side_effects = False
        try:
            output = self._run_compiled(data)
        except Exception as error:
            if self._has_side_effects:
                raise
            reason = _reason(error)
        if reason:
            # Nothing has run yet. If the fault is the Step's own, running it raises that, and compiling stays on.
            output = self.node.run_eagerly(data)
            self.fallback_reason = reason
            self._warn(f"runs eagerly: {reason}")
        elif self._partial_reason:
            self._warn(self._partial_reason)
        return output

    def _run_compiled(self, data: Any) -> Any:
        batch = tensors(data)
        if self.batches.note(batch):
            self._drop_traces()  # a resumed run would not have the traces for the earlier axes
        if self._methods.have_changed():
            self._method_changes += 1
            if self._method_changes > MOST_GRAPHS:
                raise Fallback(f"a method that it calls has been replaced more than {MOST_GRAPHS} times")
            self._drop_traces()
        # A new parameter group changes which gradients are wanted.
        parameter_count = len(self._wanted() or ())
        arguments = self.node, self.scope, self.selects, parameter_count, data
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
        if self._tracer is None:
            # Made on first use, where a Python that torch.compile does not support leads to an eager run.
            this = weakref.proxy(self)
            self._tracer = torch.compile(
                self._function,
                backend=lambda module, inputs: _entry(this, this._add_graph(module, inputs)),
                fullgraph=True,
                dynamic=False,  # but for the axes that are marked
                options={"guard_filter_fn": lambda guards: this._note_guards(guards)},
            )
        with (
            torch_private.strict_tracing(2 * MOST_GRAPHS, _call_later, cpu.plugin().substitutes),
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
        self._graphs.append(Graph(module, inputs))
        return self._graphs[-1]

    def _note_guards(self, guards: Sequence[Any]) -> list[bool]:
        """Name the newest graph by the values that it depends on: a name that is the same in every process."""
        if self._graphs and not self._graphs[-1].name:
            graph = self._graphs[-1]
            for guard in guards:
                if guard.guard_type in _VALUE_GUARDS and isinstance(guard.value, (int, float, str)):
                    graph.guarded_values[guard.name] = repr(guard.value)
            graph.set_name()
        self._methods.add(_classes_in(guards), self._traced_code)
        return [True] * len(guards)

    def _run_graph(self, graph: Graph, inputs: tuple[Any, ...]) -> Any:
        if self.runs.get(graph.name, -1) < PATIENCE and not self._is_worth_compiling(graph.name):
            self._has_side_effects = True
            return graph.traced(*inputs)
        grad_output = None if graph.loss is None else self._next_grad_output()
        if graph.compiled is None:
            wanted = None if (own := self._wanted()) is None else set(own)
            resident = set(map(id, inputs)) - set(map(id, tensors(self.scope.sample)))
            lengths = graph.lengths(inputs)
            if lengths:
                lengths = self.lengths.setdefault(graph.name, lengths)
            self._partial_reason = graph.compile(inputs, lengths, grad_output, wanted, self._others_follow, resident)
        if not graph.is_valid_for(inputs):
            return self._run_graph(graph.for_other_sizes, inputs)
        if not graph.is_checked:
            graph.check(inputs, grad_output)
        self._has_side_effects = True
        if grad_output is None:
            return graph.compiled(*inputs)
        for zero in self._early_zero_grads:
            zero.act_without_input()  # or two sets of gradients would be held at once
        outputs, self._gradients = graph.run_with_gradients(inputs, grad_output)
        return outputs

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
        return {"met": dict(self.runs), "refusal": self.fallback_reason, "usual": lengths, **self.batches.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.runs, self.fallback_reason = dict(state["met"]), state["refusal"]
        self.lengths = dict(state.get("usual", {}))
        had_dynamic_axes = self.batches.has_dynamic_axes
        self.batches.load_state_dict(state)
        if had_dynamic_axes or self.batches.has_dynamic_axes:
            self._drop_traces()


def _entry(step: CompiledStep, graph: Graph) -> Callable[..., Any]:
    weak = weakref.proxy(graph)
    if graph.assigned:
        return lambda *inputs: assign(weak.assigned, inputs, step._run_graph(weak, inputs))
    return lambda *inputs: step._run_graph(weak, inputs)


def _classes_in(guards: Sequence[Any]) -> list[type]:
    """The classes that a trace has read, and those of the objects that it has read."""
    return [guard.value if isinstance(guard.value, type) else type(guard.value) for guard in guards]


def _may_use_graph(node: Node[Any]) -> bool:
    """Whether a node between the Step and Backward may need the autograd graph, which a joint graph does not keep."""
    if node.is_reduced or node.role is Role.ACCUMULATOR:
        return False
    has_condition = node.traits.conditional and node.traits.returns_branch_output  # an If calls the user's function
    return node.traits.is_opaque or has_condition or node.role in (Role.STEP, Role.BACKWARD, Role.OPTIMIZE, Role.SCALER)


def _reason(error: Exception) -> str:
    """The first line of the tracer's error, and the line of the user's code at which it stopped."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, Fallback):
        cause = cause.__cause__ or cause.__context__
    nodes = re.findall(r'File "(.+)", line (\d+)', str(error).partition("from user code:")[2])
    return first_line(cause or error) + (f" ({':'.join(nodes[-1])})" if nodes else "")


def _readable(source: str) -> str:
    """``step.scope.module._modules['head'].beta`` as ``module.head.beta``."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    source = re.sub(r"^(step\.)?scope\.(_scope\.)?(run\.)?", "", source)
    return source.replace("step.op.", "step.", 1)
