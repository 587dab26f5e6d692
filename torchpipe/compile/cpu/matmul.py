"""An AVX-512 matrix multiplication, used where it is faster than BLAS.

The kernel reads both operands in any layout, so nothing has to be transposed for it.
"""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, define_op, is_cpu_float32
from torchpipe.compile.torch_private.cpp import build_kernel
from torchpipe.compile.torch_private.dynamic_shapes import size_hint

MIN_MULTIPLICATIONS = 2**19  # below this, calling our kernel costs more than it saves
MIN_SIDE = 8  # of the result: a thinner result would leave most of a tile empty
_SOURCE = """
#include <algorithm>
#include <cstdint>
#include <immintrin.h>
#define UNROLLED _Pragma("GCC unroll 16")

// A panel is DEPTH by WIDTH elements of the right operand. A panel and HEIGHT left rows fit in the L2 cache.
constexpr int64_t LANES = 16, WIDTH = 4 * LANES, DEPTH = 256, HEIGHT = 528;
struct Size { int64_t rows, depth, columns; };
struct Matrix {
    float* data;
    int64_t down, across;
    Matrix from(int64_t row, int64_t column) const { return {data + row * down + column * across, down, across}; }
};

static inline __mmask16 first(int64_t lanes) { return 0xFFFF >> (LANES - std::clamp<int64_t>(lanes, 0, LANES)); }

// Interleaving the two halves of 16 vectors four times transposes them.
static inline void transpose(const Matrix block, int64_t depth, int64_t columns, float* panel) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    __m512 now[LANES], next[LANES];
    UNROLLED for (int j = 0; j < LANES; j++)
        now[j] = _mm512_maskz_loadu_ps(first(j < columns ? depth : 0), block.from(0, j < columns ? j : 0).data);
    UNROLLED for (int round = 0; round < 4; round++) {
        UNROLLED for (int j = 0; j < LANES; j++)
            next[j] = _mm512_permutex2var_ps(now[j / 2], j % 2 ? high : low, now[j / 2 + 8]);
        UNROLLED for (int j = 0; j < LANES; j++) now[j] = next[j];
    }
    UNROLLED for (int k = 0; k < LANES; k++) _mm512_store_ps(panel + k * WIDTH, now[k]);
}

// Copy a panel into contiguous memory. Rows are padded with zeros to whole vectors.
static void pack(const Matrix right, const Size s, float* panel) {
    if (right.across != 1 && right.down == 1) {
        for (int64_t j = 0; j < s.columns; j += LANES)
            for (int64_t k = 0; k < s.depth; k += LANES)
                transpose(right.from(k, j), s.depth - k, s.columns - j, panel + k * WIDTH + j);
        return;
    }
    for (int64_t k = 0; k < s.depth; k++, panel += WIDTH) {
        for (int64_t j = 0; j < s.columns; j += LANES) {
            const __mmask16 lanes = first(right.across == 1 ? s.columns - j : 0);
            _mm512_store_ps(panel + j, _mm512_maskz_loadu_ps(lanes, right.from(k, j).data));
        }
        for (int64_t j = 0; right.across != 1 && j < s.columns; j++) panel[j] = *right.from(k, j).data;
    }
}

// result = before + left @ panel, for as many rows of vectors as the registers hold.
template <int ROWS, int VECTORS>
static inline void tile(const Matrix left, const float* panel, const Matrix before, const Matrix result, const Size s) {
    __m512 sums[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            sums[i][v] = _mm512_setzero_ps();
            __builtin_prefetch(result.data + i * result.down + v * LANES, 1);
        }
    for (int64_t k = 0; k < s.depth; k++)
        UNROLLED for (int i = 0; i < ROWS; i++) {
            const __m512 factor = _mm512_set1_ps(*left.from(i, k).data);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[i][v] = _mm512_fmadd_ps(factor, _mm512_load_ps(panel + k * WIDTH + v * LANES), sums[i][v]);
        }
    const __mmask16 last = first(s.columns - (VECTORS - 1) * LANES);
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const __mmask16 lanes = v + 1 < VECTORS ? 0xFFFF : last;
            const __m512 earlier = _mm512_maskz_loadu_ps(lanes, before.data + i * before.down + v * LANES);
            _mm512_mask_storeu_ps(result.data + i * result.down + v * LANES, lanes, earlier + sums[i][v]);
        }
}

template <int ROWS, int VECTORS>
static void strip(const Matrix left, const float* panel, const Matrix before, const Matrix result, const Size s) {
    int64_t i = 0;
    for (; i + ROWS <= s.rows; i += ROWS)
        tile<ROWS, VECTORS>(left.from(i, 0), panel, before.from(i, 0), result.from(i, 0), s);
    const Size rest{s.rows - i, s.depth, s.columns};
    if constexpr (ROWS > 1)
        strip<(ROWS > 2 ? 2 : 1), VECTORS>(left.from(i, 0), panel, before.from(i, 0), result.from(i, 0), rest);
}

constexpr decltype(&strip<1, 1>) STRIPS[] = {strip<8, 1>, strip<8, 2>, strip<6, 3>, strip<6, 4>};

// Each element is summed in the same order in any block, so the result does not depend on the number of threads.
static void block(const Matrix left, const Matrix right, float* bias, const Matrix result, const Size whole) {
    alignas(64) float panel[DEPTH * WIDTH], zeros[WIDTH] = {};
    for (int64_t k = 0; k < whole.depth; k += DEPTH)
        for (int64_t j = 0; j < whole.columns; j += WIDTH) {
            const Size s{whole.rows, std::min(DEPTH, whole.depth - k), std::min(WIDTH, whole.columns - j)};
            const Matrix before = k ? result.from(0, j) : Matrix{bias ? bias + j : zeros, 0, 1};
            pack(right.from(k, j), s, panel);
            STRIPS[(s.columns - 1) / LANES](left.from(0, k), panel, before, result.from(0, j), s);
        }
}

static inline int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

extern "C" void kernel(int64_t threads, int64_t outer, int64_t inner, int64_t rows, int64_t depth, int64_t columns,
                       float* left, int64_t l0, int64_t l1, int64_t l2, int64_t l3,
                       float* right, int64_t r0, int64_t r1, int64_t r2, int64_t r3,
                       float* result, float* bias, int64_t has_bias) {
    // Blocks are as wide as the result, unless that would leave threads idle.
    const int64_t count = outer * inner, spare = parts(threads, count);
    const int64_t width = WIDTH * parts(columns, WIDTH * (rows < columns ? spare : 1)), across = parts(columns, width);
    const int64_t shares = parts(spare, across), height = parts(rows, shares * parts(rows, shares * HEIGHT));
    const int64_t down = parts(rows, height);
    #pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t job = 0; job < count * down * across; job++) {
        const int64_t n = job / across / down, i = job / across % down * height, j = job % across * width;
        block(Matrix{left + n / inner * l0 + n % inner * l1, l2, l3}.from(i, 0),
              Matrix{right + n / inner * r0 + n % inner * r1, r2, r3}.from(0, j),
              has_bias ? bias + j : nullptr,
              Matrix{result + n * rows * columns, columns, 1}.from(i, j),
              Size{std::min(height, rows - i), depth, std::min(width, columns - j)});
    }
}
"""


