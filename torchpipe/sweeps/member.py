"""One member of a sweep: building its Loop, running it as it would run alone, and getting its model back."""

import contextlib
import dataclasses
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.weak import WeakTensorKeyDictionary

from torchpipe.data import torch_private
from torchpipe.data.cursor import data_parts
from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.distributed import ranks
from torchpipe.loggers.base import Logger, flat_hparams
from torchpipe.loop.loop import Loop
from torchpipe.models.global_seed import seed
from torchpipe.report.history import History
from torchpipe.report.outputs import GuardedLogger
from torchpipe.state.rollback import Rollback
from torchpipe.storage import manifest
from torchpipe.storage.run_folder import RunDir
from torchpipe.sweeps.grid import Point, default_labels
from torchpipe.utils import rng_state
from torchpipe.utils.checksums import is_plain
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.modules import copy_of_weights, load_plain_weights
from torchpipe.utils.optimizer_modes import in_eval_mode
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.torch_private import non_persistent_buffers

Build = Callable[..., Loop]

_one_at_a_time = threading.RLock()  # the threads of a process share its random generators
_trained = WeakTensorKeyDictionary()  # the first values of each tensor that a member has changed, as it left them


class UnfitBuild(PipelineError):
    """``build`` is wrong for every member, so the sweep ends at once."""


class Result(NamedTuple):
    """What a member leaves. ``weights`` is None if its run folder has them."""

    history: History
    weights: dict[str, Any] | None = None


@dataclasses.dataclass
class Member:
    """A point, its number in the grid, and its run folder if the sweep has one.

    ``name`` is that folder's name if an earlier sweep has made it for the same arguments, under other keys.
    """

    point: Point
    number: int = 0
    run_dir: RunDir | None = None
    name: str | None = None

    def arguments(self, signature: inspect.Signature) -> dict[str, Any]:
        """The arguments for a ``build`` of this signature. Raises if they do not fit."""
        arguments = dict(self.point.values)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        if "seed" not in signature.parameters and not takes_all:
            arguments.pop("seed", None)
        asked = signature.parameters.get("run_dir")
        if asked is not None and (self.run_dir is not None or asked.default is asked.empty):
            arguments.setdefault("run_dir", self.run_dir)
        try:
            signature.bind_partial(**arguments)  # first, since a misspelt key also makes an argument go missing
            signature.bind(**arguments)
        except TypeError as error:
            raise PipelineError(
                f"build cannot be called with {self.point.title}: {error}.",
                f"Make the grid's keys fit its arguments: {', '.join(signature.parameters) or 'it has none'}.",
            ) from None
        return arguments

    def run(self, build: Build, watcher: Logger | None = None) -> Result:
        with self._built(build) as loop:
            if watcher is not None:
                loop._loggers.append(GuardedLogger(watcher))
            if loop.run_dir is not None:
                ranks.on_main(lambda: self._check_owns(loop))
            with _refusing_trained_weights(loop):
                history = loop.run()
            return Result(history, _final_weights(loop) if loop.run_dir is None else None)

    def trained_module(self, build: Build, weights: dict[str, Any] | None) -> nn.Module:
        """A new model with the weights that this member ended with. Nothing is written or logged."""
        with self._built(build) as loop:
            if not isinstance(module := _evaluated_module(loop), nn.Module):
                raise PipelineError(
                    "predict needs one model, and this Loop's Epoch has several.",
                    "Load the one that you want with tp.load_checkpoint(runs[0].run_dir, module, name=...).",
                )
            if weights is None:
                loop.load_checkpoint()
                loop.run_dir, loop._loggers = None, []
                loop.run()  # a checkpoint holds the run from before its end, where EarlyStop restores the best weights
                weights = _final_weights(loop)
            loop._runner.ready()  # moves the model to its device
            load_plain_weights(module, weights or {})
            return module

    @contextlib.contextmanager
    def _built(self, build: Build) -> Iterator[Loop]:
        """Afterwards the random generators are as before, and so is a Feed that the members share."""
        with _one_at_a_time, rng_state.preserved(), Rollback(ignore=(CheckpointError,)) as rollback:
            seed(self.point.values.get("seed", 0))
            loop = build(**self.arguments(inspect.signature(build)))
            if not isinstance(loop, Loop):
                raise UnfitBuild(
                    f"build must return a Loop, not {short_repr(loop)}.",
                    "Return tp.Loop(...) without running it, or tp.recipe(...) in place of tp.fit(...).",
                )
            self._use_folder(loop)
            loop.progress = False
            loop.hparams.update(flat_hparams(self.point.labels))
            place = {"point": self.point.labels, "name": self.name or self.point.folder_name, "number": self.number}
            loop._disk.sweep = {**place, "defaults": default_labels(inspect.signature(build))}
            for epoch in loop._runner.epochs.values():
                for part in (each for outer in data_parts(epoch.op.data) for each in with_wrapped(outer)):
                    if isinstance(part, DataLoader):  # new workers draw a seed, and get a new copy of the dataset
                        torch_private.stop_persistent_workers(part)
                rollback.snapshot_state(epoch.cursor)
            yield loop

    def _use_folder(self, loop: Loop) -> None:
        if self.run_dir is None:
            return
        loop.run_dir = loop.run_dir or self.run_dir
        if os.path.abspath(loop.run_dir) != os.path.abspath(self.run_dir):
            raise UnfitBuild(
                f"build gives its Loop the folder {loop.run_dir}, and the sweep has a run_dir too.",
                "Leave it out of the Loop. If build needs the member's folder, give it an argument named run_dir.",
            )
        loop.run_dir.resume = True

    def _check_owns(self, loop: Loop) -> None:
        """A resume allows other hyperparameters, so it would take another seed's run for this one."""
        owner = manifest.read_latest(loop.run_dir or "").get("sweep", {}).get("name")
        if owner not in (None, self.name or self.point.folder_name):
            raise UnfitBuild(
                f"{loop.run_dir} holds the member {owner}, and not {self.point.folder_name}.",
                "Give run_dir= to tp.sweep and not to the Loop, so that each member gets a folder of its own.",
            )


