"""``tp.check``: a dry run that reports mistakes."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core.context import Scope
from torchpipe.core.node import SKIP, Node, Role, inside, owners
from torchpipe.core.operation import Operation
from torchpipe.core.outline import label_of
from torchpipe.core.protocols import Batch, Call
from torchpipe.core.update import Update, is_update_node
from torchpipe.data.cursor import reads_once
from torchpipe.diagnose import call_checks, model_checks
from torchpipe.diagnose.dry_run import DryRun, FewBatches, last_batch_size
from torchpipe.diagnose.findings import Diagnosed, Finding, layer_names, listing, name_of, parameter_names, shape_of
from torchpipe.diagnose.invariants import Invariants
from torchpipe.diagnose.report import Report
from torchpipe.diagnose.unsaved import UnsavedValues
from torchpipe.diagnose.watch import CallWatcher
from torchpipe.loop.epoch_node import EpochNode
from torchpipe.loop.loop import Loop
from torchpipe.ops.flow import make_due
from torchpipe.optim.mistakes import NoGradient
from torchpipe.state.entries import is_pass
from torchpipe.state.rollback import Rollback
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, TorchpipeWarning, origin_of, whole_number
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import autograd_nodes, eagerly, layer_paths
from torchpipe.utils.nested import tensors
from torchpipe.utils.nonfinite import GUARD, Origin, is_finite
from torchpipe.utils.reprs import short_repr


def check(run: Operation | Loop, *, batches: int = 2) -> Report:
    """Run a few batches, report the mistakes that show, and restore everything.

    A broken run gives findings and raises nothing. Weights, optimizers, gradients, RNG state, your operators and the
    data's position are restored; nothing is logged or saved.

    Args:
        run: An Epoch, a chain that starts with one, or a Loop.
        batches: How many batches each Epoch gets.

    It runs one epoch, eagerly, and enters each ``Every`` at once. Where two Epochs each train a part of the models,
    check their Loop. With several processes each works alone on all the data, so one rank may call it, unless the
    module is sharded or wrapped in DDP.

    It also calls each model again in eval mode. Two calls must agree, and each half of the batch must give its rows of
    the whole. The Step's own code is not tested, so it may add noise or mix samples.

    - A model that samples, keeps state between calls, cannot take half a batch, or has a batch norm without running
      statistics gets a note instead. One that couples samples on purpose is reported like any other.
    - Sharded models, graphs and packed sequences are not halved. In ready batches, the samples may lie along either of
      the first two axes.

    A later run is bit-equal on the CPU to one without the check, which keeps its copies in main memory. It cannot
    restore another library's object that has no ``state_dict``, or an in-place change to a tensor or array above 256
    MiB that no module or optimizer holds. From an iterator without a ``state_dict`` it takes no batch and says so, and
    :func:`profile` refuses one. An iterator that your own code hides does lose its batches.
    """
    batches = whole_number("batches", batches)
    if not isinstance(run, (Loop, Operation)):
        raise PipelineError(
            f"check needs an Epoch or a Loop, not {short_repr(run)}: tp.check(tp.Epoch(chain, module, data))."
        )
    probe = _CheckProbe(batches, resumes=isinstance(run, Loop) and run.run_dir is not None)
    if isinstance(run, Loop):
        dry_run = DryRun(run.stages, probe, run.epochs, run.updates)
    else:
        dry_run = DryRun([run], probe, epochs=batches)
    with warnings.catch_warnings(record=True, action="always") as warned, dry_run.undone() as rollback:
        report = probe.report(dry_run, rollback)
    report.notes.extend(dict.fromkeys(str(w.message) for w in warned if issubclass(w.category, TorchpipeWarning)))
    return report


class _CheckProbe(FewBatches):
    """Wraps each node of a dry run, and collects the findings."""

    wants_eager = True

    def __init__(self, batches: int, resumes: bool) -> None:
        self.count = batches
        self.resumes = resumes
        self.findings: dict[tuple[str, str], Finding] = {}
        self.layers: dict[nn.Module, str] = {}
        self.parameters: dict[Tensor, str] = {}
        self.watcher = CallWatcher(self._add, self.layers)
        self.invariants = Invariants(self.layers)
        self.output_shapes: dict[Node[Any], str] = {}
        self.batches: dict[Scope, str] = {}
        self.latest: Node[Any] | None = None
        self.in_graph: set[Tensor] = set()
        self.with_gradient: set[Tensor] = set()
        self.optimizers: dict[Any, Node[Any]] = {}

    def _add(self, *findings: Finding) -> None:
        for finding in findings:
            which = "" if finding.kind == "non-finite" else finding.part  # later NaNs follow from the first
            self.findings.setdefault((finding.kind, which), finding)

    def report(self, dry_run: DryRun, rollback: Rollback) -> Report:
        epochs = dry_run.epochs
        self._name_parts(epochs)
        self._add(*model_checks.unregistered(self.layers))
        self.loose = model_checks.LooseTensors(self.layers)
        if one_shot := [epoch.plan.scope.name for epoch in epochs if reads_once(epoch.op.data)]:
            note = (
                f"No batch was run: the data of {listing(map(repr, one_shot))} is an iterator, which cannot be put "
                "back. Check an Epoch over a list of a few batches, or give a Feed the generator function itself."
            )
            return Report(list(self.findings.values()), [], [note], None)
        error = self._run(dry_run)
        self._name_new_layers(epochs)
        if any(epoch.op.train for epoch in epochs):  # otherwise gradients are only read, as for saliency maps
            self._check_parameters(dry_run.nodes, rollback)
        unsaved = []
        if error is not None:
            self._explain(error)
        else:
            self._add(*self._batches_of_one(epochs))
            unsaved = list(self.unsaved.findings())
        idle = [epoch.plan.scope.name for epoch in epochs if epoch.plan.scope not in self.batches]
        notes = [f"The Epoch {name!r} ran no batch, and was not checked." for name in idle]
        has_unregistered = any(kind == "unregistered" for kind, _ in self.findings)  # which eval() does not reach
        with eagerly():
            self._add(*(it for it in self.invariants.findings() if not (has_unregistered and it.kind == "dropout")))
        notes += self.invariants.notes
        if self.resumes:
            self._add(*unsaved)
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

    def _name_new_layers(self, epochs: list[EpochNode]) -> None:
        """Name the parameters of layers that forward has added to a model, too late for its optimizer."""
        for module in (epoch.op.module for epoch in epochs):
            added = set(parameters_of(*(layer for layer in layer_paths(module) if layer not in self.layers)))
            self.parameters |= {p: name for p, name in parameter_names(module).items() if p in added}

    def _run(self, dry_run: DryRun) -> Exception | None:
        roots = [root for epoch in dry_run.epochs for root in named_roots(epoch.op.module).values()]
        holders: list[tuple[str, Any]] = [(self.layers[root], root) for root in roots]
        try:
            dry_run.prepare()
            for node, *words in dry_run.runner.find_unused_objects():
                self._add(Finding("foreign-model", name_of(node), *words))
            # Innermost first, so that a leak in a branch is not blamed on the operator that owns the branch.
            nodes = sorted(dry_run.nodes, key=lambda node: bool(node.branches))
            holders += [(name_of(node), node.live) for node in nodes if node.body is None]
            self.leaks = model_checks.LeakDetector(holders, skip=[*(each.op.data for each in dry_run.epochs), *nodes])
            self.unsaved = UnsavedValues(dry_run.runner.snapshot)
            with self.watcher.hooked(), eagerly():
                dry_run.go()
        except Exception as error:
            return error
        return None

    def take(self, scope: Scope, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in itertools.islice(batches, self.count):
            self.batches.setdefault(scope, shape_of(batch[0]))
            yield batch
            self._add(*self.leaks.after_batch())

    def wrap(self, node: Node[Any], call: Call) -> Call:
        make_due(node)  # or the branch of an Every would not be reached
        is_step = node.role is Role.STEP
        role = node.role if is_update_node(node) else None
        is_watched = not (node.branches or node.is_reduced or role or node.body)

        def inspected(data: Any) -> Any:
            self.latest = node
            if is_step or (is_watched and node.number == 0):
                self.watcher.begin_batch(data, self.parameters)
            with contextlib.ExitStack() as stack:
                if is_step:
                    stack.enter_context(self.invariants.recording(node.scope, list(layer_paths(node.scope.module))))
                if is_watched:
                    stack.enter_context(self.watcher.over(name_of(node)))
                elif role is Role.BACKWARD and isinstance(data, Tensor):
                    self._check_loss(data, node)
                    graph = set(autograd_nodes([data]))
                    self.in_graph.update(each.variable for each in graph if hasattr(each, "variable"))
                    self.loose.note_graph(graph)
                    for handle in self.watcher.tracer.watch_backward(data):
                        stack.enter_context(handle)
                result = call(data)
            if result is not SKIP or node.role is not Role.ACCUMULATOR:
                self.output_shapes.setdefault(node, "" if result is data and not is_step else shape_of(result))
            if is_update_node(node) and node.updates and (role is Role.BACKWARD or node is node.updates[0].first):
                self._check_gradients(node.updates[0])
            elif is_step or (node.scope.run.diverged and result is SKIP):
                for loss in tensors(getattr(result, "loss", None) if is_step else data):
                    self._check_loss(loss, node)
            return result

        return inspected

    def wrap_end(self, node: Node[Any], end_pass: Callable[[], Any]) -> Callable[[], Any]:
        def emitting() -> Any:
            self.latest = node
            result = end_pass()
            self.output_shapes.setdefault(node, shape_of(result))
            return result

        return emitting if node.role is Role.ACCUMULATOR else end_pass

    def _check_loss(self, loss: Tensor, node: Node[Any]) -> None:
        if node.scope.size and not is_finite(loss):
            unseen = Origin(name_of(node.source or node), "It gives NaN or infinity", f"{GUARD}.")
            origin = self.watcher.tracer.origin(loss) or unseen
            problem = f"{origin.how}, and so the loss is not finite."
            self._add(Finding("non-finite", origin.part, problem, origin.repair))

    def _check_gradients(self, update: Update) -> None:
        if update.scope.size:
            self.optimizers.update((optimize.subject, optimize) for optimize in update.optimizes)
        gradients = {p: p.grad for p in (*self.parameters, *update.parameters()) if p.grad is not None}
        self.with_gradient.update(gradients)
        if update.scaling.is_enabled:
            return  # a gradient scaler overflows on purpose, to find its scale
        if broken := [self.parameters.get(p, "a parameter") for p, grad in gradients.items() if not is_finite(grad)]:
            part, name = self.watcher.tracer.first_site or ("the backward pass", "loss")
            problem = (
                f"The loss is finite, but the gradient through its call of {name} is not, and that reaches "
                f"{listing(map(repr, broken))}."
            )
            repair = (
                "sqrt, pow, log, norm and std have no finite slope at 0, even in the branch that torch.where drops. "
                "Clamp the input, or add an epsilon inside, as in (x + 1e-8).sqrt()."
            )
            self._add(Finding("non-finite", part, problem, repair))

    def _check_parameters(self, nodes: list[Node[Any]], rollback: Rollback) -> None:
        changed = rollback.has_changed
        named = [node.subject for node in nodes if node.role is Role.OPTIMIZE]
        # Any other optimizer counts if it has moved a parameter: the user's own operator then steps it.
        others = (found for found in rollback.objects if isinstance(found, torch.optim.Optimizer))
        held = set(parameters_of(*named, *(each for each in others if any(map(changed, parameters_of(each))))))
        left_out = {p for p in self.in_graph | self.with_gradient if p not in held and not changed(p)}
        self._add(*model_checks.untrained(self.parameters, self.optimizers, self.with_gradient, left_out))
        trained = held | set(filter(changed, self.in_graph))
        self._add(*self.loose.findings(trained, self.watcher.differentiated))

    def _batches_of_one(self, epochs: list[EpochNode]) -> Iterator[Finding]:
        for epoch in epochs:
            name = epoch.plan.scope.name
            layer = self.watcher.needs_two_samples.get(name)
            if layer is not None and last_batch_size(epoch.op.data) == 1:
                problem = f"It cannot train on one sample, and the last batch of {name!r} has only one."
                yield Finding("batch-of-one", layer, problem, "Pass drop_last=True, or choose another batch size.")

    def _explain(self, error: Exception) -> None:
        part = origin_of(error) or "the run"
        causes: list[Finding] = []
        if self.watcher.failed is not None and self.watcher.failed[0] is error:
            _, part, causes = self.watcher.failed
        sample = None if self.latest is None else self.latest.scope.sample
        if not causes and "Double" in str(error) and any(t.dtype == torch.float64 for t in tensors(sample)):
            causes = [call_checks.float64(part, f"It works on the batch {shape_of(sample)}")]
        if not causes and not _is_explained(error, {kind for kind, _ in self.findings}):
            causes = [_unexplained(part, error, in_torch=self.watcher.failed is not None)]
        self._add(*causes)

    def _shapes(self, nodes: list[Node[Any]]) -> list[tuple[str, str]]:
        rows = []
        for node in nodes:
            if is_pass(node) and (scope := node.plan.scope) in self.batches:
                rows.append((f"batch of {scope.name!r}", self.batches[scope]))
            elif any(each in self.output_shapes for each in (node, *inside(node))):
                depth = len(list(owners(node))) + (not node.is_stage)
                rows.append(("  " * depth + label_of(node), self.output_shapes.get(node, "")))
        return rows


def _unexplained(part: str, error: Exception, in_torch: bool) -> Finding:
    if isinstance(error, PipelineError):
        return Finding("error", part, error.problem, error.repair or "Change that; report.error has the traceback.")
    message = " ".join(str(error).split())
    problem = f"It raises {type(error).__name__}: {message.rstrip('.')}."
    repair = "Compare the shapes that it gets" if in_torch else "Look at where it is raised"
    return Finding("error", part, problem, f"{repair}; report.error has the traceback.")


def _is_explained(error: Exception, kinds: set[str]) -> bool:
    """Whether an exception only follows from a finding, so that reporting it would repeat that finding."""
    if isinstance(error, NoGradient):
        return not kinds.isdisjoint({"foreign-optimizer", "no-gradient", "no-optimizer"})
    # torch raises RuntimeError for all of these, so only the message tells them apart.
    symptoms = {
        "leak": ("through the graph a second time",),
        "no-leaf": ("through the graph a second time",),
        "broadcast": ("size", "broadcast"),
        "batch-dimension": ("shape", "size", "input", "imension"),
    }
    return type(error) is Diagnosed or any(word in str(error) for kind in kinds for word in symptoms.get(kind, ()))
