"""Helpers for modules and optimizers.

*Plain* weights and names lack the ``module.`` and ``_orig_mod.`` parts that DDP and ``torch.compile`` add.
"""

import contextlib
import copy
import functools
import itertools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from torchpipe.utils import torch_private
from torchpipe.utils.devices import named_roots
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.nested import MAX_DEPTH, map_tensors, tensors
from torchpipe.utils.sharding import fully_sharded_parts, sharded_like
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import COMPILED_CHILD, own_buffers, own_modules, own_parameters


def learning_rates(optimizer: Any) -> list[Any]:
    """The effective learning rate of each parameter group.

    timm's layer decay gives each group an ``lr_scale``, which neither torch's nor timm's optimizers read. The scale is
    applied here unless a scheduler has applied it, in which case groups with different scales have different rates.
    """
    groups = optimizer.param_groups
    rates, scales = [group.get("lr") for group in groups], [group.get("lr_scale", 1.0) for group in groups]
    if len(set(scales)) == 1 or not type(optimizer).__module__.startswith(("torch.", "timm.")):
        return rates
    pairs = {(rate, scale) for rate, scale in zip(rates, scales) if isinstance(rate, float) and rate}
    is_applied = len(pairs) == len({rate for rate, _ in pairs})
    return rates if is_applied else [rate * scale for rate, scale in zip(rates, scales)]


def keep_state_dtypes(optimizer: Any, loaded: Any, recast: Collection[Tensor] = ()) -> None:
    """Undo the cast of ``optimizer.load_state_dict(loaded)``, which rounds the float32 state of 16-bit parameters."""
    if not isinstance(loaded, Mapping) or not {"state", "param_groups"} <= loaded.keys():
        return
    numbers = itertools.chain.from_iterable(group["params"] for group in loaded["param_groups"])
    for number, parameter in zip(numbers, parameters_of(optimizer)):
        saved, own = loaded["state"].get(number), optimizer.state.get(parameter)
        if parameter in recast or not isinstance(saved, Mapping) or own is None:
            continue
        for key in saved.keys() & own.keys() - {"step"}:
            if any(
                then.dtype != now.dtype == parameter.dtype for then, now in zip(tensors(saved[key]), tensors(own[key]))
            ):
                own[key] = map_tensors(lambda tensor, to=parameter.device: tensor.to(to), saved[key])  # type: ignore[misc]


class Members:
    """Tells, in a microsecond or two for each layer, whether a layer, a parameter or a buffer has been replaced."""

    def __init__(self, *modules: nn.Module) -> None:
        layers = [layer for module in modules for layer in module.modules()]
        self._tables = [table(layer) for layer in layers for table in (own_modules, own_parameters, own_buffers)]
        self._members = self._read()

    def _read(self) -> list[Any]:
        return [member for table in self._tables for member in table.values()]

    def have_changed(self) -> bool:
        members = self._read()
        return len(members) != len(self._members) or not all(map(operator.is_, members, self._members))


def deep_copy(module: nn.Module, copies: dict[int, Any] | None = None) -> nn.Module:
    """``copy.deepcopy`` that also copies the non-leaf weights of pruning and weight_norm. ``copies`` is its memo."""
    copies = dict(copies or {})
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                copies.setdefault(id(value), value.detach().clone())
    for parameter in (each for each in module.parameters() if is_sharded(each) and id(each) not in copies):
        copies[id(parameter)] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)  # it may be a view
    copied = copy.deepcopy(module, copies)
    for layer in copied.modules():
        if isinstance(forward := vars(layer).get("forward"), types.FunctionType):
            vars(layer)["forward"] = _on_copies(forward, copies)
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # cuDNN wants the weights in one block, and each was copied on its own
    return copied


def _on_copies(value: Any, copies: dict[int, Any], depth: int = 0) -> Any:
    """``deepcopy`` shares functions, so a ``forward`` that was wrapped on one layer would still run the original."""
    if isinstance(value, (nn.Module, nn.Parameter)):
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _on_copies(value.__self__, copies))
    if not isinstance(value, types.FunctionType) or not value.__closure__ or depth > MAX_DEPTH:
        return value
    cells = list(value.__closure__)
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # the cell is still empty
            own = cell.cell_contents
            if own is not value and (twin := _on_copies(own, copies, depth + 1)) is not own:
                cells[index] = types.CellType(twin)
    function = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
    function.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(function, value)


