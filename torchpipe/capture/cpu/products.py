"""Matrix products, in the forms that the BLAS is fastest at, or through oneDNN where it is slow at all of them."""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchpipe.capture import torch_internals
from torchpipe.capture.cpu.operators import aten, define, is_plain, size
from torchpipe.capture.torch_internals import usual

LEAST_PRODUCT = 2**19  # multiplications; below this, oneDNN's set-up costs more than its kernel saves
MOST_ROWS, LEAST_DEPTH = 64, 512  # of a product whose time goes into copying the weights

linear = define(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: torch_internals.onednn_linear(x, weight, bias, "none", [], ""),
    lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]),
    torch.Tag.needs_exact_strides,
)


@functools.cache
def _blas_is_slow() -> bool:
    """On AMD's processors with AVX-512, MKL multiplies matrices at about half of oneDNN's speed."""
    description = Path("/proc/cpuinfo")
    processor = description.read_text() if description.exists() else platform.processor()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and "AuthenticAMD" in processor and torch.backends.mkl.is_available()


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    pays = is_plain(left, right) and size(left) * usual(right.shape[1]) >= LEAST_PRODUCT and _blas_is_slow()
    if not pays or torch_internals.onednn_linear is None or not torch.backends.mkldnn.enabled:
        return _through_blas(left, right, bias)
    # oneDNN reads its second operand in either order and its first by rows only, so the smaller one is copied.
    if bias is None and not left.is_contiguous() and size(right) + usual(left.shape[0] * right.shape[1]) < size(left):
        return linear(right.t().contiguous(), _dense(left), None).t().contiguous()
    return linear(left.contiguous(), _dense(right.t()), None if bias is None else bias.contiguous())


def _through_blas(left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
    if not is_plain(left, right):
        return NotImplemented
    if bias is not None:
        # It joins the loop that follows. addmm would first copy it to every row, and then read those back.
        return left @ right + bias
    rows, depth, columns = map(usual, (*left.shape, right.shape[1]))
    if rows <= MOST_ROWS < columns and depth >= LEAST_DEPTH and usual(right.stride(0)) == 1:
        # MKL turns its second operand round, so that had better be the small one.
        return (right.t() @ left.t()).t().contiguous()
    return NotImplemented


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return _product(left, right, bias) if beta == alpha == 1 and bias.shape == right.shape[1:] else NotImplemented


REWRITES = {aten.mm.default: _product, aten.addmm.default: _product_with_bias}