@functools.cache
def kernel() -> Any:
    """The built C++ kernel, or None if the build fails."""
    operand = ["float*", *["int64_t"] * 4]
    return build_kernel([*["int64_t"] * 6, *operand, *operand, "float*", "float*", "int64_t"], _SOURCE)


@functools.cache
def beats_blas() -> bool:
    """Whether our kernel is the faster one: MKL is far below the peak of AMD's processors with AVX-512."""
    cpuinfo = Path("/proc/cpuinfo")
    processor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AuthenticAMD" in processor and torch.backends.mkl.is_available() and kernel() is not None


def _empty_result(left: Tensor, right: Tensor, _: Tensor | None = None) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-1]))


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    result, padding = _empty_result(left, right), (1,) * (4 - left.ndim)
    if not left.numel() or not result.numel():  # a size that depends on the data may be 0
        return result.zero_() if bias is None else result.copy_(bias)
    operands = left, *padding, *left.stride(), right, *padding, *right.stride()
    bias_args = (result, 0) if bias is None else (bias.contiguous(), 1)
    kernel()(torch.get_num_threads(), *padding, *left.shape, right.shape[-1], *operands, result, *bias_args)
    return result


# Both operands have the same batch axes, of which there are at most two.
matmul_op = define_op("matmul", "(Tensor left, Tensor right, Tensor? bias) -> Tensor", _matmul, _empty_result)


def prefers_our_kernel(left: Tensor, right: Tensor) -> bool:
    """Whether ``matmul_op`` can multiply these operands, and is faster than BLAS for them."""
    rows, columns = size_hint(left.shape[-2]), size_hint(right.shape[-1])
    is_large = size_hint(left.numel()) * columns >= MIN_MULTIPLICATIONS and min(rows, columns) >= MIN_SIDE
    return is_cpu_float32(left, right) and is_large and beats_blas()


def _mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    return matmul_op(left, right, bias) if prefers_our_kernel(left, right) else NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    is_linear_layer = beta == alpha == 1 and bias.shape == right.shape[1:] and is_cpu_float32(bias)
    return _mm(left, right, bias) if is_linear_layer else NotImplemented


DECOMPOSITIONS = {aten.mm.default: _mm, aten.bmm.default: _mm, aten.addmm.default: _addmm}
