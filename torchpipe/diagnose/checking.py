"""``tp.check``: try a run out, and say what is wrong with it."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core.context import Scope
from torchpipe.core.node import SKIP, Node, Role, inside, owners
from torchpipe.core.operation import Operation
from torchpipe.core.outline import label_of
from torchpipe.core.plan import Probe
from torchpipe.core.protocols import Batch, Call, Data
from torchpipe.core.update import Update, is_update_node
from torchpipe.diagnose import calls, holdings
from torchpipe.diagnose.dry_run import DryRun, FewBatches, is_one_shot, last_batch_size
from torchpipe.diagnose.findings import Diagnosed, Finding, layer_names, listing, name_of, parameter_names, shape_of
from torchpipe.diagnose.nonfinite import is_finite
from torchpipe.diagnose.report import Report
from torchpipe.diagnose.rollback import Rollback
from torchpipe.diagnose.unsaved import Unsaved
from torchpipe.diagnose.watch import Watch
from torchpipe.loop.epoch_node import EpochNode
from torchpipe.loop.loop import Loop
from torchpipe.ops.flow import make_due
from torchpipe.optim.mistakes import NoGradient
from torchpipe.state.epochs import is_pass
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, TorchpipeWarning, origin_of, whole_number
from torchpipe.utils.modules import autograd_nodes, parameters_of
from torchpipe.utils.nested import tensors
from torchpipe.utils.reprs import short_repr


def check(run: Operation | Loop, *, batches: int = 2) -> Report:
    """Run a few batches, report the mistakes that show, and put everything back as it was.

    A broken run gives findings and raises nothing. Weights, optimizers, gradients, generators, your operators and the
    data's position are restored; nothing is logged or saved.

    Args:
        run: An Epoch, a chain that starts with one, or a Loop.
        batches: How many batches each Epoch gets.
    """
    batches = whole_number("batches", batches)
    if not isinstance(run, (Loop, Operation)):
        raise PipelineError(
            f"check needs an Epoch or a Loop, not {short_repr(run)}: tp.check(tp.Epoch(chain, module, data))."
        )
    inspection = _Inspection(batches, resumes=isinstance(run, Loop) and run.run_dir is not None)
    if isinstance(run, Loop):
        dry_run = DryRun(run.stages, inspection, run.epochs, run.updates)
    else:
        dry_run = DryRun([run], inspection, epochs=batches)
    with warnings.catch_warnings(record=True, action="always") as warned, dry_run.undone() as rollback:
        report = inspection.report(dry_run, rollback)
    report.notes.extend(dict.fromkeys(str(w.message) for w in warned if issubclass(w.category, TorchpipeWarning)))
    return report


class _WatchedBatches(FewBatches):
    def __init__(self, data: Any, count: int, before: Callable[[Any], Any], after: Callable[[], None]) -> None:
        super().__init__(data, count)
        self._before = before
        self._after = after

    def open(self) -> Iterator[Batch]:
        for batch in super().open():
            self._before(batch[0])
            yield batch
            self._after()


class _Inspection(Probe):
    """Stands between the places of a dry run, and collects what is seen there."""

    wants_eager = True

    def __init__(self, batches: int, resumes: bool) -> None:
        self.count = batches
        self.resumes = resumes
        self.findings: dict[tuple[str, str], Finding] = {}
        self.layers: dict[nn.Module, str] = {}
        self.parameters: dict[Tensor, str] = {}
        self.watch = Watch(self._add, self.layers)
        self.gave: dict[Node[Any], str] = {}
        self.batches: dict[Scope, str] = {}
        self.latest: Node[Any] | None = None
        self.in_graph: set[Tensor] = set()
        self.with_gradient: set[Tensor] = set()
        self.optimizers: dict[Any, Node[Any]] = {}

    def _add(self, finding: Finding) -> None:
        which = "" if finding.kind == "non-finite" else finding.part  # all later such values follow from the first
        self.findings.setdefault((finding.kind, which), finding)

    def _add_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._add(finding)

    def report(self, dry_run: DryRun, rollback: Rollback) -> Report:
        epochs = dry_run.epochs
        self._name_parts(epochs)
        self._add_all(holdings.unregistered(self.layers))
        if fleeting := [epoch.plan.scope.name for epoch in epochs if is_one_shot(epoch.op.data)]:
            note = (
                f"No batch was run: the data of {listing(map(repr, fleeting))} is an iterator, which cannot be put "
                "back. Check an Epoch over a list of a few batches, or give a Feed the generator function itself."
            )
            return Report(list(self.findings.values()), [], [note], None)
        error = self._run(dry_run)
        if any(epoch.op.train for epoch in epochs):  # else it only looks at gradients, as for saliency
            self._judge_parameters(dry_run.nodes, rollback)
        unsaved = []
        if error is not None:
            self._explain(error)
        else:
            self._add_all(self._batches_of_one(epochs))
            unsaved = list(self.unsaved.findings())
        idle = [epoch.plan.scope.name for epoch in epochs if epoch.plan.scope not in self.batches]
        notes = [f"The Epoch {name!r} ran no batch, and was not checked." for name in idle]
        if self.resumes:
            self._add_all(unsaved)
        else:  # no mistake in a run that writes no checkpoints
            notes += map(str, unsaved)
        shapes = self._shapes(dry_run.nodes)
        return Report(list(self.findings.values()), shapes, notes, None if type(error) is Diagnosed else error)

    def _name_parts(self, epochs: list[EpochNode]) -> None:
        for epoch in reversed(epochs):
            self.layers |= layer_names(epoch.op.module)
            self.parameters |= parameter_names(epoch.op.module)
            for criterion in epoch.plan.criteria():
                for layer in criterion.modules():
                    self.layers.setdefault(layer, f"the criterion ({type(layer).__name__})")
                for parameter, name in parameter_names({"criterion": criterion}).items():
                    self.parameters.setdefault(parameter, name)

    def _run(self, dry_run: DryRun) -> Exception | None:
        roots = [root for epoch in dry_run.epochs for root in named_roots(epoch.op.module).values()]
        try:
            dry_run.prepare()
            self._add_all(
                Finding("foreign-model", name_of(node), *words) for node, *words in dry_run.runner.find_unused_objects()
            )
            self.hoard = holdings.Hoard(
                [*((self.layers[root], root) for root in roots), *_operators_that_may_hoard(dry_run.nodes)],
                spared=[*(epoch.op.data for epoch in dry_run.epochs), *dry_run.nodes],
            )
            snapshot = dry_run.runner.snapshot
            self.unsaved = Unsaved(dry_run.nodes, snapshot.objects, snapshot.variables)
            with self.watch.hooked(), _eagerly():
                dry_run.go()
        except Exception as error:
            return error
        return None

    def data(self, scope: Scope, source: Any) -> Data:
        def before(batch: Any) -> None:
            self.batches.setdefault(scope, shape_of(batch))

        return _WatchedBatches(source, self.count, before, lambda: self._add_all(self.hoard.after_batch()))

    def wrap(self, node: Node[Any], call: Call) -> Call:
        make_due(node)  # or the branch of an Every would not be reached
        is_step = node.role is Role.STEP
        role = node.role if is_update_node(node) else None
        is_watched = not (node.branches or node.is_reduced or role or node.body)

        def inspected(data: Any) -> Any:
            self.latest = node
            if is_step or (is_watched and node.number == 0):
                self.watch.begin_batch(data, self.parameters)
            with contextlib.ExitStack() as stack:
                if is_watched:
                    stack.enter_context(self.watch.over(name_of(node)))
                elif role is Role.BACKWARD and isinstance(data, Tensor):
                    self._look_at_loss(data, node)
                    self.in_graph.update(node.variable for node in autograd_nodes([data]) if hasattr(node, "variable"))
                    for handle in self.watch.tracer.watch_backward(data):
                        stack.enter_context(handle)
                result = call(data)
            if result is not SKIP or node.role is not Role.ACCUMULATOR:
                self.gave.setdefault(node, "" if result is data and not is_step else shape_of(result))
            if is_update_node(node) and node.updates and (role is Role.BACKWARD or node is node.updates[0].first):
                self._look_at_gradients(node.updates[0])
            elif is_step or (node.scope.run.diverged and result is SKIP):
                for loss in tensors(getattr(result, "loss", None) if is_step else data):
                    self._look_at_loss(loss, node)
            return result

        return inspected

    def wrap_end(self, node: Node[Any], end_pass: Callable[[], Any]) -> Callable[[], Any]:
        def emitting() -> Any:
            self.latest = node
            result = end_pass()
            self.gave.setdefault(node, shape_of(result))
            return result

        return emitting if node.role is Role.ACCUMULATOR else end_pass

    def _look_at_loss(self, loss: Tensor, node: Node[Any]) -> None:
        if node.scope.size and not is_finite(loss):
            self._add(self.watch.tracer.blame_value(loss, name_of(node.source or node)))

    def _look_at_gradients(self, update: Update) -> None:
        if update.scope.size:
            self.optimizers.update((optimize.subject, optimize) for optimize in update.optimizes)
        gradients = {p: p.grad for p in (*self.parameters, *update.parameters()) if p.grad is not None}
        self.with_gradient.update(gradients)
        if update.scaling.is_enabled:
            return  # a scaler overflows on purpose, to find its factor
        if broken := [self.parameters.get(p, "a parameter") for p, grad in gradients.items() if not is_finite(grad)]:
            self._add(self.watch.tracer.blame_gradient(listing(map(repr, broken))))

    def _judge_parameters(self, nodes: list[Node[Any]], rollback: Rollback) -> None:
        changed = rollback.changed
        named = [node.subject for node in nodes if node.role is Role.OPTIMIZE]
        # Any other optimizer counts if it has moved a parameter: the user's own operator then steps it.
        others = (found for found in rollback.objects if isinstance(found, torch.optim.Optimizer))
        held = set(parameters_of(*named, *(each for each in others if any(map(changed, parameters_of(each))))))
        left_out = {p for p in self.in_graph | self.with_gradient if p not in held and not changed(p)}
        self._add_all(holdings.untrained(self.parameters, self.optimizers, self.with_gradient, left_out))

    def _batches_of_one(self, epochs: list[EpochNode]) -> Iterator[Finding]:
        for epoch in epochs:
            name = epoch.plan.scope.name
            layer = self.watch.needs_two_samples.get(name)
            if layer is not None and last_batch_size(epoch.op.data) == 1:
                problem = f"It cannot train on one sample, and the last batch of {name!r} has only one."
                yield Finding("batch-of-one", layer, problem, "Pass drop_last=True, or choose another batch size.")

    def _explain(self, error: Exception) -> None:
        part = origin_of(error) or "the run"
        causes: list[Finding] = []
        if self.watch.failed is not None and self.watch.failed[0] is error:
            _, part, causes = self.watch.failed
        sample = None if self.latest is None else self.latest.scope.sample
        if not causes and "Double" in str(error) and any(t.dtype == torch.float64 for t in tensors(sample)):
            causes = [calls.float64(part, f"It works on the batch {shape_of(sample)}")]
        if not causes and not _is_explained(error, {kind for kind, _ in self.findings}):
            causes = [_unexplained(part, error, in_torch=self.watch.failed is not None)]
        self._add_all(causes)

    def _shapes(self, nodes: list[Node[Any]]) -> list[tuple[str, str]]:
        rows = []
        for node in nodes:
            if is_pass(node) and (scope := node.plan.scope) in self.batches:
                rows.append((f"batch of {scope.name!r}", self.batches[scope]))
            elif any(each in self.gave for each in (node, *inside(node))):
                depth = len(list(owners(node))) + (not node.is_stage)
                rows.append(("  " * depth + label_of(node), self.gave.get(node, "")))
        return rows


def _operators_that_may_hoard(nodes: list[Node[Any]]) -> Iterator[tuple[str, Any]]:
    """Innermost first, so that what a branch keeps is not put down to the operator that holds the branch."""
    for node in sorted(nodes, key=lambda node: bool(node.branches)):
        if node.body is None:
            yield name_of(node), node.live


def _unexplained(part: str, error: Exception, in_torch: bool) -> Finding:
    if isinstance(error, PipelineError):
        return Finding("error", part, error.problem, error.repair or "Change that; report.error has the traceback.")
    message = " ".join(str(error).split())
    problem = f"It raises {type(error).__name__}: {message.rstrip('.')}."
    repair = "Compare the shapes that it gets" if in_torch else "Look at where it is raised"
    return Finding("error", part, problem, f"{repair}; report.error has the traceback.")


def _is_explained(error: Exception, kinds: set[str]) -> bool:
    """Whether an exception only follows from a finding, and so would be a second word for the same mistake."""
    if isinstance(error, NoGradient):
        return not kinds.isdisjoint({"foreign-optimizer", "no-gradient", "no-optimizer"})
    # torch's errors have no kinds, only words.
    symptoms = {
        "leak": ("through the graph a second time",),
        "broadcast": ("size", "broadcast"),
        "batch-dimension": ("shape", "size", "input", "imension"),
    }
    return type(error) is Diagnosed or any(word in str(error) for kind in kinds for word in symptoms.get(kind, ()))


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Run compiled modules as they were written. Asking for that would import the compiler, so only if it is there."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
        yield
