"""Matrix products, by our own kernel where that beats the BLAS."""

from typing import Any

from torch import Tensor

from torchpipe.compile.cpu import tiles
from torchpipe.compile.cpu.operators import aten, is_plain, size
from torchpipe.compile.torch_private import usual

LEAST_PRODUCT = 2**19  # multiplications; below this, calling our kernel costs more than it saves
LEAST_SIDE = 8  # of the result; a thinner one would leave most of a tile empty


def suits_tiles(left: Tensor, right: Tensor) -> bool:
    rows, columns = usual(left.shape[-2]), usual(right.shape[-1])
    is_large = size(left) * columns >= LEAST_PRODUCT and min(rows, columns) >= LEAST_SIDE
    return is_plain(left, right) and is_large and tiles.beats_blas()


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    return tiles.multiply(left, right, bias) if suits_tiles(left, right) else NotImplemented


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    is_ordinary = beta == alpha == 1 and bias.shape == right.shape[1:] and is_plain(bias)
    return _product(left, right, bias) if is_ordinary else NotImplemented


REWRITES = {aten.mm.default: _product, aten.bmm.default: _product, aten.addmm.default: _product_with_bias}
