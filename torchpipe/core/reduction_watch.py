"""Giving an autograd graph to the last few calls of a forward pass that has none, so that its items can be counted."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchpipe.core.item_counts import FACTORS, is_scalar, reductions
from torchpipe.utils.nested import detach
from torchpipe.utils.torch_private import all_keywords, saved_by

# In evaluation these layers have a fast path, which they leave while any TorchFunctionMode is on.
LAYERS_WITH_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_OF_WEIGHTS = "_torchpipe_of_weights"  # the attribute of a tensor that is computed from a parameter alone
_ARITHMETIC = {
    *(prefix + name for prefix in ("", "r", "i") for name in ("add", "sub", "mul", "div", "truediv")),
    *("true_divide", "neg", "to", "float", "double", "clone", "detach", "squeeze"),
}


class ReductionWatch(TorchFunctionMode):
    """Keeps a twin with an autograd graph for each scalar that a block computes. The scalar itself gets no graph.

    Attributes:
        twins: Each scalar with its twin, by the scalar's ``id``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._product: Sequence[Any] = (None,)  # the latest, followed by its factors
        self._is_paused = False

    def twin_of(self, scalar: Tensor) -> Tensor:
        """The scalar's twin, or the scalar itself if it has none."""
        return self.twins.get(id(scalar), (scalar, scalar))[1]

    def first_to_include(self, nodes: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """For each of these reductions, the first scalar that adds it up, with its twin. Each scalar comes once."""
        left, found = set(nodes), []
        for scalar, twin in self.twins.values() if len(left) > 1 else ():
            if own := left.intersection(each.node for each in reductions(twin.grad_fn)):
                left -= own
                found.append((scalar, twin))
        return [] if left else found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if _is_reducing(func) and "out" not in kwargs and not _has_graph(args):
            return self.call(func, *args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point() and "out" not in kwargs:
            self._follow(func, args, kwargs, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        """Give a twin to a scalar, and to a tensor that is stacked or divided on its way to a reduction."""
        name = getattr(func, "__name__", "").strip("_")
        if name in ("square", "pow", "abs") and _is_of_weights(args[0] if args else None):
            vars(result)[_OF_WEIGHTS] = True
        elif name in ("mul", "rmul") and not result.requires_grad:
            self._product = result, *args
        if result.requires_grad:
            if not result.ndim:
                self.twins[id(result)] = result, result
        elif name == "stack" and args and result.ndim == 1:
            with _recording():
                self.twins[id(result)] = result, func([self._with_graph([each])[0] for each in args[0]])
        elif self._leads_to_loss(name, args, result):
            with _recording():
                self.twins[id(result)] = result, func(*self._with_graph(args), **kwargs)

    def _leads_to_loss(self, name: str, args: Sequence[Any], result: Tensor) -> bool:
        if result.ndim and _is_division(name, args, result):
            return True
        weighs_means = result.ndim == 1 and name in ("mul", "rmul", "getitem") and result is not args[0]
        return (weighs_means if result.ndim else name in _ARITHMETIC) and any(id(each) in self.twins for each in args)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function that is likely to reduce its first tensor, once and with autograd on."""
        with _recording():
            given = self._with_graph(args)
            for each, own in zip(given, args):
                if id(own) in self.twins:
                    each.data.copy_(own)  # it may have been changed in place since
            twin = function(*given, **kwargs)
        result, (product, *factors), self._product = detach(twin), self._product, (None,)
        if args and args[0] is product and getattr(twin, "grad_fn", None) is not None:
            twin.grad_fn.metadata[FACTORS] = factors
        if is_scalar(result) or _is_mean_of_rows(twin):
            self.twins[id(result)] = result, twin
        return result

    def _with_graph(self, args: Sequence[Any]) -> list[Any]:
        """Each scalar's twin in its place. If there is none, the first floating tensor requires a gradient."""
        given = [each.clone() if isinstance(each, Tensor) and each.is_inference() else each for each in args]
        known = [index for index, each in enumerate(args) if id(each) in self.twins]
        for index in known:
            twin = self.twin_of(args[index])
            given[index] = twin if twin.ndim else twin.clone()  # arithmetic on a scalar may work in place
        floating = (i for i, each in enumerate(given) if isinstance(each, Tensor) and each.is_floating_point())
        if not known and (first := next(floating, None)) is not None:
            leaf = given[first].detach().requires_grad_()
            given[first] = leaf if _is_of_weights(args[first]) else leaf.expand_as(leaf)  # a bare leaf is a weight
        return given

    @contextlib.contextmanager
    def outside(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """Watch a block, but not the forward of these layers."""
        layers = [layer for layer in layers if "forward" not in vars(layer)]
        for layer in layers:
            vars(layer)["forward"] = functools.partial(self._unwatched, layer.forward)
        try:
            with self:
                yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    def _unwatched(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_paused or torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._is_paused = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_paused = False
            self.__enter__()  # type: ignore[no-untyped-call]


@functools.lru_cache(maxsize=1024)
def _is_reducing(function: Any) -> bool:
    """Whether a function of torch's is a sum, a mean or a loss."""
    if getattr(function, "__module__", None) == "torch.nn.functional":
        return "reduction" in getattr(getattr(function, "__code__", None), "co_varnames", ())
    return getattr(function, "__name__", None) in ("sum", "nansum", "mean", "nanmean")


def _is_division(name: str, args: Sequence[Any], result: Tensor) -> bool:
    """Whether a call may divide errors by their count. A large tensor over a Python number is part of the model."""
    if name not in ("div", "truediv") or len(args) != 2 or result is args[0]:
        return False
    return result.ndim == 1 or (isinstance(args[1], Tensor) and not args[1].ndim)


def _is_mean_of_rows(twin: Any) -> bool:
    node = getattr(twin, "grad_fn", None)
    return node is not None and node.name().startswith("Mean") and 0 in (saved_by(node, "dim") or ())


def _is_of_weights(value: Any) -> bool:
    return type(value) is nn.Parameter or (type(value) is Tensor and _OF_WEIGHTS in vars(value))


def _has_graph(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args)


def _recording() -> contextlib.AbstractContextManager[Any]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()
