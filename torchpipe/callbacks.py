"""Operators that record, save and stop. All of them pass their input on."""

import copy
import math
import os
import shutil
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core import ranks
from torchpipe.core.context import context
from torchpipe.core.errors import PipelineError, one_of, warn, whole_number
from torchpipe.core.files import PathLike, atomic, remove
from torchpipe.core.logbook import KINDS, one_number
from torchpipe.core.modules import load_plain_weights, plain_weights
from torchpipe.core.nested import leaves, map_tensors
from torchpipe.core.operation import SKIP, Placed, spell
from torchpipe.core.state import is_sharded
from torchpipe.loggers import Logger, TensorBoard
from torchpipe.loggers.base import Guarded

__all__ = ["EarlyStop", "Log", "Save", "StopAfter", "StopOnNan", "Unfreeze"]


class _Callback(Placed):
    """Its running state is the attributes that ``_blank`` names."""

    _passes_input = True

    def _blank(self) -> dict[str, Any]:
        return {}

    def _start(self) -> None:
        vars(self).update(self._blank())
        self._meets = getattr(self, "mode", None) is not None and not self._at.gathered

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): getattr(self, name) for name in self._blank()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name.lstrip("_")] for name in self._blank()})


class Log(Placed):
    """Record a value as ``<epoch name>/<name>``, for the History and the Loop's loggers.

    Write ``Log(name)``, or ``Log(writer, name)`` to send it to a SummaryWriter too, under ``name`` exactly. A number is
    a scalar, a larger tensor a histogram and a string text. A mapping logs each key under ``name/key``.

    Args:
        kind: ``"image"``, ``"figure"``, ``"audio"``, ``"histogram"``, ``"text"`` or ``"scalar"``, to say otherwise.
    """

    _role = "log"
    _passes_input = True
    _recorded = False

    def __init__(self, writer: Any = None, name: str | None = None, *, kind: str | None = None) -> None:
        if name is None:
            writer, name = None, writer
        if not isinstance(name, str) or not name or not (writer is None or hasattr(writer, "add_scalar")):
            raise PipelineError('Log needs a name, after the SummaryWriter if any: Log("loss") or Log(writer, "loss").')
        self.writer, self.name, self.kind = writer, name, one_of("kind", kind, *KINDS)

    def _start(self) -> None:
        logger: Logger | None = None if self.writer is None or ranks.rank() else TensorBoard(self.writer)
        self._reader = None if logger is None else Guarded(logger).record

    def forward(self, data: Any) -> Any:
        where = context()
        where._run.logbook.add(where, self.name, data, self.kind, self._reader)
        return data

    def __deepcopy__(self, memo: dict[int, Any]) -> "Log":
        return copy.copy(self)  # a writer is an open file, which copies share


def _beats(value: float, best: float | None, mode: str, delta: float = 0.0) -> bool:
    if best is None:
        return not math.isnan(value)
    return value < best - delta if mode == "min" else value > best + delta


