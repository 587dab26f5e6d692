"""Operators that record, save and stop. All of them pass their input on."""

import copy
import functools
import math
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchpipe.core.context import context, current
from torchpipe.core.directions import Directions, direction_of, of_entry, under_name
from torchpipe.core.metrics_buffer import KINDS, Kind, Listener, one_number
from torchpipe.core.node import SKIP, CopiedNode, Node, StatelessNode
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.stateful import Stateful, StatefulNode
from torchpipe.loggers import TensorBoard
from torchpipe.loggers.base import GuardedLogger
from torchpipe.storage import weight_files
from torchpipe.storage.files import PathLike
from torchpipe.storage.kept_weights import KeptWeights
from torchpipe.storage.remote import mirror_of, url_of
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, one_of, warn, whole_number
from torchpipe.utils.modules import copy_of_weights, load_plain_weights, overlap, parameters_of, plain_weights
from torchpipe.utils.nested import leaves, map_tensors
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.user_code import is_built_in

Mode = Literal["auto", "min", "max"]


class _CallbackNode(StatefulNode[Stateful]):
    """Knows what a built-in callback does, so as to save messages and to refuse it where it would be wrong.

    Args:
        op: The callback.
        watches: It calls ``mean_over_ranks``.
        needs_all_ranks: It changes or gathers the model, which all processes must do alike.
    """

    saves_all = False

    def __init__(self, op: Stateful, *, watches: bool, needs_all_ranks: bool) -> None:
        super().__init__(op)
        self.watches = self.follows_series = watches
        self.needs_all_ranks = needs_all_ranks
        self.passes_input = is_built_in(type(op).forward)

    def check(self) -> None:
        self.uses_collectives = (self.watches or self.runs_users_code) and not self.is_reduced
        self.needs_all_ranks = self.needs_all_ranks or (self.watches and not self.is_reduced)

    def directions(self, incoming: Directions) -> Directions:
        self._direction = direction_of(incoming)
        if self._direction is None and getattr(self.op, "mode", None) == "auto":
            repair = 'Write mode="max" or mode="min".'
            raise PipelineError(f"{self} cannot tell whether a higher value is better.", repair)
        if self.live is not self.op:
            self._set_mode()
        return super().directions(incoming)

    def start(self) -> None:
        super().start()
        self._set_mode()

    def _set_mode(self) -> None:
        if getattr(self.op, "mode", None) == "auto":
            vars(self.live)["mode"] = self.given["mode"] = self._direction


class Log(Operation):
    """Record a value as ``<epoch name>/<name>``, for the History and the Loop's loggers.

    Write ``Log(name)``, or ``Log(writer, name)`` to send it to a SummaryWriter too, under ``name`` exactly. A number is
    a scalar, a larger tensor a histogram, and a string or a list of them text. A mapping logs each key under
    ``name/key``.

    Args:
        kind: ``"image"``, ``"figure"``, ``"audio"``, ``"histogram"``, ``"text"`` or ``"scalar"``, to say otherwise.

    Example::

        chain = step ** tp.Select("loss") ** tp.Log("each batch") ** tp.Mean() ** tp.Log("each pass")
    """

    __node__: "LogNode"

    def __init__(self, writer: Any = None, name: str | None = None, *, kind: Kind | None = None) -> None:
        if name is None:
            writer, name = None, writer
        if not isinstance(name, str) or not name or not (writer is None or hasattr(writer, "add_scalar")):
            raise PipelineError('Log needs a name, after the SummaryWriter if any: Log("loss") or Log(writer, "loss").')
        self.writer = writer
        self.name = name
        self.kind = one_of("kind", kind, *KINDS)

    def forward(self, data: Any) -> Any:
        node = self.__node__
        (current.get() or node.scope).record(self.name, data, self.kind, node.writer)
        return data

    def __deepcopy__(self, memo: dict[int, Any]) -> "Log":
        return copy.copy(self)  # a writer is an open file, which copies share

    def __make_node__(self) -> Node[Any]:
        return LogNode(self)


class LogNode(CopiedNode[Log]):
    recorded = False

    def __init__(self, op: Log) -> None:
        super().__init__(op)
        self.passes_input = is_built_in(type(op).forward)
        self.writer: Listener | None = None

    def directions(self, incoming: Directions) -> Directions:
        logged = under_name(incoming, self.op.name)
        self.scope.directions |= logged
        self.scope.run.directions |= under_name(logged, self.scope.name)
        return super().directions(incoming or of_entry({}, self.op.name))

    def start(self) -> None:
        super().start()
        if self.op.writer is not None and self.scope.rank == 0:
            self.writer = GuardedLogger(TensorBoard(self.op.writer)).record


