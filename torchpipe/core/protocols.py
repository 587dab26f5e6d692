"""What a plan needs from the data and from the compiler."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

Call = Callable[[Any], Any]
Batch = tuple[Any, int | None]
"""A batch, and its number of samples if the data counted them."""


class Data(Protocol):
    """A position in an Epoch's data. ``data/cursor.py`` documents the methods."""

    def open(self) -> Iterator[Batch]: ...

    def has_next(self) -> bool | None: ...

    @property
    def rows(self) -> Callable[[], Any]: ...

    def advance(self) -> None: ...

    def why_empty(self) -> str: ...

    def release(self) -> None: ...


class Queue(Protocol):
    """Collects a batch's kernels, to replay them as one CUDA graph. ``compile/queue.py`` documents the methods."""

    def add(
        self, function: Callable[..., None], resident: Sequence[Any], inputs: Sequence[Tensor], numbers: Sequence[float]
    ) -> None: ...

    def add_operator(self, node: Any, live: Any, method: str, data: Any, unless: Tensor | None = None) -> None: ...

    def resident(self, key: Hashable, value: Any) -> Tensor: ...

    def keep_gradients(self, parameters: list[Tensor]) -> None: ...

    def flush(self) -> None: ...


class Backend(Protocol):
    """Runs forward, backward and the optimizer step under ``compile=True``. Nodes are named by their numbers."""

    def forward(self, step: int) -> Call:
        """The function that runs a Step."""

    def loss_to_differentiate(self, backward: int, loss: Tensor) -> Tensor | None:
        """The tensor to call ``backward`` on, or None if the parameters have their gradients already."""

    def with_graph(self, step: int, loss: Any) -> Any:
        """A Step's latest loss, with an autograd graph that leads to the parameters."""

    def fused_step(self, optimize: int, optimizer: Optimizer) -> Callable[[Tensor | None], None] | None:
        """The function that steps an optimizer unless its ``found_inf`` flag is set, or None if there is none."""

    def wrap(self, node: Any, call: Call) -> Call:
        """Wrap the function that gets a node's inputs."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...
