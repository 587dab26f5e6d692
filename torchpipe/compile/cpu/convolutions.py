"""Convolutions in the channels-last layout. Where oneDNN is slow, they run as matmuls or on our own kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchpipe.compile.cpu import convolution_kernels as kernels
from torchpipe.compile.cpu import volumes
from torchpipe.compile.cpu.op_helpers import aten, in_layout_of, is_cpu_float32, only_needed, to_nchw, to_nhwc
from torchpipe.compile.torch_private.dynamic_shapes import size_hint
from torchpipe.compile.torch_private.inductor import materialized, untraced

MAX_WEIGHTS = 32  # of one filter, for im2col on few input channels
MAX_PIXELS = 16  # of one output image, for im2col on small outputs
MIN_CHANNELS = 16  # of a depthwise convolution, whose kernel is vectorised along the channels


def _pair(value: Sequence[int] | int) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


class _ConvSettings(NamedTuple):
    """The arguments of a convolution that follow its tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def as_2d(self) -> "_ConvSettings":
        """The settings of a 1-d convolution as those of a 2-d convolution over one row."""
        stride, padding, dilation = [1, *self.stride], [0, *self.padding], [1, *self.dilation]
        return self._replace(stride=stride, padding=padding, dilation=dilation, output_padding=[0, 0])

    def shape(self, x: Tensor, weight: Tensor, output: Tensor) -> list[int]:
        """The ``shape`` argument of our C++ kernels."""
        axes = zip(x.shape[2:], output.shape[2:], weight.shape[2:], *map(_pair, self[:3]))
        return [*x.shape[:2], *(number for axis in axes for number in axis)]


def _rows_to_images(rows: Tensor, like: Tensor) -> Tensor:
    return to_nchw(rows.view(like.shape[0], *like.shape[2:], rows.shape[1]))


def _nhwc_copy(images: Tensor) -> Tensor:
    return materialized(to_nhwc(images))


def _weight_by_tap(weight: Tensor) -> Tensor:
    return weight.flatten(1).t().contiguous()


def _is_supported(x: Tensor, weight: Tensor, conv: _ConvSettings) -> bool:
    if not is_cpu_float32(x, weight) or x.ndim not in (4, 5) or conv.transposed:
        return False
    # With AVX2, oneDNN's backward pass writes past its memory in channels-last: for these two kinds of convolution.
    spans = [dilation * (taps - 1) for dilation, taps in zip(conv.dilation * 3, weight.shape[2:])]
    sees_only_padding = any(padding > span for padding, span in zip(conv.padding * 3, spans))  # at some output
    if sees_only_padding and not (x.ndim == 4 and conv.groups == 1 and _has_few_inputs(weight) and kernels.kernel()):
        return False
    return not (weight.shape[2:].numel() == 1 and weight.shape[1] < 8 and set(conv.stride) != {1})


def _has_few_inputs(weight: Tensor) -> bool:
    """Whether there are so few input channels that the patches take no more memory than the output."""
    return weight.shape[1:].numel() <= min(len(weight), MAX_WEIGHTS)


def _is_pointwise(weight: Tensor, conv: _ConvSettings) -> bool:
    covers_each_pixel = _pair(conv.stride) == [1, 1] and _pair(conv.padding) == [0, 0]
    return covers_each_pixel and weight.shape[2:].numel() == 1 and conv.groups == 1


def _has_small_output(output: Tensor) -> bool:
    """Whether the weights dominate the cost. oneDNN copies them to its own layout and back at each call."""
    images, channels, rows, columns = map(size_hint, output.shape)
    return rows * columns <= MAX_PIXELS or images * rows * columns <= channels


def _uses_im2col(weight: Tensor, output: Tensor, conv: _ConvSettings) -> bool:
    return conv.groups == 1 and (_has_few_inputs(weight) or _has_small_output(output)) and kernels.kernel() is not None


def _is_depthwise(x: Tensor, weight: Tensor, conv: _ConvSettings) -> bool:
    return conv.groups == x.shape[1] == len(weight) >= MIN_CHANNELS and kernels.kernel() is not None


