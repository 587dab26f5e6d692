"""Save: writing a module's weights on each new best value."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from torchpipe.core.context import context
from torchpipe.core.metrics_buffer import one_number
from torchpipe.core.node import SKIP, Node
from torchpipe.core.stateful import Stateful
from torchpipe.ops.callbacks import CALLBACK_TRAITS, CallbackNode, Mode, checked_module, is_better
from torchpipe.storage import weight_files
from torchpipe.storage.files import PathLike
from torchpipe.storage.kept_weights import KeptWeights
from torchpipe.storage.remote import mirror_of, url_of
from torchpipe.storage.run_files import RunFiles
from torchpipe.utils.errors import PipelineError, one_of, warn, whole_number
from torchpipe.utils.modules import plain_weights, tie
from torchpipe.utils.nested import map_tensors
from torchpipe.utils.sharding import on_cpu
from torchpipe.utils.state_dicts import is_sharded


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
    traits = CALLBACK_TRAITS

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
        self.module = checked_module("Save", module)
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
        """The values that have a file after this value, by their numbers. The value of the file at ``path`` is last."""
        kept = list(zip(self._written_at, self._values))
        if self.mode is None or value is None or is_better(value, self._best, self.mode):
            kept.append((number, value))
        elif self.top is not None and not math.isnan(value):
            worse = sum(other is None or is_better(value, other, self.mode) for _, other in kept)
            kept.insert(worse, (number, value))
        return dict(kept[-(self.top or self.keep) :])

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "seen": self._seen, "written_at": self._written_at, "values": self._values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]
        self._seen = state["seen"]
        self._written_at = state["written_at"]
        self._values = state["values"]

    def __make_node__(self) -> Node[Any]:
        return SaveNode(self)


def saves_among(nodes: Iterable[Node[Any]]) -> "list[SaveNode]":
    return [node for node in nodes if isinstance(node, SaveNode)]


class SaveNode(CallbackNode):
    live: Save

    def __init__(self, op: Save) -> None:
        has_shards = any(map(is_sharded, op.module.parameters()))
        super().__init__(op, op.module, watches=op.mode is not None, needs_all_ranks=has_shards)
        self.url = op._url

    def start(self) -> None:
        super().start()
        if self.is_started:
            return
        save, run = self.live, self.scope.run
        run.files = run.files or RunFiles()
        self._files = KeptWeights(save.path, save._url, run.files)
        if not save.save_frozen and self._writes():
            run.files.frozen.note([save.module])

    def _writes(self) -> bool:
        return self.scope.rank == 0 and not self.scope.trial

    def write(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        save, shared = self.live, self.scope.run.files
        self.scope.run.check_state_is_finite()
        weights = plain_weights(save.module)
        saves_frozen = save.save_frozen and (shared.saves_frozen or not shared.in_folder(save.path))
        frozen = {} if saves_frozen else shared.frozen.unchanged(save.module, weights)
        # Gathering a sharded tensor needs all ranks, although only rank 0 writes.
        weights = map_tensors(on_cpu, {key: value for key, value in weights.items() if key not in frozen})
        if self._writes() and not context().trial:
            try:
                self._files.write(tie(weights, save.module), frozen, before, after)
            except (OSError, RuntimeError) as error:
                error.add_note("torchpipe: earlier files are intact. If disk space is short, free some and run again.")
                raise
            shared.uploads.report()

    def open(self) -> None:
        """A Loop is about to run, on rank 0."""
        self._files.open(self.live._written_at)

    def check_files(self) -> None:
        """The run has resumed, on rank 0."""
        save = self.live
        if save._written_at:
            self._files.remove_dropped(save._written_at)
        if save.mode is not None and save._written_at and not self._files.holds(save._written_at):
            warn(
                f"{save._url or save.path} should hold this run's best weights so far, for the value {save._best:.6g}, "
                "but is missing or holds others. It is written again only for a better value. If you have the file "
                "elsewhere, copy it there."
            )

    def forget(self) -> None:
        """The run starts from another run's checkpoint, and does not own that run's files."""
        save = self.live
        save._best = None
        save._written_at = save._values = ()


def _mirrored_file(url: str) -> Path:
    folder, _, name = url.rpartition("/")
    if "://" not in folder:
        raise PipelineError(f"{url} is a folder, and the weights need a file name.", f"Write {url + '/best.pt'!r}.")
    return mirror_of(folder) / name
