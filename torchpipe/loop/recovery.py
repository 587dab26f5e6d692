"""What becomes of a pass that breaks off in the middle of a batch."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchpipe.core.context import Run
from torchpipe.core.held_objects import objects_of
from torchpipe.core.metrics_buffer import Record
from torchpipe.core.node import Role
from torchpipe.core.protocols import Call
from torchpipe.loop.batch_loop import PassSignals
from torchpipe.loop.epoch_node import EpochNode
from torchpipe.utils.codec import decode, encode
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import parameters_of
from torchpipe.utils.rng_state import is_generator, set_state_of, state_of
from torchpipe.utils.state_dicts import has_state


class Recovery:
    """Evaluation goes back to where it began, with nothing counted or logged twice. Training has changed weights.

    Attributes:
        broken: The training pass that broke off so.
    """

    def __init__(self, run: Run, signals: PassSignals) -> None:
        self._run = run
        self._signals = signals
        self.forget()
        run.metrics_buffer.listeners.append(self._count)

    def watch(self, epoch: EpochNode) -> None:
        """Call it once, when the place has started."""
        epoch.wrappers.append(lambda call: functools.partial(self._run_pass, epoch, call))

    def forget(self) -> None:
        self.broken: EpochNode | None = None
        self._logged: collections.Counter[str] = collections.Counter()
        self._evaluated = self._evaluations = 0
        self._states: list[tuple[Any, Any]] = []
        self._run.metrics_buffer.repeats.clear()

    def _count(self, record: Record) -> None:
        self._logged[record.name] += 1

    def _run_pass(self, epoch: EpochNode, call: Call, data: Any) -> Any:
        self._signals.phase = "resting"
        trains = epoch.op.train or epoch.plan.trains
        if not trains:
            self._note_start(epoch)
        try:
            summary = call(data)
        except BaseException:
            if self._signals.is_working and trains:
                self.broken = epoch
            elif self._signals.is_working:
                self._start_over(epoch)
            raise
        self.forget()
        return summary

    def _note_start(self, epoch: EpochNode) -> None:
        metrics_buffer = self._run.metrics_buffer
        metrics_buffer.flush()
        self._logged = metrics_buffer.repeats.copy()
        self._evaluated, self._evaluations = self._run.evaluated, self._run.evaluations
        self._states = []
        numbered = {parameter: number for number, parameter in enumerate(self._parameters())}
        for holder in _holders(epoch):
            state = state_of(holder) if is_generator(holder) else holder.state_dict()
            with contextlib.suppress(CheckpointError):  # a run without a folder may hold anything
                self._states.append((holder, encode(state, "", Tensor.clone, numbered)))

    def _start_over(self, epoch: EpochNode) -> None:
        self._run.evaluated, self._run.evaluations = self._evaluated, self._evaluations
        epoch.abandon()
        self._run.metrics_buffer.repeats = self._logged.copy()
        for holder, stored in self._states:
            state = decode(stored, numbered=self._parameters())
            if is_generator(holder):
                set_state_of(holder, state)
            elif state is not None:
                with contextlib.suppress(CheckpointError):  # a one-shot iterator cannot go back
                    holder.load_state_dict(state)

    def _parameters(self) -> list[Tensor]:
        return parameters_of(*self._run.modules)

    def state_dict(self) -> dict[str, Any]:
        return {"repeats": self._run.metrics_buffer.repeats}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.forget()
        if state is not None:
            self._run.metrics_buffer.repeats.update(state["repeats"])


def _holders(epoch: EpochNode) -> Iterator[Any]:
    """Whatever the pass may change. Evaluation changes no module or optimizer, and those are large."""
    yield epoch
    for node in epoch.plan.nodes:
        is_blank = node.role is Role.ACCUMULATOR and not epoch.plan.scope.batch
        if (node.traits.keeps_state or has_state(node.op)) and not is_blank and not isinstance(node.op, nn.Module):
            yield node
        for held in objects_of(node).values():
            if not isinstance(held, nn.Module) and not hasattr(held, "param_groups"):
                yield held