def _module(owner: str, module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise PipelineError(f"{owner} needs a module, not {spell(module)}. Wrap several in a torch.nn.ModuleDict.")
    return module


def _copy_of_weights(module: nn.Module) -> dict[str, Any]:
    weights: dict[str, Any] = plain_weights(module)
    return dict(map_tensors(lambda t: t.clone() if is_sharded(t) else t.to("cpu", copy=True), weights))


class EarlyStop(_Callback):
    """Stop at the ``patience``-th value in a row that does not beat the best by more than ``delta``.

    Args:
        patience: How many such values end the run.
        mode: ``"min"`` or ``"max"``, whichever is better. NaN is never best.
        delta: The least gain that counts.
        restore: A module that gets its best weights back at any normal end of the run.
    """

    def __init__(self, patience: int, mode: str = "min", delta: float = 0.0, restore: nn.Module | None = None) -> None:
        self.patience, self.mode = whole_number("patience", patience), one_of("mode", mode, "min", "max")
        if delta < 0:
            raise PipelineError(f"EarlyStop's delta is the least gain that counts, in either mode. Write {-delta}.")
        self.delta = delta
        self.restore = None if restore is None else _module("EarlyStop(restore=...)", restore)
        self._last_weights: dict[str, Any] | None = None

    def _blank(self) -> dict[str, Any]:
        return {"_best": None, "_misses": 0, "_previous": None, "_only_worse": True, "_best_weights": None}

    _best: float | None
    _previous: float | None
    _misses: int
    _only_worse: bool
    _best_weights: dict[str, Any] | None

    def forward(self, data: Any) -> Any:
        value = self._at.agreed(one_number("EarlyStop", data))
        if value is None:
            return SKIP
        if self._previous is not None:
            self._only_worse &= _beats(self._previous, value, self.mode)
        self._previous = value
        if _beats(value, self._best, self.mode, self.delta):
            self._best, self._misses = value, 0
            if self.restore is not None:
                self._best_weights = _copy_of_weights(self.restore)
            return data
        self._misses += 1
        if self._misses >= self.patience:
            best = "none was a number" if self._best is None else f"the best was {self._best:.6g}"
            context().stop(f"EarlyStop: no gain in {self._misses} values; {best}")
        if self._misses == self.patience > 1 and self._only_worse:
            other = "max" if self.mode == "min" else "min"
            warn(
                f"The first value of {self!r} was its best, and each later one was worse. Did you mean mode={other!r}?"
            )
        return data

    def _end_run(self) -> None:
        if self.restore is not None and self._best_weights is not None:
            self._last_weights = _copy_of_weights(self.restore)
            load_plain_weights(self.restore, self._best_weights)

    def _reopen_run(self) -> bool:
        weights, self._last_weights = self._last_weights, None
        if self.restore is not None and weights is not None:
            load_plain_weights(self.restore, weights)
        return weights is not None


class Save(_Callback):
    """Write a module's plain state dict to ``path`` on each new best value, atomically.

    Args:
        module: The module. Its keys carry no DDP or compile prefixes.
        path: The file, which always holds the latest weights written.
        mode: ``"min"`` or ``"max"``, whichever is better. None writes on every value.
        keep: How many files to keep. The earlier ones lie beside ``path``, as ``best-0003.pt`` for the third value.
    """

    def __init__(self, module: nn.Module, path: PathLike, mode: str | None = "min", keep: int = 1) -> None:
        self.module, self.path = _module("Save", module), Path(path)
        self.mode, self.keep = one_of("mode", mode, "min", "max", None), whole_number("keep", keep)
        if self.path.is_dir():
            raise PipelineError(
                f"Save needs a file name, and {self.path} is a folder. Write {str(self.path / 'best.pt')!r}."
            )

    def _blank(self) -> dict[str, Any]:
        return {"_best": None, "_seen": 0, "_written_at": ()}

    _best: float | None
    _seen: int
    _written_at: tuple[int, ...]

    def forward(self, data: Any) -> Any:
        self._seen += 1
        if self.mode is not None:
            value = self._at.agreed(one_number("Save", data))
            if value is None:
                return SKIP
            if not _beats(value, self._best, self.mode):
                return data
            self._best = value
        # Joining a sharded tensor takes all ranks, although only one writes.
        weights = map_tensors(lambda t: (t.full_tensor() if is_sharded(t) else t).cpu(), plain_weights(self.module))  # type: ignore[attr-defined]
        if ranks.rank() == 0 and not context().trial:
            self._write(weights)
        self._written_at = (*self._written_at, self._seen)[-self.keep :]
        return data

    def _numbered(self, seen: int) -> Path:
        return self.path.with_name(f"{self.path.stem}-{seen:04d}{self.path.suffix}")

    def _write(self, weights: dict[str, Any]) -> None:
        # After a restart the earlier file may be there already, and `path` newer than it.
        earlier = self._numbered(self._written_at[-1]) if self.keep > 1 and self._written_at else None
        if earlier is not None and self.path.exists() and not earlier.exists():
            with atomic(earlier) as temporary:
                shutil.copyfile(self.path, temporary)
        with atomic(self.path) as temporary:
            torch.save(weights, os.fspath(temporary))
        if self.keep > 1 and len(self._written_at) == self.keep:
            remove(self._numbered(self._written_at[0]))


class StopAfter(Placed):
    """Stop at the first value that arrives after the run has gone on for ``seconds``, counting across restarts."""

    _passes_input = True
    _recorded = False

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not self.seconds >= 0:
            raise PipelineError(f"StopAfter needs a time that is not negative, not {seconds!r}.")

    def forward(self, data: Any) -> Any:
        where = context()
        if where._run.seconds() >= self.seconds:
            where.stop(f"StopAfter: {self.seconds:g} seconds have passed")
        return data


class StopOnNan(Placed):
    """On a NaN or an infinity anywhere in the input, return SKIP and end the run without a checkpoint.

    Before Backward, it keeps the value away from the weights. It reads each value, and so waits for the device.
    """

    _passes_input = True
    _recorded = False

    def forward(self, data: Any) -> Any:
        where = context()
        if where.size == 0 or all(map(_is_finite, leaves(data))):
            return data
        where._run.diverged = True
        where.stop(f"StopOnNan: a value is not finite at step {where.step} (epoch {where.epoch}, batch {where.batch})")
        return SKIP


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not hasattr(value, "__float__") or bool(torch.as_tensor(value, dtype=torch.float64).isfinite().all())


class Unfreeze(_Callback):
    """Let ``n`` values pass, and at the next one make all of a module's parameters trainable.

    The optimizer must already hold them; it passes over them while they are frozen.
    """

    def __init__(self, module: nn.Module, n: int = 0) -> None:
        self.module, self.n = _module("Unfreeze", module), whole_number("Unfreeze's n", n, least=0)

    def _blank(self) -> dict[str, Any]:
        return {"_seen": 0}

    _seen: int

    def forward(self, data: Any) -> Any:
        if self._seen == self.n:
            for parameter in self.module.parameters():
                parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        self._seen += 1
        return data