def _beats(value: float, best: float | None, mode: Mode, delta: float = 0.0) -> bool:
    if best is None:
        return not math.isnan(value)
    return value < best - delta if mode == "min" else value > best + delta


def _delta(owner: str, delta: float) -> float:
    if not delta >= 0:
        repair = "Write 0 to count any gain." if math.isnan(delta) else f"Write {-delta}."
        raise PipelineError(f"{owner}'s delta is the least gain that counts, in either mode.", repair)
    return delta


def _module(owner: str, module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise PipelineError(
            f"{owner} needs a module, not {short_repr(module)}.", "Wrap several in a torch.nn.ModuleDict."
        )
    return module


class OnBest(Stateful):
    """Give ``op`` each value that is a new best, and pass the input on. A value is the best once ``op`` has succeeded.

    Args:
        op: The branch. For one that writes a file, write ``OnBest(OnMain(write))``.
        mode: As for :class:`EarlyStop`.
        delta: The least gain that counts.
    """

    _best: float | None = None

    def __init__(self, op: Operand, mode: Mode = "auto", delta: float = 0.0) -> None:
        self.op = as_operator(op)
        self.mode = one_of("mode", mode, "auto", "min", "max")
        self.delta = _delta("OnBest", delta)

    def forward(self, data: Any) -> Any:
        value = context().mean_over_ranks(one_number("OnBest", data))
        if value is None:
            return SKIP
        if _beats(value, self._best, self.mode, self.delta):
            self.op(data)
            self._best = value
        return data

    def __make_node__(self) -> Node[Any]:
        node = _CallbackNode(self, watches=True, needs_all_ranks=False)
        node.saves_all = True
        return node


class EarlyStop(Stateful):
    """Stop at the ``patience``-th value in a row that does not beat the best by more than ``delta``.

    Args:
        patience: How many such values end the run. With None it never stops, and only does what ``restore`` says.
        mode: ``"min"`` or ``"max"``, whichever is better. With ``"auto"``, a loss falls, and so does a value whose name
            ends in "loss". A metric goes by its ``higher_is_better``. Any other value is refused. NaN is never best.
        delta: The least gain that counts.
        restore: A module that gets its best weights back at any normal end of the run. So do the criteria of its
            Steps, and those parameters of its optimizers that are in no module, such as a learned temperature.

    Example::

        stop = tp.Select("loss") ** tp.EarlyStop(patience=3, restore=net)
        tp.Loop(train, valid ** stop, epochs=20).run()
    """

    _best: float | None = None
    _misses = 0
    _best_weights: dict[str, Any] | None = None
    _best_others: list[Tensor | None] | None = None

    def __init__(
        self, patience: int | None, mode: Mode = "auto", delta: float = 0.0, restore: nn.Module | None = None
    ) -> None:
        self.patience = None if patience is None and restore is not None else whole_number("patience", patience)
        self.mode = one_of("mode", mode, "auto", "min", "max")
        self.delta = _delta("EarlyStop", delta)
        self.restore = None if restore is None else _module("EarlyStop(restore=...)", restore)

    def forward(self, data: Any) -> Any:
        value = context().mean_over_ranks(one_number("EarlyStop", data))
        if value is None:
            return SKIP
        if _beats(value, self._best, self.mode, self.delta):
            self._best, self._misses = value, 0
            if self.restore is not None:
                self._best_weights = weight_files.tie(copy_of_weights(self.restore), self.restore)
                self._best_others = list(map(_copy_if_learned, _trained_with(self.restore)))
            return data
        self._misses += 1
        if self.patience is None:
            return data
        if self._misses >= self.patience:
            best = "none was a number" if self._best is None else f"the best was {self._best:.6g}"
            context().stop(f"EarlyStop: no gain in {self._misses} values; {best}")
        return data

    def end_run(self) -> Callable[[], Any] | None:
        if self.restore is None or self._best_weights is None:
            return None
        others = _trained_with(self.restore)
        last = copy_of_weights(self.restore), list(map(_copy_if_learned, others))
        _load(self.restore, others, self._best_weights, self._best_others or [])
        return functools.partial(_load, self.restore, others, *last)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "misses": self._misses,
            "best_weights": self._best_weights,
            "best_others": self._best_others,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]
        self._misses = state["misses"]
        self._best_weights = state["best_weights"]
        self._best_others = state.get("best_others")

    def __make_node__(self) -> Node[Any]:
        return _CallbackNode(self, watches=True, needs_all_ranks=True)


