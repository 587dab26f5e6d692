"""Convolutions channels-last. Those that oneDNN is slow at run as matrix products or as loops of our own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.cpu import windows
from torchpipe.compile.cpu.operators import aten, channels_first, channels_last, is_plain, laid_out_as
from torchpipe.compile.torch_private import usual

MOST_TAPS = 32  # weights in one filter
MOST_PIXELS = 16  # of a small output
LEAST_CHANNELS = 16  # of a depthwise convolution, whose loop is vectorised along them


def _pair(value: Sequence[int] | int) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


class _Window(NamedTuple):
    """The arguments of a convolution that follow its tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def along_a_row(self) -> "_Window":
        """That of a convolution in one dimension, in two."""
        stride, padding, dilation = [1, *self.stride], [0, *self.padding], [1, *self.dilation]
        return self._replace(stride=stride, padding=padding, dilation=dilation, output_padding=[0, 0])

    def shape(self, x: Tensor, weight: Tensor, output: Tensor) -> list[int]:
        """As the loops of ``windows`` take it."""
        axes = zip(x.shape[2:], output.shape[2:], weight.shape[2:], *map(_pair, self[:3]))
        return [*x.shape[:2], *(number for axis in axes for number in axis)]


def _images(rows: Tensor, like: Tensor) -> Tensor:
    return channels_first(rows.view(like.shape[0], *like.shape[2:], rows.shape[1]))


def _dense(images: Tensor) -> Tensor:
    return torch_private.in_memory(channels_last(images))


def _taps(weight: Tensor) -> Tensor:
    return weight.flatten(1).t().contiguous()


def _is_ordinary(x: Tensor, weight: Tensor, window: _Window) -> bool:
    return is_plain(x, weight) and x.ndim == 4 and not window.transposed


def _is_thin(weight: Tensor) -> bool:
    """Whether there are so few input channels that the patches take no more memory than the output."""
    return weight.shape[1:].numel() <= min(len(weight), MOST_TAPS)


def _is_pointwise(weight: Tensor, window: _Window) -> bool:
    is_dense = _pair(window.stride) == [1, 1] and _pair(window.padding) == [0, 0]
    return is_dense and weight.shape[2:].numel() == 1 and window.groups == 1


def _is_small(output: Tensor) -> bool:
    """Whether the weights are the bulk. oneDNN copies them to a layout of its own and back, at each call."""
    images, channels, rows, columns = map(usual, output.shape)
    return rows * columns <= MOST_PIXELS or images * rows * columns <= channels


def _is_cut(weight: Tensor, output: Tensor, window: _Window) -> bool:
    return window.groups == 1 and (_is_thin(weight) or _is_small(output)) and windows.kernel() is not None


def _is_depthwise(x: Tensor, weight: Tensor, window: _Window) -> bool:
    return window.groups == x.shape[1] == len(weight) >= LEAST_CHANNELS and windows.kernel() is not None


class Convolutions:
    """Those of one graph. Left to itself, Inductor writes an input out up to three times, in two layouts."""

    def __init__(self) -> None:
        self._inputs: dict[Tensor, Tensor] = {}
        self._ready: set[Tensor] = set()
        # A signal as an image of one row. Forward and backward get the same one, and so share its dense copy.
        self._row = functools.cache(lambda signal: signal[:, :, None])

    def rewrites(self) -> dict[Any, Callable[..., Any]]:
        return {aten.convolution.default: self._forward, aten.convolution_backward.default: self._backward}

    def _for_onednn(self, dense: Tensor) -> Tensor:
        """Marked, so that the convolution of it is not rewritten again."""
        images = channels_first(dense)
        self._ready.add(images)
        return images

    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
        window = _Window(*settings)
        if x.ndim == 3 and _is_ordinary(self._row(x), weight, window):
            result = self._forward(self._row(x), weight[:, :, None], bias, *window.along_a_row())
            return result.squeeze(2).contiguous()  # as torch's is, whatever the input's layout
        if not _is_ordinary(x, weight, window) or x in self._ready:
            return NotImplemented
        original = torch_private.untraced(aten.convolution.default, x, weight, bias, *settings)
        shape = window.shape(x, weight, original)
        dense = self._inputs[x] = _dense(x)
        if _is_pointwise(weight, window):
            rows = dense.flatten(0, 2) @ weight.flatten(1).t()
        elif _is_cut(weight, original, window):
            rows = windows.cut(dense, shape) @ weight.flatten(1).t()
        elif _is_depthwise(x, weight, window):
            rows = windows.depthwise(dense, shape, _taps(weight)).flatten(0, 2)
        else:
            return laid_out_as(original, aten.convolution.default(self._for_onednn(dense), weight, bias, *settings))
        return laid_out_as(original, _images(rows if bias is None else rows + bias, original))

    def _backward(self, gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
        *settings, wanted = rest
        window = _Window(*settings)
        if x.ndim == 3 and _is_ordinary(self._row(x), weight, window):
            images = gradient[:, :, None], self._row(x), weight[:, :, None]
            *found, of_bias = self._backward(*images, bias_shape, *window.along_a_row(), wanted)
            return *(None if each is None else each.squeeze(2) for each in found), of_bias
        if not _is_ordinary(x, weight, window) or x in self._ready:
            return NotImplemented
        shape, of_output = window.shape(x, weight, gradient), _dense(gradient)
        rows, dense = of_output.flatten(0, 2), self._inputs[x] if x in self._inputs else _dense(x)
        if _is_pointwise(weight, window):
            of_x, of_weight = _images(rows @ weight.flatten(1), x), rows.t() @ dense.flatten(0, 2)
        elif _is_cut(weight, gradient, window):
            of_x = channels_first(windows.fold(rows @ weight.flatten(1), shape))
            of_weight = rows.t() @ windows.cut(dense, shape)
        elif _is_depthwise(x, weight, window):
            of_x, of_taps = windows.depthwise_backward(rows, shape, _taps(weight), dense)
            of_x, of_weight = channels_first(of_x), of_taps.sum(0).t()
        else:
            given = channels_first(of_output), self._for_onednn(dense), weight, bias_shape
            return aten.convolution_backward.default(*given, *rest)
        gradients = of_x, of_weight.reshape(weight.shape), rows.sum(0)
        return tuple(each if asked else None for each, asked in zip(gradients, wanted))
