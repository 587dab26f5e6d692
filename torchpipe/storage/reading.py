"""Reading a checkpoint from a place that is left as it is: a file or a run folder, here or at a URL."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from torchpipe.distributed import ranks
from torchpipe.state.tracked_modules import weights_difference
from torchpipe.storage import checkpoint_files, frozen, frozen_files, shards
from torchpipe.storage.checkpoint_files import Found
from torchpipe.storage.files import PathLike
from torchpipe.storage.mirror import reaching
from torchpipe.storage.remote import Store, url_of
from torchpipe.utils.codec import decode
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.modules import keep_state_dtypes, load_plain_weights, parameters_of
from torchpipe.utils.reprs import short_repr

M = TypeVar("M", bound=nn.Module)


def on_all_ranks(find: Callable[[], Found | None], parameters: list[Tensor]) -> Found | None:
    """What rank 0 finds; the others need not see its disk. Shards are read in the layout of ``parameters``."""
    own: list[Found | None] = []
    ranks.on_main(lambda: own.append(find()))
    found = ranks.share_tensors(own.pop() if own else None)
    if found is None:
        return None
    parts = {}
    if "shard_files" in found.state:
        parts = shards.read(found.path, found.state, parameters)
        ranks.gather(None)  # a download stays until all have read it
    return found._replace(state={**found.state, "shards": parts})


def read_on_all_ranks(source: PathLike, parameters: list[Tensor]) -> Found:
    with contextlib.ExitStack() as stack:
        found = on_all_ranks(lambda: stack.enter_context(opened(source)), parameters)
    assert found is not None
    return found


@contextlib.contextmanager
def opened(source: PathLike) -> Iterator[Found]:
    """A checkpoint file, or a folder's newest good one. Its shards are on this machine for the block."""
    url = url_of(source)
    if url is None:
        yield frozen_files.filled(_find(Path(source).expanduser()))
        return
    with tempfile.TemporaryDirectory() as folder:
        yield _download(url, Path(folder))


def _find(path: Path) -> Found:
    if not path.is_dir():
        return _read_file(path, path)
    folder = path / checkpoint_files.FOLDER if (path / checkpoint_files.FOLDER).is_dir() else path
    return _required(path, checkpoint_files.newest_good(checkpoint_files.listed(folder)))


def _download(url: str, folder: Path) -> Found:
    def fetch(store: Store, path: Path) -> None:
        with reaching(url):
            for name in (*store.names(shards.folder_of(path).name), path.name):
                store.get(name, folder / name)

    def fetch_if_there(store: Store, path: Path) -> None:
        with reaching(url), contextlib.suppress(FileNotFoundError):
            store.get(path.name, path)

    with reaching(url):
        is_file = Store(url).is_file()
    if is_file:
        parent, _, name = url.rpartition("/")
        store = Store(parent)
        fetch(store, folder / name)
        return frozen_files.filled(_read_file(folder / name, url), lambda path: fetch_if_there(store, path))
    for store in (Store(f"{url}/{checkpoint_files.FOLDER}"), Store(url)):
        with reaching(url):
            paths = checkpoint_files.listed(folder, store.names(deep=False))
        if paths:
            break
    found = _required(url, checkpoint_files.newest_good(paths, lambda path: fetch(store, path)))
    return frozen_files.filled(found, lambda path: fetch_if_there(store, path))


def _read_file(path: Path, shown: PathLike) -> Found:
    try:
        return Found(path, checkpoint_files.read(path), [])
    except checkpoint_files.Damaged as error:
        raise CheckpointError(f"{shown} is damaged: {error}. Give the run folder to use an earlier one.") from error


def _required(source: PathLike, found: Found | None) -> Found:
    if found is None:
        raise CheckpointError(f"{source} holds no checkpoint yet.")
    return found


def load_checkpoint(
    path_or_run_dir: PathLike, module: M, *, name: str | None = None, optimizer: Optimizer | None = None
) -> M:
    """Load just the weights of a checkpoint into ``module``, and return it.

    These are the weights at the moment of the checkpoint, not those that ``EarlyStop(restore=...)`` put back.

    Args:
        path_or_run_dir: A checkpoint file, or a run folder for its newest good one. Either may be a URL.
        module: The module to fill. It may be wrapped in DDP or ``torch.compile`` at any depth. After
            ``save_frozen=False`` it must already hold the frozen values.
        name: Which of the checkpoint's modules, such as ``"train/module/generator"`` or ``"train/ema"``. By default,
            the one that fits among those that the first Epoch ran.
        optimizer: One to load too, with its rates, from the checkpoint's optimizer of that class and those parameters.
    """
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise PipelineError(f"optimizer= takes an optimizer that is already made, not {short_repr(optimizer)}.")
    with opened(path_or_run_dir) as (path, state, _, unfilled):
        chosen = _choose_module(state, module, name)
        if unfilled and any(map(frozen.is_stand_in, state["objects"][chosen]["weights"].values())):
            raise CheckpointError(unfilled)
        wanted = {"weights": frozen.filled(state["objects"][chosen]["weights"], module, chosen)}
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
    candidates = {key: decode(frozen.outlined(saved[key]), shards.outline) for key in ([name] if name else saved)}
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
    held = "; ".join(f"{key} is {_described(value['type'], value['shapes'])}" for key, value in saved.items())
    raise CheckpointError(
        f"No optimizer in this checkpoint fits this {_described(kind, shapes)}: {held or 'it has none'}. Nothing was "
        "loaded. Build it as the run did, with the same parameters in the same groups, or leave optimizer= out."
    )


def _described(kind: str, shapes: list[list[Any]]) -> str:
    return f"{kind} over {' + '.join(str(len(group)) for group in shapes)} parameters"


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], module: nn.Module) -> None:
    optimizer.load_state_dict(saved["state"])
    keep_state_dtypes(optimizer, saved["state"])
    in_module = set(module.parameters())
    loose = [parameter for parameter in parameters_of(optimizer) if parameter not in in_module]
    # The parameters that were in no module, such as a learned temperature, are stored with their optimizer.
    if [parameter.shape for parameter in loose] == [value.shape for value in saved["loose"]]:
        for parameter, value in zip(loose, saved["loose"]):
            parameter.detach().copy_(value)
