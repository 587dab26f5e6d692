"""Keeping a gradient that is not finite away from the weights, the buffers, the averages and all files."""

import collections
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchpipe.core.context import Scope
from torchpipe.core.journal import Journal
from torchpipe.core.saved_buffers import SavedBuffers
from torchpipe.core.update import Update
from torchpipe.utils.errors import NonFiniteError
from torchpipe.utils.gradients import gradients_of, local_values, parameters_of, read_norm, total_norm

MOST_KEPT_BYTES = 64 << 20  # of the batches whose verdict the host has not read


class FiniteGuard:
    """Checks the norm of each gradient before its optimizer steps.

    Where reading the norm would be a host sync and the optimizer takes a ``found_inf`` flag, the verdict stays on the
    device. The flag stays set, so that it holds all later steps back too, until ``verify`` reads it.

    Attributes:
        hold: The flag that the latest step was given, while the host has not read it.
    """

    def __init__(self, scope: Scope, updates: list[Update], modules: Callable[[], list[nn.Module]]) -> None:
        self.is_on = not scope.run.trial
        self.reads_at_once = False
        self.hold: Tensor | None = None
        self._scope = scope
        self._updates = updates
        self._modules = modules
        self._found_inf: Tensor | None = None
        self._held: Tensor | None = None  # how many steps the flag has held back
        self._unread: collections.deque[Journal] = collections.deque()
        self._finite_at_start: dict[Tensor, str] | None = None
        self.forget_buffers()

    def forget_buffers(self) -> None:
        """Other code is about to run, and may change the modules."""
        self._buffers: SavedBuffers | None = None
        self._are_buffers_saved = False

    def begin_batch(self) -> None:
        if self._finite_at_start is None:
            self._finite_at_start = {}
            if self._scope.run.files is not None:
                state = self._state()
                self._finite_at_start = {each: state[each] for each in state if not _is_spoiled(each, state[each])}
        if not self._are_buffers_saved:
            self._save_buffers()
        self._are_buffers_saved = False

    def end_batch(self) -> None:
        """With a queue, the copy for the next batch joins this batch's CUDA graph."""
        if self._scope.queue is not None and self.hold is not None:
            self._save_buffers()
            self._are_buffers_saved = True

    def _save_buffers(self) -> None:
        if self._buffers is None:
            self._buffers = SavedBuffers(self._modules())
            self._buffers.save()
        elif self._buffers.slots and not any(update.accumulation.is_open for update in self._updates):
            self._buffers.save(self._scope, self.hold)

    def restore_buffers(self, only_non_finite: bool = False) -> None:
        """Undo what the present update's forward passes have written."""
        self._scope.flush()
        if self._buffers is not None:
            self._buffers.restore(only_non_finite)

    def check(self, update: Update, optimizers: list[Optimizer], can_hold_back: bool) -> Tensor | None:
        """Raise NonFiniteError unless the gradients are finite. Or return the ``found_inf`` flag for the optimizer."""
        if not self.is_on or (update.known_norm is not None and math.isfinite(update.known_norm)):
            return None
        if not (gradients := gradients_of(parameters_of(*optimizers))) or gradients[0].is_meta:
            return None
        if can_hold_back and not self.reads_at_once:
            return self._check_on_device(update, gradients)
        if self._unread:
            self.verify()
        if not math.isfinite(read_norm(gradients)):
            raise self._failure(update.journal)
        return None

    def _check_on_device(self, update: Update, gradients: list[Tensor]) -> Tensor:
        if self._found_inf is None or self._held is None or self._found_inf.device != self._scope.device:
            self._found_inf = torch.zeros((), dtype=torch.float32, device=self._scope.device)
            self._held = torch.zeros_like(self._found_inf)
        self._scope.launch(_check_norm, gradients, self._found_inf, self._held)
        earlier = self._unread[-1].bytes_so_far if self._unread else 0
        self._unread.append(latest := update.journal)
        latest.bytes_so_far = earlier + latest.nbytes()
        if latest.bytes_so_far // MOST_KEPT_BYTES > earlier // MOST_KEPT_BYTES:
            for journal in list(self._unread)[:-1]:
                journal.drop_inputs()
        self.hold = self._found_inf
        return self._found_inf

    def has_failed(self) -> bool:
        """Read the verdicts that wait on the device. This is a host sync, if there are any."""
        if self._unread and self._held is not None:
            self._scope.flush()
            if not self._held.item():
                self._unread.clear()
        return bool(self._unread)

    def verify(self) -> None:
        """Raise NonFiniteError if a step has been held back."""
        if self.has_failed() and self._found_inf is not None and self._held is not None:
            held = list(self._unread)[-int(self._held.item()) :]
            self._unread.clear()
            self._found_inf.zero_()
            self._held.zero_()
            self._scope.run.updates.subtract(optimizer for journal in set(held) for optimizer in journal.stepped)
            raise self._failure(held[0], is_late=True)

    def _failure(self, journal: Journal, is_late: bool = False) -> NonFiniteError:
        self.restore_buffers()
        for update in self._updates:
            update.drop_gradients()
        self.hold = None
        error = NonFiniteError(f"Update {journal.number} ({journal.describe()}) has a gradient that is not finite.")
        error.journal, error.is_late = journal, is_late
        return error

    def spoiled_state(self) -> str | None:
        """The name of a weight or buffer that training has made non-finite, which a finite gradient can do too."""
        self.verify()
        return next((name for each, name in (self._finite_at_start or {}).items() if _is_spoiled(each, name)), None)

    def _state(self) -> dict[Tensor, str]:
        trained = {parameter for update in self._updates for parameter in update.parameters()}
        named: list[tuple[str, Tensor]] = []
        for module in self._modules():
            named += [pair for pair in module.named_parameters() if pair[1] in trained and pair[1].requires_grad]
            named += module.named_buffers()
        return {each: name for name, each in named if _has_values(each)}


def _has_values(tensor: Tensor) -> bool:
    is_readable = not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout is torch.strided
    return is_readable and tensor.is_floating_point() and tensor.itemsize > 1


def _is_spoiled(tensor: Tensor, name: str) -> bool:
    """A buffer that is no running statistic may well be infinite, as a mask or a minimum so far is."""
    (values,) = local_values([tensor.detach()])
    extremes = torch.stack(values.aminmax()) if values.numel() else values
    may_be_infinite = not isinstance(tensor, nn.Parameter) and "running_" not in name
    return bool(extremes.isnan().any() if may_be_infinite else not extremes.isfinite().all())


@torch.no_grad()
def _check_norm(gradients: Iterable[Tensor], found_inf: Tensor, held: Tensor) -> None:
    found_inf.masked_fill_(~(total_norm(list(gradients)) < math.inf).to(found_inf.device), 1)
    held.add_(found_inf)