def overlap(first: Any, second: Any) -> bool:
    """Whether two optimizers or modules share a parameter."""
    return not set(parameters_of(first)).isdisjoint(parameters_of(second))


def autograd_nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of the tensors' autograd graphs, once."""
    nodes = list({tensor.grad_fn for tensor in tensors} - {None})
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:  # type: ignore[union-attr]
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def has_collectives_in_forward(module: Any) -> bool:
    """Whether a module is sharded or has SyncBatchNorm, so that all ranks must call it equally often."""
    roots = named_roots(module).values()
    has_sync_norm = any(isinstance(part, nn.SyncBatchNorm) for root in roots for part in root.modules())
    return has_sync_norm or bool(fully_sharded_parts(roots)) or any(map(is_sharded, parameters_of(*roots)))


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module"
    # Testing for torch.compile's wrapper class would import the whole compiler.
    return COMPILED_CHILD if COMPILED_CHILD in own_modules(module) else None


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
        children = {} if owner is None else own_modules(owner)
        owner = children[part] if part in children else None  # noqa: SIM401 (a scripted module's table has no `get`)
    return ".".join(kept)


def layer_paths(module: Any) -> dict[nn.Module, str]:
    """The plain dotted name of each layer of what an Epoch was given: a module, or a tuple or mapping of them."""
    paths: dict[nn.Module, str] = {}
    for key, root in named_roots(module).items():
        for name, layer in root.named_modules():
            paths.setdefault(layer, f"{key}.{plain_name(root, name)}".strip("."))
    return paths


def plain_weights(module: nn.Module) -> dict[str, Any]:
    """``module.state_dict()`` under the keys that the module would have with no wrapper at any depth."""
    return {plain_name(module, key): value for key, value in module.state_dict().items()}