class Convolutions:
    """The decompositions for one graph. They share one NHWC copy of each input, where Inductor makes up to three."""

    def __init__(self) -> None:
        self._nhwc_copies: dict[Tensor, Tensor] = {}
        self._marked: set[Tensor] = set()
        # An NCL input as an image with one row. The cache lets forward and backward share its NHWC copy.
        self._as_image = functools.cache(lambda x: x[:, :, None])

    def decompositions(self) -> dict[Any, Any]:
        return {aten.convolution.default: self._forward, aten.convolution_backward.default: self._backward}

    def _for_onednn(self, nhwc: Tensor) -> Tensor:
        """An NCHW view of ``nhwc``, marked so that its convolution is not decomposed again."""
        images = to_nchw(nhwc)
        self._marked.add(images)
        return images

    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
        conv = _ConvSettings(*args)
        if x.ndim == 3 and _is_supported(self._as_image(x), weight, conv):
            result = self._forward(self._as_image(x), weight[:, :, None], bias, *conv.as_2d())
            return result.squeeze(2).contiguous()  # torch's result is contiguous for any input layout
        if not _is_supported(x, weight, conv) or x in self._marked:
            return NotImplemented
        original = untraced(aten.convolution.default, x, weight, bias, *args)
        if x.ndim == 5:
            return in_layout_of(original, volumes.convolution(x, weight, bias, *args))
        shape = conv.shape(x, weight, original)
        nhwc = self._nhwc_copies[x] = _nhwc_copy(x)
        if _is_pointwise(weight, conv):
            rows = nhwc.flatten(0, 2) @ weight.flatten(1).t()
        elif _uses_im2col(weight, original, conv):
            rows = kernels.im2col(nhwc, shape) @ weight.flatten(1).t()
        elif _is_depthwise(x, weight, conv):
            rows = kernels.depthwise(nhwc, shape, _weight_by_tap(weight)).flatten(0, 2)
        else:
            return in_layout_of(original, aten.convolution.default(self._for_onednn(nhwc), weight, bias, *args))
        return in_layout_of(original, _rows_to_images(rows if bias is None else rows + bias, original))

    def _backward(self, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
        *args, output_mask = rest
        conv = _ConvSettings(*args)
        if x.ndim == 3 and _is_supported(self._as_image(x), weight, conv):
            images = grad[:, :, None], self._as_image(x), weight[:, :, None]
            *grads, grad_bias = self._backward(*images, bias_shape, *conv.as_2d(), output_mask)
            return *(None if each is None else each.squeeze(2) for each in grads), grad_bias
        if not _is_supported(x, weight, conv) or x in self._marked:
            return NotImplemented
        if x.ndim == 5:
            return volumes.convolution_backward(grad, x, weight, output_mask, *args)
        shape, grad_nhwc = conv.shape(x, weight, grad), _nhwc_copy(grad)
        rows, nhwc = grad_nhwc.flatten(0, 2), self._nhwc_copies[x] if x in self._nhwc_copies else _nhwc_copy(x)
        if _is_pointwise(weight, conv):
            grad_x, grad_weight = _rows_to_images(rows @ weight.flatten(1), x), rows.t() @ nhwc.flatten(0, 2)
        elif _uses_im2col(weight, grad, conv):
            grad_x = to_nchw(kernels.col2im(rows @ weight.flatten(1), shape))
            grad_weight = rows.t() @ kernels.im2col(nhwc, shape)
        elif _is_depthwise(x, weight, conv):
            grad_x, grad_taps = kernels.depthwise_backward(rows, shape, _weight_by_tap(weight), nhwc)
            grad_x, grad_weight = to_nchw(grad_x), grad_taps.sum(0).t()
        else:
            tensors = to_nchw(grad_nhwc), self._for_onednn(nhwc), weight, bias_shape
            return aten.convolution_backward.default(*tensors, *rest)
        return only_needed(output_mask, grad_x, grad_weight.reshape(weight.shape), rows.sum(0))
