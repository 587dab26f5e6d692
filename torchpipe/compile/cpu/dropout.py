"""Dropout masks from a vectorised Mersenne Twister: the same masks as in eager mode, drawn in the same order."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, define_op
from torchpipe.compile.torch_private.cpp import build_kernel
from torchpipe.compile.torch_private.inductor import untraced

# For each element, torch takes two 32-bit words from the generator, and compares their low 53 bits with p.
_SOURCE = """
#include <algorithm>
#include <cstdint>

constexpr int N = 624, M = 397;
struct State { uint64_t seed; int32_t left, seeded; uint64_t next, words[N]; };  // as in Generator.get_state()

static inline uint32_t twisted(uint32_t word, uint32_t following, uint32_t far) {
    return far ^ (((word & 0x80000000u) | (following & 0x7fffffffu)) >> 1) ^ (-(following & 1u) & 0x9908b0dfu);
}

static inline uint32_t tempered(uint32_t y) {
    y ^= y >> 11;
    y ^= (y << 7) & 0x9d2c5680u;
    y ^= (y << 15) & 0xefc60000u;
    return y ^ (y >> 18);
}

extern "C" void kernel(uint8_t* bytes, uint8_t* __restrict mask, int64_t count, int64_t threshold) {
    State* state = reinterpret_cast<State*>(bytes);
    const uint32_t high = threshold >> 32, low = threshold;
    uint32_t words[N], drawn[N + 1];
    std::copy_n(state->words, N, words);
    int64_t next = N + 1 - state->left, spare = 0;
    while (count) {
        if (next == N) {
            #pragma omp simd
            for (int i = 0; i < N - M; i++) words[i] = twisted(words[i], words[i + 1], words[i + M]);
            #pragma omp simd safelen(16)
            for (int i = N - M; i < N - 1; i++) words[i] = twisted(words[i], words[i + 1], words[i + M - N]);
            words[N - 1] = twisted(words[N - 1], words[0], words[M - 1]);
            next = 0;
        }
        const int64_t taken = std::min(N - next, 2 * count - spare), pairs = (spare + taken) / 2;
        #pragma omp simd
        for (int64_t i = 0; i < taken; i++) drawn[spare + i] = tempered(words[next + i]);
        #pragma omp simd simdlen(16)
        for (int64_t i = 0; i < pairs; i++) {
            const uint32_t first = drawn[2 * i] & 0x1fffffu;
            mask[i] = (first < high) | ((first == high) & (drawn[2 * i + 1] < low));
        }
        spare = (spare + taken) % 2;
        if (spare) drawn[0] = drawn[2 * pairs];
        next += taken;
        mask += pairs;
        count -= pairs;
    }
    std::copy_n(words, N, state->words);
    state->next = next;
    state->left = N + 1 - next;
}
"""


def _draw(kernel: Any, mask: Tensor, p: float, generator: torch.Generator) -> Tensor:
    state = generator.get_state()
    kernel(state, mask, mask.numel(), math.ceil(p * 2**53))
    generator.set_state(state)
    return mask


@functools.cache
def _kernel() -> Any:
    """The C++ kernel, or None if the build fails or its masks differ from torch's, whose algorithm may change."""
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    if ours.get_state().numel() != 5056:
        return None
    kernel = build_kernel(["uint8_t*", "uint8_t*", "int64_t", "int64_t"], _SOURCE)
    for count in (5, 1000, 40_000) if kernel else ():
        mask = _draw(kernel, torch.empty(count, dtype=torch.uint8, device="cpu"), 0.7, ours)
        expected = torch.empty(count, device="cpu").bernoulli_(0.7, generator=theirs)
        later = [torch.rand(1, generator=generator, device="cpu") for generator in (ours, theirs)]
        if not torch.equal(mask, expected) or not torch.equal(*later):
            return None
    return kernel


def _empty_mask(shape: list[int], strides: list[int], *_: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu")


def _bernoulli(shape: list[int], strides: list[int], p: float, _: list[Tensor]) -> Tensor:
    mask, kernel = _empty_mask(shape, strides), _kernel()
    if kernel is None or not mask.numel():
        return mask.bernoulli_(p)
    return _draw(kernel, mask, p, torch.default_generator)


bernoulli = define_op(
    "bernoulli",
    "(SymInt[] shape, SymInt[] strides, float p, Tensor[] after) -> Tensor",
    _bernoulli,
    _empty_mask,
    torch.Tag.flexible_layout,
    torch.Tag.nondeterministic_seeded,
)


def _next_mask(masks: list[Tensor], like: Tensor, p: float) -> Tensor:
    """Draw a mask with its eager strides. It depends on the previous mask, so that Inductor keeps their order."""
    dense = untraced(torch.empty_like, like)
    after = masks[-1:] or [like.new_empty(0)]
    masks.append(bernoulli(list(dense.shape), list(dense.stride()), p, after))
    return masks[-1]


def _bernoulli_in_place(masks: list[Tensor], x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    if not x.is_cpu or generator is not None or not 0 <= p <= 1:
        return NotImplemented
    return x.copy_(_next_mask(masks, x, p))


def _native_dropout(masks: list[Tensor], x: Tensor, p: float, train: bool | None) -> Any:
    """Dropout is traced as ``native_dropout`` with dynamic shapes, and otherwise as ``bernoulli_``."""
    if not x.is_cpu or train is False or not 0 < p < 1:
        return NotImplemented
    mask = _next_mask(masks, x, 1 - p)
    return x * mask * (1 / (1 - p)), mask != 0


def decompositions() -> dict[Any, Any]:
    """A new table for one graph."""
    masks: list[Tensor] = []
    return {
        aten.bernoulli_.float: functools.partial(_bernoulli_in_place, masks),
        aten.native_dropout.default: functools.partial(_native_dropout, masks),
    }