def parameters_by_key(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters under their keys in ``plain_weights``. A tied parameter has several keys."""
    return {plain_name(module, name): value for name, value in module.named_parameters(remove_duplicate=False)}


def tie(weights: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """``weights`` with one tensor for all keys of a tied parameter. Copying or moving them key by key unties them."""
    first_keys: dict[Tensor, str] = {}
    tied = dict(weights)
    for key, parameter in parameters_by_key(module).items():
        if key in weights:
            tied[key] = weights[first_keys.setdefault(parameter, key)]
    return tied


def copy_of_weights(module: nn.Module) -> dict[str, Any]:
    """A copy of ``plain_weights``, on the CPU except for sharded tensors."""
    return dict(map_tensors(lambda t: t.clone() if is_sharded(t) else t.to("cpu", copy=True), plain_weights(module)))


def load_plain_weights(module: nn.Module, weights: Mapping[str, Any], strict: bool = True) -> Any:
    """Load what ``plain_weights`` gave into a module that may be wrapped or pruned differently."""
    reshape_like(module, weights, is_whole=strict)
    own = module.state_dict()
    keys = {plain_name(module, key): key for key in own}
    renamed = OrderedDict((keys.get(key, key), value) for key, value in weights.items())
    renamed.update({key: sharded_like(value, own[key]) for key, value in renamed.items() if key in own})
    # Without the layers' version numbers, torch would convert the weights as if they had an old layout.
    torch_private.copy_state_dict_metadata(own, renamed)
    result = module.load_state_dict(renamed, strict=strict)
    for layer in module.modules():
        for name, method in pruning_methods(layer).items():
            setattr(layer, name, method.apply_mask(layer))
    return result


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """Each layer, under the prefix that its keys have in ``plain_weights``."""
    named = module.named_modules(remove_duplicate=False)
    return {f"{plain_name(module, name)}.".lstrip("."): layer for name, layer in named}


def pruning_methods(layer: nn.Module) -> dict[str, prune.BasePruningMethod]:
    """The tensors that ``torch.nn.utils.prune`` computes for this layer itself, by name, with their methods."""
    hooks = torch_private.forward_pre_hooks(layer).values()
    return {torch_private.pruned_tensor_name(it): it for it in hooks if isinstance(it, prune.BasePruningMethod)}


def as_unpruned(weights: Mapping[str, Any]) -> dict[str, Any]:
    """``weights`` without pruning's masks, and under the keys that they had before pruning."""
    pruned = {key.removesuffix("_orig") for key in weights if key.endswith("_orig") and f"{key[:-5]}_mask" in weights}
    renamed = {f"{key}_orig": key for key in pruned}
    masks = {f"{key}_mask" for key in pruned}
    return {renamed.get(key, key): value for key, value in weights.items() if key not in masks}


def reshape_like(
    module: nn.Module, weights: Mapping[str, Any], is_whole: bool = True, added: Collection[str] = ()
) -> None:
    """Prune a module and resize its buffers so that ``weights`` can be loaded. No tensor's values are changed.

    Args:
        module: The module.
        weights: What ``plain_weights`` gave.
        is_whole: Whether ``weights`` is complete. A buffer that is missing from it is then set to None.
        added: Keys of buffers, which are registered if the module lacks them.
    """
    own = plain_weights(module)
    positions = {key: position for position, key in enumerate(weights)}
    layers = layers_of(module)
    for key in added:
        prefix, dot, name = key.rpartition(".")
        if key in weights and not hasattr(layers[prefix + dot], name):
            layers[prefix + dot].register_buffer(name, None)
    for prefix, layer in layers.items():
        _prune_like(layer, prefix, weights)
        for name, buffer in list(own_buffers(layer).items()):
            saved = weights.get(prefix + name)
            if saved is None and is_whole and prefix + name in own and prefix + name not in weights:
                setattr(layer, name, None)
            elif isinstance(saved, Tensor) and (buffer is None or not (is_lazy(buffer) or buffer.shape == saved.shape)):
                beside = next(module.parameters(), saved) if buffer is None else buffer
                setattr(layer, name, torch.empty_like(saved, device=beside.device))
        if is_whole:
            _order_like(own_parameters(layer), prefix, positions)
            _order_like(own_buffers(layer), prefix, positions)


def _prune_like(layer: nn.Module, prefix: str, weights: Mapping[str, Any]) -> None:
    for name in pruning_methods(layer):
        if prefix + name in weights:
            parameter = layer.get_parameter(f"{name}_orig")
            unmasked = parameter.data
            prune.remove(layer, name)
            parameter.data = unmasked
    for name, _ in list(own_parameters(layer).items()):
        if f"{prefix}{name}_orig" in weights and f"{prefix}{name}_mask" in weights:
            prune.identity(layer, name)


def _order_like(members: Any, prefix: str, positions: Mapping[str, int]) -> None:
    """Restore the order of a layer's tensors. Pruning changes the order, which affects the rounding of sums."""
    if isinstance(members, dict):  # the order in a scripted module is fixed
        names = [name for name in members if prefix + name in positions]
        ordered = sorted(names, key=lambda name: positions[prefix + name])
        if ordered != names:
            members.update({name: members.pop(name) for name in ordered})


@contextlib.contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put modules in eval mode for the block, then restore each submodule's own mode."""
    roots = [(root, root.training) for root in modules]
    flags = [(part, part.training, vars(part).get("train")) for root, _ in roots for part in root.modules()]
    try:
        for root, _ in roots:
            root.eval()
        yield
    finally:
        for root, training in roots:
            root.train(training)  # an override of train() may have work to undo, as LoRA layers do
        for part, training, own_train in flags:
            if vars(part).get("train") is own_train:  # or the block has called freeze or unfreeze
                part.training = training


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run compiled modules eagerly. ``set_stance`` imports the compiler, so it is called only if that is in use."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def hooked(layers: Iterable[nn.Module], enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """In the block, call ``enter(layer, args, kwargs)`` before each layer, and ``leave(layer, output)`` after it.

    If the layer raises, the output is None. Scripted layers take no hooks, and are left out.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(lambda m, _, out: leave(m, out), always_call=True))
        yield
