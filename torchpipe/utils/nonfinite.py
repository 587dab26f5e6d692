"""Tracing a NaN or an infinity back to the call that made it. Harmless ones, as in attention masks, are ignored."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchpipe.utils.modules import autograd_nodes

_SITE = "torchpipe site"
GUARD = "Keep log, sqrt, pow and division away from 0 and negative numbers, and exp from large ones"


class Origin(NamedTuple):
    """Where a value that is not finite came from."""

    part: str
    how: str
    repair: str
    call: str = ""


def is_finite(tensor: Tensor) -> bool:
    """Whether no element is NaN or infinite, as far as can be told."""
    try:
        values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        return not (values.is_floating_point() or values.is_complex()) or bool(values.isfinite().all())
    except (RuntimeError, NotImplementedError, ValueError):  # it has no values to read, as on the meta device
        return True


class NonFiniteTracer:
    """Records the origin of each non-finite tensor, and the layer and call that made each autograd node.

    Attributes:
        first_site: The layer and the call whose gradient was the first not to be finite.
    """

    def __init__(self) -> None:
        self._origins: Any = WeakIdKeyDictionary()
        self.first_site: tuple[str, str] | None = None

    def suspect(self, tensor: Tensor, origin: Origin) -> None:
        """Record the origin of a tensor that no watched call has made, if it is not finite."""
        if tensor not in self._origins and not is_finite(tensor):
            self._origins[tensor] = origin

    def follow(self, part: str, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        """Record a call in the layer or operator ``part``, with its inputs and outputs."""
        for tensor in made:
            if is_finite(tensor):
                self._origins.pop(tensor, None)
            else:
                sources = [source for source in given if source in self._origins and not is_finite(source)]
                # Beside a NaN, an infinity is most often a mask.
                sources.sort(key=lambda source: source.is_sparse or not source.isnan().any())
                repair = f"{GUARD}, with clamp or an epsilon. If the values are just large, scale the inputs down."
                own = Origin(
                    part, f"Its call of {name} is the first to give NaN or infinity", repair, _call(name, given, tensor)
                )
                self._origins[tensor] = self._origins[sources[0]] if sources else own
            nodes: list[Any] = [tensor.grad_fn]
            for node in nodes:
                if node is not None and _SITE not in node.metadata:
                    node.metadata[_SITE] = (part, name)
                    nodes += [earlier for earlier, _ in node.next_functions]

    def origin(self, tensor: Tensor) -> Origin | None:
        found: Origin | None = self._origins.get(tensor)
        return found

    def watch_backward(self, loss: Tensor) -> list[Any]:
        """Hook each autograd node, to find the first that makes a non-finite gradient. Returns the hooks' handles."""
        self.first_site = None

        def hook(site: tuple[str, str]) -> Any:
            def look(made: Any, given: Any) -> None:
                if self.first_site is None and _all_finite(given) and not _all_finite(made):
                    self.first_site = site

            return look

        sites = ((node, node.metadata.get(_SITE, ("the Step", node.name()))) for node in autograd_nodes([loss]))
        return [node.register_hook(hook(site)) for node, site in sites if not hasattr(node, "variable")]


def _all_finite(gradients: Iterable[Tensor | None]) -> bool:
    return all(gradient is None or is_finite(gradient) for gradient in gradients)


def first_non_finite(tensor: Tensor) -> tuple[int, ...]:
    """The index of the first such element of a dense tensor."""
    return tuple((~tensor.detach().isfinite()).nonzero()[0].tolist())


def _call(name: str, given: list[Tensor], made: Tensor) -> str:
    """Such as ``log(-2) gives nan``."""
    if made.layout is not torch.strided or made.is_nested:
        return f"{name} gives NaN or infinity"
    index = first_non_finite(made)
    is_elementwise = len(given) == 1 and given[0].shape == made.shape and given[0] is not made
    argument = f"({given[0][index].item():.6g})" if is_elementwise else ""
    return f"{name}{argument} gives {made[index].item()}"
