"""``tp.check``: try a run out, and say what is wrong with it."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core.devices import named_roots
from torchpipe.core.doubts import doubts
from torchpipe.core.errors import PipelineError, TorchpipeWarning, whole_number
from torchpipe.core.nested import tensors
from torchpipe.core.operation import SKIP, Operation, spell
from torchpipe.core.outline import label_of
from torchpipe.core.plan import Place
from torchpipe.core.update import Member, Update, parameters_of
from torchpipe.flow import Every
from torchpipe.run.epoch import Pass
from torchpipe.run.loop import Loop
from torchpipe.run.trial import calls, holdings
from torchpipe.run.trial.findings import Diagnosed, Finding, layer_names, listing, parameter_names, shape_of
from torchpipe.run.trial.loop import Trial, indented, is_one_shot
from torchpipe.run.trial.memento import Memento
from torchpipe.run.trial.nonfinite import graph_of, is_finite
from torchpipe.run.trial.report import Report
from torchpipe.run.trial.watch import Watch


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
            f"check needs an Epoch or a Loop, not {spell(run)}: tp.check(tp.Epoch(chain, module, data))."
        )
    trial = Trial(*run.stages, epochs=run.epochs) if isinstance(run, Loop) else Trial(run, epochs=batches)
    with warnings.catch_warnings(record=True, action="always") as warned, trial.undone() as memento:
        report = _Inspection(trial, memento).report(batches)
    messages = dict.fromkeys(str(each.message) for each in warned if issubclass(each.category, TorchpipeWarning))
    report.notes.extend(message for message in messages if "tp.check" not in message)
    return report


class _Inspection:
    """Stands between a trial's places, and collects what is seen there."""

    def __init__(self, trial: Trial, memento: Memento) -> None:
        self.trial, self.memento = trial, memento
        self.findings: dict[tuple[str, str], Finding] = {}
        self.layers: dict[nn.Module, str] = {}
        self.parameters: dict[Tensor, str] = {}
        self._name_parts()
        self.watch = Watch(self._add, self.layers)
        self.gave: dict[Place, str] = {}
        self.batches: dict[Any, str] = {}
        self.latest: Place | None = None
        self.in_graph: set[Tensor] = set()
        self.with_gradient: set[Tensor] = set()
        self.optimizers: dict[Any, Place] = {}
        roots = [root for each in trial.passes for root in named_roots(each.epoch.module).values()]
        operators = [place for place in trial.places if not place.branches and place.op._role != "epoch"]
        self.hoard = holdings.Hoard(
            [*((self.layers[root], root) for root in roots), *((_name(place), place.op) for place in operators)],
            spared=[each.epoch.data for each in trial.passes],
        )

    def _name_parts(self) -> None:
        for each in reversed(self.trial.passes):
            self.layers |= layer_names(each.epoch.module)
            self.parameters |= parameter_names(each.epoch.module)
            for criterion in each.plan.criteria():
                self.layers.setdefault(criterion, f"the criterion ({type(criterion).__name__})")
                for parameter, name in parameter_names({"criterion": criterion}).items():
                    self.parameters.setdefault(parameter, name)

    def _add(self, finding: Finding) -> None:
        # All later values that are not finite follow from the first.
        self.findings.setdefault((finding.kind, "" if finding.kind == "non-finite" else finding.part), finding)

    def _add_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._add(finding)

    def report(self, batches: int) -> Report:
        trial = self.trial
        self._add_all(holdings.unregistered(self.layers))
        for each in trial.passes:
            for message in doubts(each.plan):
                problem, _, repair = message.rpartition(". ")
                self._add(Finding("chain", f"the chain of {each.epoch.name!r}", f"{problem}.", repair))
        if fleeting := [each.epoch.name for each in trial.passes if is_one_shot(each.epoch.data)]:
            note = (
                f"No batch was run: the data of {listing(map(repr, fleeting))} is an iterator, which cannot be put "
                "back. Check an Epoch over a list of a few batches, or give a Feed the generator function itself."
            )
            return Report(list(self.findings.values()), [], [note], None)
        error = self._run(batches)
        self._judge_parameters()
        if error is not None:
            self._explain(error)
        idle = [each.epoch.name for each in trial.passes if each.plan not in self.batches]
        notes = [f"The Epoch {name!r} ran no batch, and was not checked." for name in idle]
        return Report(list(self.findings.values()), self._shapes(), notes, None if type(error) is Diagnosed else error)

    def _run(self, batches: int) -> Exception | None:
        for place in self.trial.places:
            self._intercept(place)
            if isinstance(place.live, Every):
                place.live._count = place.live.n - 1  # or its branch would not be reached
        for each in self.trial.passes:
            each.epoch.compile = False
            self._intercept_batches(each.plan)
        try:
            with self.watch.hooked(), _eagerly():
                self.trial.go(dict.fromkeys(self.trial.passes, batches))
        except Exception as error:
            return error
        return None

    def _intercept_batches(self, plan: Any) -> None:
        run_batch = plan.run_batch

        def inspected(batch: Any, size: float) -> Any:
            self.batches.setdefault(plan, shape_of(batch))
            result = run_batch(batch, size)
            self._add_all(self.hoard.after_batch())
            return result

        plan.run_batch = inspected

    def _intercept(self, place: Place) -> None:
        call, role = place.call, place.op._role
        live: Any = place.live
        is_watched = not (place.branches or place.gathered or isinstance(place.live, Member) or role == "epoch")

        def inspected(data: Any) -> Any:
            self.latest, where = place, place.plan.context
            if role == "step" or (is_watched and place.number == 0):
                self.watch.begin_batch(data, self.parameters)
            with contextlib.ExitStack() as stack:
                if is_watched:
                    stack.enter_context(self.watch.over(_name(place)))
                elif role == "backward" and isinstance(data, Tensor):
                    self._look_at_loss(data, place)
                    self.in_graph.update(node.variable for node in graph_of([data]) if hasattr(node, "variable"))
                    for handle in self.watch.tracer.watch_backward(data):
                        stack.enter_context(handle)
                result = call(data)
            if result is not SKIP or role != "accumulator":
                self.gave.setdefault(place, "" if result is data and role != "step" else shape_of(result))
            if role == "backward" or (role == "optimize" and not live._updates[0].backwards):
                self._look_at_gradients(live._updates[0])
            elif role == "step" or (where._run.diverged and result is SKIP):
                for loss in tensors(getattr(result, "loss", None) if role == "step" else data):
                    self._look_at_loss(loss, place)
            return result

        place.call = inspected
        if role == "accumulator":
            end_pass = live._end_pass

            def emitting() -> Any:
                self.latest = place
                self.gave.setdefault(place, shape_of(result := end_pass()))
                return result

            live._end_pass = emitting

    def _look_at_loss(self, loss: Tensor, place: Place) -> None:
        if place.plan.context.size and not is_finite(loss):
            self._add(self.watch.tracer.blame_value(loss, _name(place.source or place)))

    def _look_at_gradients(self, update: Update) -> None:
        if update.plan.context.size:
            self.optimizers.update((optimize.optimizer, optimize._at) for optimize in update.optimizes)
        gradients = {p: p.grad for p in (*self.parameters, *update.parameters()) if p.grad is not None}
        self.with_gradient.update(gradients)
        if update.scaler is not None and update.scaler.is_enabled():
            return  # a scaler overflows on purpose, to find its factor
        if broken := [self.parameters.get(p, "a parameter") for p, grad in gradients.items() if not is_finite(grad)]:
            self._add(self.watch.tracer.blame_gradient(listing(map(repr, broken))))

    def _judge_parameters(self) -> None:
        if not any(each.epoch.train for each in self.trial.passes):
            return  # it only looks at gradients, as for saliency
        changed = self.memento.changed
        ops: list[Any] = [place.op for place in self.trial.places if place.op._role == "optimize"]
        # Any other optimizer counts if it has moved a parameter: the user's own operator then steps it.
        others = (found for found in self.memento.objects if isinstance(found, torch.optim.Optimizer))
        stepped = [*(op.optimizer for op in ops), *(each for each in others if any(map(changed, parameters_of(each))))]
        held = {parameter for optimizer in stepped for parameter in parameters_of(optimizer)}
        left_out = {p for p in self.in_graph | self.with_gradient if p not in held and not changed(p)}
        if not ops and any(kind == "chain" for kind, _ in self.findings):
            return  # the missing Optimize has been named already
        self._add_all(holdings.untrained(self.parameters, self.optimizers, self.with_gradient, left_out))

    def _explain(self, error: Exception) -> None:
        part = "the run"
        causes: list[Finding] = []
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("torchpipe: in ")]
        if notes:
            part = notes[0].removeprefix("torchpipe: in ")
        if self.watch.failed is not None and self.watch.failed[0] is error:
            _, part, causes = self.watch.failed
        sample = None if self.latest is None else self.latest.plan.context.sample
        if not causes and "Double" in str(error) and any(t.dtype == torch.float64 for t in tensors(sample)):
            causes = [calls.float64(part, f"It works on the batch {shape_of(sample)}")]
        if not causes and not _is_explained(error, {kind for kind, _ in self.findings}):
            causes = [_unexplained(part, error)]
        self._add_all(causes)

    def _shapes(self) -> list[tuple[str, str]]:
        rows = []
        for place in self.trial.places:
            if isinstance(place.live, Pass) and (plan := place.live.plan) in self.batches:
                rows.append((f"batch of {plan.context.name!r}", self.batches[plan]))
            elif place in self.gave or (place.branches and any(inner in self.gave for inner in place.inside())):
                rows.append((indented(place), self.gave.get(place, "")))
        return rows


def _name(place: Place) -> str:
    return f"{label_of(place.op)} in {place.plan.context.name!r}" if place.plan.context.name else label_of(place.op)


def _unexplained(part: str, error: Exception) -> Finding:
    message = " ".join(str(error).split())
    problem, _, repair = message.partition(". ")
    if isinstance(error, PipelineError) and repair:  # ours name the cause, and then the repair
        return Finding("error", part, f"{problem}.", repair)
    problem = f"It raises {type(error).__name__}: {message.rstrip('.')}."
    return Finding("error", part, problem, "Compare the shapes that it gets; report.error has the traceback.")


def _is_explained(error: Exception, kinds: set[str]) -> bool:
    """Whether an exception only follows from a finding, and so would be a second word for the same mistake."""
    symptoms = {
        "foreign-optimizer": ("got a gradient",),
        "no-gradient": ("got a gradient",),
        "leak": ("through the graph a second time",),
        "broadcast": ("size",),
        "batch-dimension": ("shape", "size", "input", "imension"),
    }
    return type(error) is Diagnosed or any(word in str(error) for kind in kinds for word in symptoms.get(kind, ()))


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Run compiled modules as they were written. Asking for that would import the compiler, so only if it is there."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
        yield
