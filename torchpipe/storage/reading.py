"""Reading a checkpoint from a file or a run folder, local or at a URL, without changing anything there."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from torchpipe.distributed import ranks
from torchpipe.state.tracked_modules import weights_difference
from torchpipe.state.tracked_optimizers import load_storable_state
from torchpipe.storage import frozen, shards
from torchpipe.storage.checkpoint_files import LoadedCheckpoint, list_checkpoints, read_newest
from torchpipe.storage.files import PathLike
from torchpipe.storage.layout import CHECKPOINTS
from torchpipe.storage.remote import RemoteFolder, split_query, url_of
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import keep_state_dtypes, load_plain_weights, plain_weights
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.sharding import shard_state_like_parameters, sharded_like
from torchpipe.utils.state_dicts import decode

M = TypeVar("M", bound=nn.Module)


def broadcast(read: Callable[[], LoadedCheckpoint | None], parameters: list[Tensor]) -> LoadedCheckpoint | None:
    """Call ``read`` on rank 0, and send the checkpoint to the other ranks, which need not see the same disk.

    Each rank reads its own shards, and shards them like ``parameters``.
    """
    result: list[LoadedCheckpoint | None] = []
    ranks.on_main(lambda: result.append(read()))
    checkpoint = ranks.share_tensors(result.pop() if result else None)
    if checkpoint is None:
        return None
    sharded = {}
    if "shard_files" in checkpoint.state:
        with shards.on_every_machine(checkpoint.path) as path:
            sharded = shards.read(path, checkpoint.state, parameters)
        ranks.gather(None)  # a barrier: a download must stay until all ranks have read it
    return checkpoint._replace(state={**checkpoint.state, "shards": sharded})


def read_on_all_ranks(source: PathLike, parameters: list[Tensor]) -> LoadedCheckpoint:
    with contextlib.ExitStack() as stack:
        checkpoint = broadcast(lambda: _read(source, stack), parameters)
    assert checkpoint is not None
    return checkpoint


def _read(source: PathLike, stack: contextlib.ExitStack) -> LoadedCheckpoint:
    """Read a checkpoint file, or the newest intact checkpoint of a folder. Its shards stay until ``stack`` closes."""
    download = None
    if (url := url_of(source)) is not None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address, query = split_query(url)
        parent, _, name = address.rpartition("/")
        if is_file := RemoteFolder(url).is_file():
            remote, paths = RemoteFolder(parent + query), [folder / name]
        else:
            for remote in (RemoteFolder(f"{url}/{CHECKPOINTS}"), RemoteFolder(url)):
                if paths := list_checkpoints(folder, remote.names(recursive=False)):
                    break

        def download(path: Path) -> None:
            # A signature is for one file, and allows no listing.
            for name in (*(() if query else remote.names(shards.folder_of(path).name)), path.name):
                remote.get(name, folder / name)

    elif is_file := not (path := Path(source).expanduser()).is_dir():
        paths = [path]
    else:
        paths = list_checkpoints(path / CHECKPOINTS if (path / CHECKPOINTS).is_dir() else path)
    if (checkpoint := read_newest(paths, download, source if is_file else None)) is None:
        raise CheckpointError(f"{source} holds no checkpoint yet.")
    return frozen.restore_from_files(checkpoint, download)


def load_checkpoint(
    path_or_run_dir: PathLike, module: M, *, name: str | None = None, optimizer: Optimizer | None = None
) -> M:
    """Load just the weights of a checkpoint into ``module``, and return it.

    These are the weights at the moment of the checkpoint, not those that ``EarlyStop(restore=...)`` put back.

    Args:
        path_or_run_dir: A checkpoint file, or a run folder for its newest intact checkpoint. Either may be a URL.
        module: The module to fill. It may be wrapped in DDP or ``torch.compile`` at any depth. After
            ``save_frozen=False`` it must already hold the frozen values.
        name: Which of the checkpoint's modules, such as ``"train/module/generator"`` or ``"train/ema"``. By default,
            the module of the first Epoch whose keys and shapes match.
        optimizer: An optimizer to load too, with its learning rates. The checkpoint must have an optimizer of the same
            class over the same parameter groups.
    """
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise PipelineError(f"optimizer= takes an optimizer that is already made, not {short_repr(optimizer)}.")
    with contextlib.ExitStack() as stack:
        path, state, _, frozen_error = _read(path_or_run_dir, stack)
        chosen = _choose_module(state, module, name)
        saved, own = state["objects"][chosen]["weights"], plain_weights(module)
        if frozen_error and any(map(frozen.is_placeholder, saved.values())):
            raise CheckpointError(frozen_error)
        wanted = {"weights": {key: frozen.own_value(value, chosen, key, own) for key, value in saved.items()}}
        if optimizer is not None:
            wanted["optimizer"] = state["objects"][_choose_optimizer(state, optimizer, chosen)]
        stored = shards.read(path, wanted, list(module.parameters()))
    loaded = decode(wanted, lambda tagged: stored[tagged["key"]] if "key" in tagged else tagged["value"])
    load_plain_weights(module, loaded["weights"])
    if optimizer is not None:
        _load_optimizer(optimizer, loaded["optimizer"], module)
    return module


def _choose_module(state: Mapping[str, Any], module: nn.Module, name: str | None) -> str:
    saved = {key: value["weights"] for key, value in state["objects"].items() if "weights" in value}
    if name is not None and name not in saved:
        raise CheckpointError(f"This checkpoint has no module {name!r}. It has {', '.join(map(repr, saved))}.")
    candidates = {
        key: decode(frozen.fill_with_meta(saved[key]), shards.meta_tensor) for key in ([name] if name else saved)
    }
    differences = {key: weights_difference(weights, module) for key, weights in candidates.items()}
    fitting = [key for key, difference in differences.items() if not difference]
    if not fitting:
        details = "; ".join(f"in {key}, {difference}" for key, difference in differences.items())
        raise CheckpointError(f"No module in this checkpoint fits: {details}. Build the same model as the run did.")
    peers = [key for key in fitting if key.startswith(fitting[0].rpartition("/module/")[0] + "/module/")]
    if len(peers) > 1:
        raise CheckpointError(
            f"Several modules in this checkpoint fit. Choose with name=: {', '.join(map(repr, peers))}."
        )
    return str(fitting[0])


def _choose_optimizer(state: Mapping[str, Any], optimizer: Optimizer, module_name: str) -> str:
    saved = {key: value for key, value in state["objects"].items() if "shapes" in value}
    kind = type(optimizer).__name__
    shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in optimizer.param_groups]
    fitting = [key for key, value in saved.items() if (value["type"], value["shapes"]) == (kind, shapes)]
    if len(fitting) > 1:
        fitting = [key for key in fitting if module_name in state.get("trains", {}).get(key, ())] or fitting
    if len(fitting) == 1:
        return str(fitting[0])
    if fitting:
        raise CheckpointError(
            f"Several optimizers in this checkpoint fit: {', '.join(fitting)}. Nothing was loaded. Build the run's "
            "Loop, and call loop.load_checkpoint()."
        )
    held = "; ".join(f"{key} is {_describe_optimizer(value['type'], value['shapes'])}" for key, value in saved.items())
    raise CheckpointError(
        f"No optimizer in this checkpoint fits this {_describe_optimizer(kind, shapes)}: {held or 'it has none'}. "
        "Nothing was loaded. Build it as the run did, with the same parameter groups, or leave optimizer= out."
    )


def _describe_optimizer(kind: str, shapes: list[list[Any]]) -> str:
    return f"{kind} over {' + '.join(str(len(group)) for group in shapes)} parameters"


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], module: nn.Module) -> None:
    load_storable_state(optimizer, saved["state"])
    keep_state_dtypes(optimizer, saved["state"])
    shard_state_like_parameters(optimizer)
    in_module = set(module.parameters())
    outside = [parameter for parameter in parameters_of(optimizer) if parameter not in in_module]
    # Parameters that were in no module, such as a learned temperature, are stored with their optimizer.
    if [parameter.shape for parameter in outside] == [value.shape for value in saved["loose"]]:
        for parameter, value in zip(outside, saved["loose"]):
            parameter.detach().copy_(sharded_like(value, parameter))
