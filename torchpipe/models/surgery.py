"""Find, replace and freeze a model's layers and parameters."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from torch import nn
from torch.nn.utils import parametrize

from torchpipe.utils.errors import one_of
from torchpipe.utils.modules import plain_name, unwrap

Pattern = str | re.Pattern[str]
Kind = (
    Literal["convolution", "linear", "prunable", "quantizable", "leaf"] | type[nn.Module] | tuple[type[nn.Module], ...]
)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _is_linear(layer: nn.Module) -> bool:
    # GPT-2's Conv1D is a linear layer with a transposed weight.
    kind = type(layer)
    return isinstance(layer, nn.Linear) or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."))


def _is_quantizable(layer: nn.Module) -> bool:
    # MultiheadAttention uses the weight of `out_proj` without calling the layer, so torch exempts that class.
    exempt = isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)) and not exempt


_KINDS: dict[str, Callable[[nn.Module], bool]] = {
    "convolution": lambda layer: isinstance(layer, _CONVOLUTIONS),
    "linear": _is_linear,
    "prunable": lambda layer: isinstance(layer, _CONVOLUTIONS) or _is_linear(layer),
    "quantizable": _is_quantizable,
    "leaf": lambda layer: all(name == "parametrizations" for name, _ in layer.named_children()),
}


def as_patterns(patterns: Pattern | Iterable[Pattern]) -> tuple[Pattern, ...]:
    return (patterns,) if isinstance(patterns, (str, re.Pattern)) else tuple(patterns)


def matches(name: str, pattern: Pattern) -> bool:
    if isinstance(pattern, re.Pattern):
        return pattern.search(name) is not None
    if not isinstance(pattern, str):
        raise TypeError(f'A pattern is a name, a glob such as "layer1.*" or a re.compile(...), not {pattern!r}.')
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def matches_or_is_inside(name: str, pattern: Pattern) -> bool:
    """Whether ``pattern`` matches ``name``, or the name of a layer that contains it."""
    parts = name.split(".")
    return any(matches(".".join(parts[:end]), pattern) for end in range(len(parts), 0, -1))


def _named_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, without wrappers and parametrizations. A shared layer appears under each of its names."""
    for name, layer in module.named_modules(remove_duplicate=False):
        if unwrap(layer) is layer and "parametrizations" not in name.split("."):
            yield plain_name(module, name), layer


def _is_kind(layer: nn.Module, kind: Kind | None) -> bool:
    if isinstance(kind, str):
        return _KINDS[one_of("kind", kind, *_KINDS)](layer)
    return kind is None or isinstance(layer, kind)