def _trained_with(module: nn.Module) -> list[Tensor]:
    """The tensors of the module's criteria, and those parameters of its optimizers that are in no module."""
    run = context()._scope.run
    plans = [
        plan for plan in run.plans if any(overlap(module, root) for root in named_roots(plan.scope.module).values())
    ]
    criteria = [criterion for plan in plans for criterion in plan.criteria()]
    stepped = parameters_of(*(optimizer for optimizer in run.optimizers if overlap(optimizer, module)))
    in_modules = set(parameters_of(*run.modules))
    found = [tensor for criterion in criteria for tensor in (*criterion.parameters(), *criterion.buffers())]
    return list(dict.fromkeys([*found, *(parameter for parameter in stepped if parameter not in in_modules)]))


def _copy_if_learned(tensor: Tensor) -> Tensor | None:
    """None for a frozen parameter, such as a teacher's."""
    return None if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else tensor.detach().clone()


def _load(module: nn.Module, others: list[Tensor], weights: dict[str, Any], values: list[Tensor | None]) -> None:
    load_plain_weights(module, weights)
    for tensor, value in zip(others, values):
        if value is not None and value.shape == tensor.shape:
            tensor.detach().copy_(value)


class Save(Stateful):
    """Write a module's plain state dict to ``path`` on each new best value, atomically.

    A file there that this run did not write is first renamed, to ``earlier-1-best.pt`` for ``best.pt``.

    Args:
        module: The module. Its keys carry no DDP or compile prefixes.
        path: The file, or its URL. A name that ends in ``.safetensors`` gets that format.
        mode: As for :class:`EarlyStop`. None writes on every value.
        keep: Keep the last so many files written. The earlier ones lie beside ``path``, as ``best-0003.pt`` for the
            third value.
        top: Keep the files of the best so many values instead, named alike. The very best is at ``path``.
        save_frozen: With False, a checksum stands for each parameter that is frozen and unchanged since the launch.
            ``tp.models.load_weights`` reads such a file. In a run folder, ``RunDir(save_frozen=False)`` does the same.

    Example::

        tp.Loop(train, valid ** tp.Select("loss") ** tp.Save(net, "best.pt"), epochs=3).run()
        net.load_state_dict(torch.load("best.pt", weights_only=True))
    """

    __node__: "SaveNode"

    top: int | None = None
    save_frozen = True
    _url: str | None = None
    _best: float | None = None
    _seen = 0
    _written_at: tuple[int, ...] = ()  # the numbers of the values that have a file; the last is at `path`
    _values: tuple[float | None, ...] = ()

    def __init__(
        self,
        module: nn.Module,
        path: PathLike,
        mode: Mode | None = "auto",
        keep: int = 1,
        *,
        top: int | None = None,
        save_frozen: bool = True,
    ) -> None:
        self.module = _module("Save", module)
        self._url = url_of(path)
        self.path = Path(path).expanduser() if self._url is None else _mirrored_file(self._url)
        self.mode = one_of("mode", mode, "auto", "min", "max", None)
        self.keep = whole_number("keep", keep)
        self.top = None if top is None else whole_number("top", top)
        self.save_frozen = save_frozen
        if top is not None and keep != 1:
            raise PipelineError(
                "Save takes top= or keep=, not both.", "top=k keeps the k best files, and keep=k the last k written."
            )
        if top is not None and mode is None:
            raise PipelineError("Save(top=...) has to know which values are best.", 'Write mode="min" or mode="max".')
        if self.path.is_dir():
            example = f"{self._url}/best.pt" if self._url else str(self.path / "best.pt")
            raise PipelineError(
                f"{self._url or self.path} is a folder, and the weights need a file name.", f"Write {example!r}."
            )
        if weight_files.is_safetensors(self.path):
            weight_files.safetensors()  # a missing package is reported now, and not an epoch later

    def forward(self, data: Any) -> Any:
        value = None
        if self.mode is not None:
            value = context().mean_over_ranks(one_number("Save", data))
            if value is None:
                self._seen += 1
                return SKIP
        kept = self._kept_with(self._seen + 1, value)
        if self._seen + 1 in kept:
            self.__node__.write(self._written_at, tuple(kept))
            self._written_at = tuple(kept)
            self._values = tuple(kept.values())
            self._best = self._values[-1]
        self._seen += 1
        return data

    def _kept_with(self, number: int, value: float | None) -> dict[int, float | None]:
        """The values that have a file once this one has come, by their numbers, with the one for ``path`` last."""
        kept = list(zip(self._written_at, self._values))
        if self.mode is None or value is None or _beats(value, self._best, self.mode):
            kept.append((number, value))
        elif self.top is not None and not math.isnan(value):
            worse = sum(other is None or _beats(value, other, self.mode) for _, other in kept)
            kept.insert(worse, (number, value))
        return dict(kept[-(self.top or self.keep) :])

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "seen": self._seen, "written_at": self._written_at, "values": self._values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]
        self._seen = state["seen"]
        self._written_at = state["written_at"]
        self._values = state.get("values") or (*[None] * (len(self._written_at) - 1), self._best)

    def __make_node__(self) -> Node[Any]:
        return SaveNode(self)


