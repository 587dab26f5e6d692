"""A growing list that is cheap to put in one checkpoint after another."""

import io
from typing import Any, Self

import torch
from torch import Tensor

from torchpipe.utils.state_dicts import TAG, decode, encode

_LENGTH = 128
_SMALL_BYTES = 1 << 14


class Blocks(list[Any]):
    """A list whose items are packed once into blocks, since each stored tensor costs as much as some kilobytes.

    Items must not change after they are appended.
    """

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self._blocks: list[dict[str, Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)

    def packed(self, owner: str) -> tuple[list[dict[str, Any]], list[Any]]:
        """The blocks, and the items after them."""
        while (start := len(self._blocks) * _LENGTH) + _LENGTH < len(self):
            self._blocks.append(_pack(self[start : start + _LENGTH], owner))
        return list(self._blocks), self[start:]

    @classmethod
    def unpacked(cls, blocks: list[dict[str, Any]], rest: list[Any]) -> Self:
        return cls([*(item for block in blocks for item in _unpack(block)), *rest])


def _pack(items: list[Any], owner: str) -> dict[str, Any]:
    small: dict[torch.dtype, list[Tensor]] = {}
    large: list[Tensor] = []

    def reference(tensor: Tensor) -> dict[str, Any]:
        if tensor.layout is not torch.strided or tensor.nbytes > _SMALL_BYTES:
            large.append(tensor.cpu())
            return {TAG: "on device", "large": len(large) - 1}
        alike = small.setdefault(tensor.dtype, [])
        alike.append(tensor.cpu().flatten())
        return {TAG: "on device", "small": (tensor.dtype, len(alike) - 1, tuple(tensor.shape))}

    layout = encode(items, owner, reference)
    file = io.BytesIO()
    torch.save((layout, {dtype: (torch.cat(alike), list(map(len, alike))) for dtype, alike in small.items()}), file)
    return {"packed": torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone(), "large": large}


def _unpack(block: dict[str, Any]) -> list[Any]:
    layout, joined = torch.load(io.BytesIO(block["packed"].cpu().numpy().tobytes()), weights_only=True)
    small = {dtype: whole.split(lengths) for dtype, (whole, lengths) in joined.items()}

    def tensor(reference: dict[str, Any]) -> Any:
        if "large" in reference:
            return block["large"][reference["large"]]
        dtype, index, shape = reference["small"]
        return small[dtype][index].reshape(shape).clone()

    return list(decode(layout, tensor))
