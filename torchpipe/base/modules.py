"""A module's parameters and graph, its weights without the names that wrappers add, and its train/eval flags."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torchpipe.base.devices import named_roots
from torchpipe.base.nested import map_tensors
from torchpipe.base.state import is_sharded


def parameters_of(*holders: Any) -> list[Tensor]:
    """The parameters of optimizers or modules, each once."""
    found: list[Tensor] = []
    for holder in holders:
        if hasattr(holder, "param_groups"):
            for group in holder.param_groups:
                found += group["params"]
        else:
            found += holder.parameters()
    return found if len(holders) == 1 else list(dict.fromkeys(found))


def scale_gradients(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)


def deep_copy(module: nn.Module, copies: dict[int, Any] | None = None) -> nn.Module:
    """``copy.deepcopy``, which refuses the computed weights that pruning and weight_norm keep."""
    copies = dict(copies or {})
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                copies.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(module, copies)


def overlap(first: Any, second: Any) -> bool:
    """Whether two optimizers or modules share a parameter."""
    return not set(parameters_of(first)).isdisjoint(parameters_of(second))


def graph_of(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of the tensors' graphs, once."""
    nodes = list({tensor.grad_fn for tensor in tensors} - {None})
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:  # type: ignore[union-attr]
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def talks_in_forward(module: Any) -> bool:
    """Whether a module runs collectives of its own, so that all ranks must run it equally often."""
    parts = (part for root in named_roots(module).values() for part in root.modules())
    return any(isinstance(part, nn.SyncBatchNorm) or hasattr(part, "set_requires_gradient_sync") for part in parts)


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module"
    # Testing for torch.compile's wrapper class would import the whole compiler.
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DataParallel, DistributedDataParallel and ``torch.compile`` wrappers."""
    while (child := _wrapped_child(module)) is not None:
        module = module.get_submodule(child)
    return module


def plain_name(module: nn.Module, name: str) -> str:
    """A dotted name inside ``module`` without wrappers' parts. A real child called ``module`` keeps its name."""
    kept = []
    owner: nn.Module | None = module
    for part in name.split("."):
        if owner is None or part != _wrapped_child(owner):
            kept.append(part)
        owner = owner._modules[part] if owner is not None and part in owner._modules else None
    return ".".join(kept)


def plain_weights(module: nn.Module) -> dict[str, Any]:
    """``module.state_dict()`` under the keys that the module would have with no wrapper at any depth."""
    return {plain_name(module, key): value for key, value in module.state_dict().items()}


def copy_of_weights(module: nn.Module) -> dict[str, Any]:
    """A copy of ``plain_weights``, in main memory unless it is sharded."""
    return dict(map_tensors(lambda t: t.clone() if is_sharded(t) else t.to("cpu", copy=True), plain_weights(module)))


def load_plain_weights(module: nn.Module, weights: Mapping[str, Any], strict: bool = True) -> Any:
    """Load what ``plain_weights`` gave into a module that may be wrapped differently."""
    own = module.state_dict()
    keys = {plain_name(module, key): key for key in own}
    renamed: Any = OrderedDict((keys.get(key, key), value) for key, value in weights.items())
    # Without the layers' version numbers, torch takes the weights for ones in a layout of long ago.
    renamed._metadata = getattr(own, "_metadata", None)
    return module.load_state_dict(renamed, strict=strict)


@contextlib.contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put modules in eval mode for the block, then give each submodule its own flag back."""
    roots = [(root, root.training) for root in modules]
    flags = [(part, part.training) for root, _ in roots for part in root.modules()]
    try:
        for root, _ in roots:
            root.eval()
        yield
    finally:
        for root, training in roots:
            root.train(training)  # an override of train() may have work to undo, as LoRA layers do
        for part, training in flags:
            part.training = training