class SaveNode(_CallbackNode):
    live: Save

    def __init__(self, op: Save) -> None:
        is_spread = any(map(is_sharded, op.module.parameters()))
        super().__init__(op, watches=op.mode is not None, needs_all_ranks=is_spread)
        self.url = op._url

    def start(self) -> None:
        super().start()
        save, run = self.live, self.scope.run
        self._files = KeptWeights(save.path, save._url, run.files)
        if not save.save_frozen and self._writes():
            run.files.frozen.note([save.module])

    def _writes(self) -> bool:
        return self.scope.rank == 0 and not self.scope.trial

    def write(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        save, shared = self.live, self.scope.run.files
        weights = plain_weights(save.module)
        saves_frozen = save.save_frozen and (shared.saves_frozen or not shared.in_folder(save.path))
        frozen = {} if saves_frozen else shared.frozen.unchanged(save.module, weights)
        # Joining a sharded tensor takes all ranks, although only one writes.
        weights = map_tensors(_whole_on_cpu, {key: value for key, value in weights.items() if key not in frozen})
        if self._writes() and not context().trial:
            self._files.write(weight_files.tie(weights, save.module), frozen, before, after)
            shared.uploads.report()

    def open(self) -> None:
        """A Loop is about to run, on rank 0."""
        self._files.open(self.live._written_at)

    def warn_if_missing(self) -> None:
        """The run has resumed, on rank 0."""
        save = self.live
        if save.mode is not None and save._written_at and not self._files.holds(save._written_at):
            warn(
                f"{save._url or save.path} should hold this run's best weights so far, for the value {save._best:.6g}, "
                "but is missing or holds others. It is written again only for a better value. If you have the file "
                "elsewhere, copy it there."
            )

    def forget(self) -> None:
        """The run branches from another, whose files are not this one's."""
        save = self.live
        save._best = None
        save._written_at = save._values = ()


def _mirrored_file(url: str) -> Path:
    folder, _, name = url.rpartition("/")
    if "://" not in folder:
        raise PipelineError(f"{url} is a folder, and the weights need a file name.", f"Write {url + '/best.pt'!r}.")
    return mirror_of(folder) / name


def _whole_on_cpu(tensor: Any) -> Any:
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).cpu()


class _Stop(Operation):
    def __make_node__(self) -> Node[Any]:
        node = StatelessNode(self, passes_input=True)
        node.follows_series = True
        return node


class StopAfter(_Stop):
    """Stop at the first value that arrives after the run has gone on for ``seconds``, counting across restarts."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not self.seconds >= 0:
            raise PipelineError(f"StopAfter needs a time that is not negative, not {seconds!r}.")

    def forward(self, data: Any) -> Any:
        here = context()
        if here.seconds >= self.seconds:
            here.stop(f"StopAfter: {self.seconds:g} seconds have passed")
        return data


class StopOnNan(_Stop):
    """On a NaN or an infinity anywhere in the input, return SKIP and end the run without a checkpoint.

    Before Backward, it keeps the value away from the weights. It reads each value, and so waits for the device.
    """

    def forward(self, data: Any) -> Any:
        here = context()
        if here.size == 0 or all(map(_is_finite, leaves(data))):
            return data
        when = f"at step {here.step} (epoch {here.epoch}, batch {here.batch})"
        here.stop(f"StopOnNan: a value is not finite {when}", checkpoint=False)
        return SKIP


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not hasattr(value, "__float__") or bool(torch.as_tensor(value, dtype=torch.float64).isfinite().all())


class Unfreeze(Stateful):
    """Let ``n`` values pass, and at the next one make all of a module's parameters trainable.

    The optimizer must already hold them; it passes over them while they are frozen.
    """

    _seen = 0

    def __init__(self, module: nn.Module, n: int = 0) -> None:
        self.module = _module("Unfreeze", module)
        self.n = whole_number("Unfreeze's n", n, least=0)

    def forward(self, data: Any) -> Any:
        if self._seen == self.n:
            for parameter in self.module.parameters():
                parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        self._seen += 1
        return data

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = state["seen"]

    def __make_node__(self) -> Node[Any]:
        return _CallbackNode(self, watches=False, needs_all_ranks=True)