def _deduplicate(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keep only the first name of each shared layer or tied parameter."""
    first: dict[int, tuple[str, Any]] = {}
    for name, item in named:
        first.setdefault(id(item), (name, item))
    return dict(first.values())


def _matching_layers(
    module: nn.Module, patterns: tuple[Pattern, ...], kind: Kind | None
) -> list[tuple[str, nn.Module]]:
    return [
        (name, layer)
        for name, layer in _named_layers(module)
        if _is_kind(layer, kind) and (not patterns or any(matches(name, pattern) for pattern in patterns))
    ]


def find_layers(module: nn.Module, *patterns: Pattern, kind: Kind | None = None) -> dict[str, nn.Module]:
    """The layers that match any of the patterns and are of the given kind, by name. A shared layer is listed once.

    Args:
        module: The model. Names leave out the prefixes that DataParallel, DDP and ``torch.compile`` add.
        patterns: Dotted names, globs such as ``"layer?.*.conv1"``, or compiled regular expressions. With none,
            every name matches.
        kind: A class, a tuple of classes, or ``"convolution"``, ``"linear"``, ``"prunable"`` (both kinds),
            ``"quantizable"`` (the layers that torch's quantization-aware training covers) or ``"leaf"``.

    In a glob, ``*`` crosses dots. A regular expression may match anywhere in the name. :func:`replace`, :func:`freeze`
    and :func:`unfreeze` raise on a pattern that matches nothing.
    """
    return _deduplicate(_matching_layers(module, patterns, kind))


def _matching_tensors(
    module: nn.Module, patterns: tuple[Pattern, ...], kind: Kind | None
) -> list[tuple[str, nn.Module, Any]]:
    """``(name, layer, tensor)`` for each matching parameter, and for the ``running_mean`` of each matching norm."""
    found: list[tuple[str, nn.Module, Any]] = []
    for prefix, layer in _named_layers(module):
        if not _is_kind(layer, kind):
            continue
        own: dict[str, Any] = dict(layer.named_parameters(recurse=False))
        if parametrize.is_parametrized(layer):
            own.update(layer.get_submodule("parametrizations").named_parameters("parametrizations"))
        if getattr(layer, "track_running_stats", False):
            own["running_mean"] = layer.running_mean
        for key, tensor in own.items():
            name = f"{prefix}.{key}" if prefix else key
            if not patterns or any(matches_or_is_inside(name, pattern) for pattern in patterns):
                found.append((name, layer, tensor))
    return found


def find_parameters(module: nn.Module, *patterns: Pattern, kind: Kind | None = None) -> dict[str, nn.Parameter]:
    """The parameters that match any of the patterns and belong directly to a layer of the given kind, by name.

    The arguments are those of :func:`find_layers`. A pattern that matches a layer selects every parameter inside it.
    """
    return _deduplicate(
        (name, item) for name, _, item in _matching_tensors(module, patterns, kind) if isinstance(item, nn.Parameter)
    )


def _find_or_raise(
    module: nn.Module, find: Callable[..., list[Any]], patterns: tuple[Pattern, ...], kind: Any
) -> list[Any]:
    """Return the result of ``find``. Raise if a pattern matches nothing, so that a typo does not go unnoticed."""
    for pattern in patterns:
        if not find(module, (pattern,), kind):
            names = [name for name, _ in _named_layers(module) if name]
            near = difflib.get_close_matches(str(pattern), names) or [name for name in names if "." not in name]
            of_kind = "" if kind is None else f" with kind={kind!r}"
            raise ValueError(f"Nothing matches {pattern!r}{of_kind}. The model has layers such as {near[:10]}.")
    found = find(module, patterns, kind)
    if kind is not None and not found:
        raise ValueError(f"Nothing in this model is of kind={kind!r}. Print the model to see its layers.")
    return found


def replace(
    module: nn.Module,
    pattern: Pattern,
    new: nn.Module | Callable[[nn.Module], nn.Module],
    *,
    kind: Kind | None = None,
) -> dict[str, nn.Module]:
    """Replace, in place, the layers that :func:`find_layers` finds, and return the old ones by name.

    ``new`` is a module, for one layer, or a function from an old layer to its replacement. If a layer and one of
    its descendants both match, the outer layer is replaced. Build the optimizer afterwards.
    """
    places: dict[str, nn.Module] = {}
    for name, layer in _find_or_raise(module, _matching_layers, (pattern,), kind):
        if name and not any(name.startswith(f"{outer}.") for outer in places):
            places[name] = layer
    old = _deduplicate(places.items())
    if not old:
        raise ValueError(f"{pattern!r} matches only the model itself, which cannot be replaced in place.")
    if isinstance(new, type):
        raise TypeError(f"new is a module or a function of the old layer: write lambda old: {new.__name__}(...).")
    if isinstance(new, nn.Module) and len(old) > 1:
        raise ValueError(f"{len(old)} layers match, and would share one module. Pass a function: lambda old: ...")
    made = {id(layer): new if isinstance(new, nn.Module) else new(layer) for layer in old.values()}
    if not all(isinstance(layer, nn.Module) for layer in made.values()):
        raise TypeError("The function must return a module for every layer. Return the old layer to keep it.")
    parents = dict(_named_layers(module))
    for name, layer in places.items():
        parent, _, child = name.rpartition(".")
        parents[parent].add_module(child, made[id(layer)])
    return old


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    """The ``train`` method of a frozen norm. Pickled models refer to this function by name."""
    return type(layer).train(layer, False)


def freeze(module: nn.Module, *patterns: Pattern, kind: Kind | None = None) -> None:
    """Stop training the parameters that :func:`find_parameters` finds: all of them, by default.

    A batch norm that is matched as a whole keeps its running statistics too, even after ``module.train()``.
    """
    for _, layer, tensor in _find_or_raise(module, _matching_tensors, patterns, kind):
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad = False
            tensor.grad = None  # an optimizer updates every parameter that has a gradient
        else:
            vars(layer)["train"] = functools.partial(_stay_in_eval, layer)
            layer.eval()


def unfreeze(module: nn.Module, *patterns: Pattern, kind: Kind | None = None) -> None:
    """Undo :func:`freeze` for the matching parameters. Batch norms return to the mode of ``module``."""
    for _, layer, tensor in _find_or_raise(module, _matching_tensors, patterns, kind):
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad = tensor.is_floating_point() or tensor.is_complex()
        elif vars(layer).pop("train", None):
            layer.train(module.training)
