"""The optimizer's step, with its scaler or its closure."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from torchpipe.core.errors import PipelineError, whole_number
from torchpipe.core.operation import SKIP, spell
from torchpipe.core.update import Member, Update, parameters_of
from torchpipe.pytorch.gradients import checked_scaler

if TYPE_CHECKING:
    from torchpipe.core.plan import Place


class Optimize(Member):
    """Step the optimizer, once per window of ``accumulate`` micro-batches.

    Args:
        optimizer: The optimizer.
        accumulate: How many micro-batches make one update. Each counts by its size, and a short last window is stepped
            when the pass ends.
        closure: True gives ``step`` a closure that runs the chain's own ZeroGrad, Step, Backward and ClipGrad again,
            without side branches. LBFGS gets that unasked. A function is passed on as it is.
        scaler: A ``torch.amp.GradScaler`` for the whole update.
        args: Passed to ``optimizer.step``, as are ``kwargs``.
    """

    _role = "optimize"

    def __init__(
        self,
        optimizer: Optimizer,
        accumulate: int = 1,
        closure: Callable[[], Any] | bool | None = None,
        scaler: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise PipelineError(f"Optimize needs an optimizer, such as torch.optim.AdamW(...), not {spell(optimizer)}.")
        self.optimizer = optimizer
        self.accumulate = whole_number("accumulate", accumulate)
        self.closure = closure
        self.scaler = checked_scaler("Optimize", scaler)
        self.args, self.kwargs = args, kwargs
        self._brings_gradients = callable(closure)

    def _start(self) -> None:
        super()._start()
        self._checked = self._brings_gradients
        self._replay: Replay | None = None
        self._fused: Callable[[], bool] | None = None  # from compile=True: steps if it can, and says whether it did

    def _linked(self) -> None:
        update = self._updates[0]
        is_lbfgs = isinstance(self.optimizer, torch.optim.LBFGS)
        if not (self.closure or (is_lbfgs and self.closure is None)):
            # An operator between the two might skip on one rank only, and the weights would part.
            between = self._at.plan.places[update.last : self._at.number]
            self._meets = not all(isinstance(place.live, Member) for place in between)
            return
        if update.scaler is not None or update.owns_scaler:
            raise PipelineError(
                f"{self._at} steps with a closure, which a GradScaler cannot do. "
                'Drop the scaler; precision="bf16" needs none.'
            )
        if update.accumulate > 1:
            raise PipelineError(
                f"{self._at} steps with a closure, which runs one batch again and so cannot accumulate. "
                "Drop accumulate and use a larger batch."
            )
        if not self._brings_gradients:
            self._replay = Replay(update, self._at, reuses_first=is_lbfgs)

    def _bind(self) -> None:
        if self._brings_gradients and self._at.plan.team is not None:
            raise PipelineError(
                f"The closure of {self._at} makes gradients that no other process hears of. Write closure=True."
            )

    def forward(self, data: Any) -> Any:
        update = self._updates[0]
        if not update.backwards and not update.enter(self._at):
            return SKIP
        if not update.due:
            return data
        if self._meets and self._at.plan.in_batch and not self._at.all_here():
            return SKIP
        update.finish_gradients()
        if not self._checked:
            self._check_gradients()
        run = self._at.plan.context._run
        if self._step(update):
            update.stepped.append(self)
            run.updates[self.optimizer] += 1
        else:
            run.skipped += 1
        if update.scaler_waits and update.updates_scaler and self is update.optimizes[-1]:
            update.update_scaler()
        return data

    def _check_gradients(self) -> None:
        if all(parameter.grad is None for parameter in parameters_of(self.optimizer)):
            raise PipelineError(
                f"None of the parameters of {self!r} got a gradient. The optimizer usually holds another model's "
                "parameters: build it from the module that this chain runs, after any copying or replacing of layers."
            )
        self._checked = True

    def _step(self, update: Update) -> bool:
        """Step, and say whether the weights really moved."""
        if update.scaler is not None and update.scaler.is_enabled():
            update.scaler_waits = True
            return self._scaled_step(update.scaler)
        closure: Any = self._replay.closure() if self._replay else self.closure
        if closure or self._fused is None or not self._fused():
            self.optimizer.step(*([closure] if closure else []), *self.args, **self.kwargs)
        return True

    def _scaled_step(self, scaler: Any) -> bool:
        overflows = []
        was_blank = not self.optimizer.state
        # A scaler skips an ordinary optimizer's step, and hands a fused one its `found_inf` flag instead.
        with self.optimizer.register_step_post_hook(lambda o, *_: overflows.append(getattr(o, "found_inf", None))):
            scaler.step(self.optimizer, *self.args, **self.kwargs)
        # Reading the flag is the one host sync of an update with a scaler.
        stepped = bool(overflows) and not (overflows[0] is not None and overflows[0].item())
        if was_blank and not stepped:
            self.optimizer.state.clear()  # fused SGD has made its momentum buffers, and left them uninitialised
        return stepped

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._at.plan.context._run.updates[self.optimizer]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at.plan.context._run.updates[self.optimizer] = state["updates"]


class Replay:
    """Makes closures: runs again the places that lead from the Step to each Backward of an update."""

    def __init__(self, update: Update, optimize: "Place", reuses_first: bool) -> None:
        self.update, self.optimize, self.reuses_first = update, optimize, reuses_first
        self.inputs: dict[Place, Any] = {}
        self.paths: list[list[Place]] = []
        for backward in update.backwards:
            path = list(backward._at.upstream())[::-1]
            starts = [i for i, place in enumerate(path) if any(inner.op._role == "step" for inner in place.inside())]
            if not starts:
                raise PipelineError(f"{optimize} needs a closure, and this chain has no Step to run again. Add one.")
            self.paths.append(path[starts[0] :])
            self._remember_input(path[starts[0]])
            self._remember_input(backward._at)

    def _remember_input(self, place: "Place") -> None:
        call = place.call

        def remembering(data: Any) -> Any:
            self.inputs[place] = data
            return call(data)

        place.call = remembering

    def closure(self) -> Callable[[], Any]:
        """The closure for this batch."""
        inputs, self.inputs = self.inputs, {}
        at_hand = [[inputs.pop(backward._at) for backward in self.update.backwards]] if self.reuses_first else []
        return lambda: self._total(at_hand.pop() if at_hand else self._run(inputs))

    def _run(self, inputs: "dict[Place, Any]") -> list[Any]:
        update = self.update
        where = update.plan.context
        where._replaying, update.complete = True, False
        outputs: dict[Place, Any] = {}
        try:
            with torch.enable_grad():
                for zero in update.zeros:
                    zero.forward(None)
                for backward, path in zip(update.backwards, self.paths):
                    value = inputs[path[0]]
                    for place in path:
                        value = outputs[place] = outputs[place] if place in outputs else place.call(value)
                    update.differentiate(backward, value)
            for member in update.members:
                if member._role == "gradient" and not member._only_looks and member._at.number < self.optimize.number:
                    member.forward(None)
        finally:
            where._replaying, self.inputs = False, {}
        return [outputs[path[-1]] for path in self.paths]

    def _total(self, losses: list[Any]) -> Any:
        update = self.update
        team = update.plan.team
        if team is None:
            return sum(losses[1:], losses[0]).detach()
        # A line search must see the same loss on every rank.
        pairs = zip(update.backwards, losses) if update.plan.context.size else ()
        share = sum(float(loss.detach()) / update.divisor(backward) for backward, loss in pairs) / team.size
        return torch.tensor(team.total(self.optimize, share), dtype=losses[0].dtype).squeeze()


class UpdateGradScaler(Member):
    """Let a ``torch.amp.GradScaler`` adapt, once per update. Without one, that happens after its last Optimize."""

    _role = "scaler"

    def __init__(self, scaler: Any) -> None:
        if checked_scaler("UpdateGradScaler", scaler) is None:
            raise PipelineError("UpdateGradScaler needs a torch.amp.GradScaler. Without one, leave it out.")
        self.scaler = scaler

    def forward(self, data: Any) -> Any:
        for update in self._at.plan.updates:
            if update.scaler is self.scaler:
                update.update_scaler()
        return data