def _evaluated_module(loop: Loop) -> Any:
    """The module of the first evaluation, which may be an average of the trained one. Else that of the first Epoch."""
    return min(loop._runner.epochs.values(), key=lambda epoch: (epoch.when is not None, epoch.op.train)).op.module


def _final_weights(loop: Loop) -> dict[str, Any]:
    module = _evaluated_module(loop)
    with in_eval_mode(loop._runner.run.optimizers_in_train_mode):
        return copy_of_weights(module) if isinstance(module, nn.Module) else {}


@contextlib.contextmanager
def _refusing_trained_weights(loop: Loop) -> Iterator[None]:
    """Raise if a model is as an earlier member left it. One that ``build`` resets may be shared."""
    before = _first_values(loop)
    for (_, name), (tensor, values) in before.items():
        if _trained.get(tensor) == values:
            raise UnfitBuild(
                f"build returns a model that an earlier member has trained, so its {name!r} would not start afresh.",
                "Make the model and its optimizer inside build, or copy.deepcopy the model there. "
                "A frozen part that has batch norm can be shared in eval() mode.",
            )
    try:
        yield
    finally:
        for key, (tensor, values) in _first_values(loop).items():
            if key in before and values != before[key][1]:
                _trained[tensor] = values


def _first_values(loop: Loop) -> dict[tuple[int, str], tuple[Tensor, list[Any]]]:
    """By layer and name, each parameter and buffer, with its first values. An unsaved buffer is only a cache."""
    roots = (root for epoch in loop._runner.epochs.values() for root in named_roots(epoch.op.module).values())
    return {
        (id(layer), name): (tensor, tensor.detach().flatten()[:64].tolist())
        for root in roots
        for layer in root.modules()
        for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        if is_plain(tensor) and name not in non_persistent_buffers(layer)
    }
