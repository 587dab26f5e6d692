"""Loops that slide a filter's window over images. Generated ones would take long to compile, and skip about in memory.

Images here are contiguous, with their channels last.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.cpu.operators import define

_CUT, _FOLD, _DEPTHWISE, _DEPTHWISE_BACKWARD = range(4)
_SOURCE = """
#include <algorithm>
#include <cstdint>

enum Job { CUT, FOLD, DEPTHWISE, DEPTHWISE_BACKWARD };
struct Axis { int64_t inputs, outputs, taps, stride, padding, dilation; };
struct Shape { int64_t images, channels; Axis down, across; };
// One tap along one row, off the padding: the offsets of its first output and input, and the steps to the next ones.
struct Run { int64_t count, tap, to, from, to_step, from_step; };

template <typename Visit> static inline void slide(const Shape s, int64_t image, Visit visit) {
    const Axis a = s.across, d = s.down;
    for (int64_t y = 0; y < d.outputs; y++)
        for (int64_t j = 0; j < a.taps; j++) {
            const int64_t shift = j * a.dilation - a.padding;
            int64_t first = 0, last = a.outputs;
            while (first < last && first * a.stride + shift < 0) first++;
            while (first < last && (last - 1) * a.stride + shift >= a.inputs) last--;
            for (int64_t i = 0; i < d.taps; i++) {
                const int64_t row = y * d.stride + i * d.dilation - d.padding, C = s.channels;
                const int64_t to = (image * d.outputs + y) * a.outputs + first;
                const int64_t from = (image * d.inputs + row) * a.inputs + first * a.stride + shift;
                if (first < last && row >= 0 && row < d.inputs)
                    visit(Run{last - first, i * a.taps + j, to * C, from * C, C, a.stride * C});
            }
        }
}

// Sixteen channels, or one, at any address.
struct __attribute__((packed, may_alias)) Many { float __attribute__((vector_size(64))) value; };
struct __attribute__((may_alias)) One { float value; };
#define AT(address) (reinterpret_cast<Lanes*>(address)->value)

template <typename Lanes> static inline void forward(const Run r, float* output, float* x, float* weight) {
    const auto factor = AT(weight);
    for (int64_t n = 0; n < r.count; n++) AT(output + n * r.to_step) += factor * AT(x + n * r.from_step);
}

template <typename Lanes>
static inline void backward(const Run r, float* of_x, float* of_weight, float* gradient, float* x, float* weight) {
    const auto factor = AT(weight);
    auto total = AT(of_weight);
    for (int64_t n = 0; n < r.count; n++) {
        const auto each = AT(gradient + n * r.to_step);
        AT(of_x + n * r.from_step) += factor * each;
        total += each * AT(x + n * r.from_step);
    }
    AT(of_weight) = total;
}

extern "C" void kernel(int64_t job, int64_t threads, int64_t* shape, float* result, float* of_weight,
                       float* given, float* weight, float* x) {
    const Shape s = *reinterpret_cast<Shape*>(shape);
    const int64_t C = s.channels, taps = s.down.taps * s.across.taps;
    const int64_t inputs = s.down.inputs * s.across.inputs * C, outputs = s.down.outputs * s.across.outputs * C;
    const int64_t each = job == CUT ? outputs * taps : job == DEPTHWISE ? outputs : inputs;
    #pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t image = 0; image < s.images; image++) {
        std::fill_n(result + image * each, each, 0.0f);
        if (job == CUT) slide(s, image, [=](const Run r) {
            for (int64_t c = 0; c < C; c++)
                for (int64_t n = 0; n < r.count; n++)
                    result[(r.to + n * C + c) * taps + r.tap] = given[r.from + n * r.from_step + c];
        });
        if (job == FOLD) slide(s, image, [=](const Run r) {
            for (int64_t n = 0; n < r.count; n++)
                for (int64_t c = 0; c < C; c++)
                    result[r.from + n * r.from_step + c] += given[(r.to + n * C + c) * taps + r.tap];
        });
        if (job == DEPTHWISE) slide(s, image, [=](const Run r) {
            for (int64_t c = 0, width; c < C; c += width) {
                width = c + 16 <= C ? 16 : 1;
                float *output = result + r.to + c, *input = given + r.from + c, *factor = weight + r.tap * C + c;
                width > 1 ? forward<Many>(r, output, input, factor) : forward<One>(r, output, input, factor);
            }
        });
        if (job == DEPTHWISE_BACKWARD) slide(s, image, [=](const Run r) {
            for (int64_t c = 0, width; c < C; c += width) {
                width = c + 16 <= C ? 16 : 1;
                float *of_x = result + r.from + c, *total = of_weight + (image * taps + r.tap) * C + c;
                float *gradient = given + r.to + c, *input = x + r.from + c, *factor = weight + r.tap * C + c;
                width > 1 ? backward<Many>(r, of_x, total, gradient, input, factor)
                          : backward<One>(r, of_x, total, gradient, input, factor);
            }
        });
    }
}
"""


@functools.cache
def kernel() -> Any:
    """None where it cannot be built."""
    return torch_private.build(["int64_t", "int64_t", "int64_t*", *["float*"] * 5], _SOURCE)


def _run(job: int, shape: list[int], result: Tensor, of_weight: Tensor, *given: Tensor) -> Tensor:
    unused = [result] * (3 - len(given))
    numbers = torch.tensor(shape, device="cpu")
    kernel()(job, torch.get_num_threads(), numbers, result, of_weight, *map(Tensor.contiguous, given), *unused)
    return result


# A shape is a list in the order of the struct.
def _blank_patches(like: Tensor, shape: list[int]) -> Tensor:
    return like.new_empty(shape[0] * shape[3] * shape[9], shape[1] * shape[4] * shape[10])


def _blank_input(like: Tensor, shape: list[int]) -> Tensor:
    return like.new_empty(shape[0], shape[2], shape[8], shape[1])


def _blank_output(like: Tensor, shape: list[int], *_: Tensor) -> Tensor:
    return like.new_empty(shape[0], shape[3], shape[9], shape[1])


def _blank_gradients(like: Tensor, shape: list[int], weight: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return _blank_input(like, shape), like.new_zeros(shape[0], *weight.shape)


def _define(name: str, signature: str, job: int, blank: Any) -> Any:
    def run(given: Tensor, shape: list[int], *others: Tensor) -> Any:
        results = blank(given, shape, *others)
        _run(job, shape, *(results if job == _DEPTHWISE_BACKWARD else (results, results)), given, *others)
        return results

    return define(name, signature, run, blank, torch.Tag.needs_exact_strides)


# One row for each output pixel, in the order of a filter's weights.
cut = _define("cut", "(Tensor x, SymInt[] shape) -> Tensor", _CUT, _blank_patches)
# Adds each row to the pixels that it would be cut from.
fold = _define("fold", "(Tensor patches, SymInt[] shape) -> Tensor", _FOLD, _blank_input)
# The weight has one row for each tap. Its gradient comes for each image apart.
depthwise = _define("depthwise", "(Tensor x, SymInt[] shape, Tensor weight) -> Tensor", _DEPTHWISE, _blank_output)
depthwise_backward = _define(
    "depthwise_backward",
    "(Tensor gradient, SymInt[] shape, Tensor weight, Tensor x) -> (Tensor, Tensor)",
    _DEPTHWISE_BACKWARD,
    _blank_gradients,
)
