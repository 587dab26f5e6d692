"""Trace ``nn.RNN``, ``nn.GRU`` and ``nn.LSTM``, with the loop over time as one operator.

An unrolled loop would take minutes to compile, and would fit only one sequence length. Time is the first axis here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchpipe.compile.cpu import recurrent_kernels as kernels
from torchpipe.compile.cuda_graph import are_on_one_gpu
from torchpipe.compile.torch_private.inductor import is_fake, is_lowering
from torchpipe.compile.verify import Fallback, NeedsTorchKernels


def _first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's ``once_differentiable`` would silently drop the second derivative from a gradient penalty."""

    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise Fallback("it differentiates a recurrent layer twice")
        return backward(*args)

    return checked


class _RNNLayer(torch.autograd.Function):
    """One direction of one ``nn.RNN`` layer. The input weights have already been applied."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, h0: Tensor, weight: Tensor, relu: bool) -> Tensor:
        states: Tensor = kernels.rnn(inputs, h0, weight, relu)
        ctx.save_for_backward(states, h0, weight)
        ctx.relu = relu
        return states

    @staticmethod
    @_first_order_only
    def backward(ctx: Any, grad: Tensor) -> Any:
        states, h0, weight = ctx.saved_tensors
        slopes = (states > 0).to(states.dtype) if ctx.relu else 1 - states.square()
        grad_states, grad_h0 = kernels.backward_through_time(grad, slopes[:, :, None], torch.zeros_like(states), weight)
        grad_sums = grad_states * slopes
        return grad_sums, grad_h0, _weight_gradient(grad_sums, _previous_states(h0, states)), None


class _GRULayer(torch.autograd.Function):
    """One direction of one ``nn.GRU`` layer. The input weights have already been applied."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, h0: Tensor, weight: Tensor, bias: Tensor) -> Any:
        states, gates, projected = kernels.gru(inputs, h0, weight, bias)
        ctx.save_for_backward(states, gates, projected, h0, weight)
        return states

    @staticmethod
    @_first_order_only
    def backward(ctx: Any, grad: Tensor) -> Any:
        states, gates, projected, h0, weight = ctx.saved_tensors
        previous = _previous_states(h0, states)
        reset, update, new = gates.chunk(3, 2)
        # The derivative of a state with respect to each gate's pre-activation.
        d_new = (1 - update) * (1 - new.square())
        d_update = (previous - new) * update * (1 - update)
        d_reset = d_new * projected.chunk(3, 2)[2] * reset * (1 - reset)
        slopes = torch.stack([d_reset, d_update, d_new * reset], 2)
        grad_states, grad_h0 = kernels.backward_through_time(grad, slopes, update, weight)
        grad_inputs = torch.stack([d_reset, d_update, d_new], 2) * grad_states[:, :, None]
        grad_projected = (slopes * grad_states[:, :, None]).flatten(2)
        return grad_inputs.flatten(2), grad_h0, _weight_gradient(grad_projected, previous), grad_projected.sum((0, 1))


class _LSTMLayer(torch.autograd.Function):
    """One direction of one ``nn.LSTM`` layer."""

    @staticmethod
    def forward(ctx: Any, training: bool, *tensors: Tensor) -> Any:
        *results, workspace = kernels.lstm(list(tensors), training)
        ctx.save_for_backward(*tensors, *results, workspace)
        return tuple(results)

    @staticmethod
    @_first_order_only
    def backward(ctx: Any, *grads: Tensor) -> Any:
        *saved, workspace = ctx.saved_tensors
        return None, *kernels.lstm_backward(saved, list(grads), workspace)


def _previous_states(h0: Tensor, states: Tensor) -> Tensor:
    return torch.cat([h0[None], states])[:-1]


def _weight_gradient(grad_sums: Tensor, previous: Tensor) -> Tensor:
    return grad_sums.flatten(0, 1).t() @ previous.flatten(0, 1)


def _run_direction(kind: str, x: Tensor, h0: list[Tensor], weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Run one direction of one layer. Return the outputs of all steps, and the final state."""
    weight_ih, weight_hh, *biases = weights
    bias_ih, bias_hh = biases or [x.new_zeros(len(weight_ih)) for _ in range(2)]
    if kind == "lstm":
        states, *final = _LSTMLayer.apply(torch.is_grad_enabled(), x, weight_ih, weight_hh, bias_ih, bias_hh, *h0)
        return states, final
    inputs = functional.linear(x.contiguous(), weight_ih, bias_ih)
    if kind == "gru":
        states = _GRULayer.apply(inputs, *h0, weight_hh, bias_hh)
    else:
        states = _RNNLayer.apply(inputs + bias_hh, *h0, weight_hh, kind == "rnn_relu")
    return states, [states[-1]]


def _run_layers(kind: str, x: Tensor, h0: Any, weights: list[Tensor], *settings: Any) -> Any:
    _, layers, dropout, training, bidirectional, batch_first = settings
    h0 = list(h0) if kind == "lstm" else [h0]
    directions = 2 if bidirectional else 1
    weights_each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x = functional.dropout(x, dropout, training) if layer else x
        outputs = []
        for reverse in range(directions):
            index = layer * directions + reverse
            own = [state[index] for state in h0], weights[index * weights_each : (index + 1) * weights_each]
            states, final = _run_direction(kind, x.flip(0) if reverse else x, *own)
            outputs.append(states.flip(0) if reverse else states)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


def _run(kind: str, x: Tensor, h0: Any, *rest: Any) -> Any:
    """On real tensors, call torch's own function, so that the compiled graph is compared with that."""
    if not is_fake(x):
        return getattr(torch, kind)(x, h0, *rest)
    if x.ndim != 3:
        raise Fallback("its recurrent layer is given a PackedSequence")
    is_plain = (
        x.is_cpu and not are_on_one_gpu([x]) and x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    )
    if is_plain and (kind != "lstm" or (h0[0].shape[2] == h0[1].shape[2] and torch.backends.mkldnn.is_available())):
        return _run_layers(kind, x, h0, *rest)
    if is_lowering():
        raise NeedsTorchKernels
    return _like_results(x, list(h0) if kind == "lstm" else [h0], *rest)


def _like_results(x: Tensor, h0: list[Tensor], weights: list[Tensor], *settings: Any) -> Any:
    """Fake tensors in the form of a layer's results. cuDNN's own operator cannot run on fake tensors."""
    *_, bidirectional, batch_first = settings
    dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.float16 if x.is_cuda else torch.get_autocast_dtype("cpu")  # as cuDNN's does, even under bf16
    zero = sum(each.sum() for each in (x, *h0, *weights)).to(dtype)  # type: ignore[union-attr]
    steps = x.transpose(0, 1) if batch_first else x
    states = zero.expand(*steps.shape[:2], h0[0].shape[2] * (1 + bidirectional)).contiguous()
    return states.transpose(0, 1) if batch_first else states, *(zero.expand(each.shape).contiguous() for each in h0)


# A trace's code refers to a function by its name, so each kind of layer needs its own.
def lstm(*args: Any) -> Any:
    return _run("lstm", *args)


def gru(*args: Any) -> Any:
    return _run("gru", *args)


def rnn_tanh(*args: Any) -> Any:
    return _run("rnn_tanh", *args)


def rnn_relu(*args: Any) -> Any:
    return _run("rnn_relu", *args)


# Maps torch's functions to the functions that Dynamo traces in their place.
SUBSTITUTES = {
    getattr(torch, function.__name__): torch.compiler.allow_in_graph(function)
    for function in (lstm, gru, rnn_tanh, rnn_relu)
}
