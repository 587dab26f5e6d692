"""``nn.RNN``, ``nn.GRU`` and ``nn.LSTM`` in a graph, with the loop over time as one operator.

Unrolled, it would take minutes to compile, and hold for one length only. Tensors here have time as their first axis.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchpipe.compile import torch_private
from torchpipe.compile.cpu import time_loops
from torchpipe.compile.verify import Fallback


class _Simple(torch.autograd.Function):
    """One direction of an ``nn.RNN``'s layer, from its projected inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, first: Tensor, weight: Tensor, relu: bool) -> Tensor:
        states: Tensor = time_loops.simple(inputs, first, weight, relu)
        ctx.save_for_backward(states, first, weight)
        ctx.relu = relu
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        states, first, weight = ctx.saved_tensors
        slopes = (states > 0).to(states.dtype) if ctx.relu else 1 - states.square()
        of_states, of_first = time_loops.backward(gradient, slopes[:, :, None], torch.zeros_like(states), weight)
        of_sums = of_states * slopes
        return of_sums, of_first, _of_weight(of_sums, _previous(first, states)), None


class _Gated(torch.autograd.Function):
    """One direction of an ``nn.GRU``'s layer, from its projected inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Any:
        states, gates, recalled = time_loops.gated(inputs, first, weight, bias)
        ctx.save_for_backward(states, gates, recalled, first, weight)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        states, gates, recalled, first, weight = ctx.saved_tensors
        previous = _previous(first, states)
        reset, update, new = gates.chunk(3, 2)
        # How a state changes with the sum that goes into each gate.
        by_new = (1 - update) * (1 - new.square())
        by_update = (previous - new) * update * (1 - update)
        by_reset = by_new * recalled.chunk(3, 2)[2] * reset * (1 - reset)
        slopes = torch.stack([by_reset, by_update, by_new * reset], 2)
        of_states, of_first = time_loops.backward(gradient, slopes, update, weight)
        of_inputs = torch.stack([by_reset, by_update, by_new], 2) * of_states[:, :, None]
        of_recalled = (slopes * of_states[:, :, None]).flatten(2)
        return of_inputs.flatten(2), of_first, _of_weight(of_recalled, previous), of_recalled.sum((0, 1))


class _LSTM(torch.autograd.Function):
    """One direction of an ``nn.LSTM``'s layer."""

    @staticmethod
    def forward(ctx: Any, trains: bool, *given: Tensor) -> Any:
        *results, workspace = time_loops.lstm(list(given), trains)
        ctx.save_for_backward(*given, *results, workspace)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        *saved, workspace = ctx.saved_tensors
        return None, *time_loops.lstm_backward(saved, list(gradients), workspace)


def _previous(first: Tensor, states: Tensor) -> Tensor:
    return torch.cat([first[None], states])[:-1]


def _of_weight(of_sums: Tensor, previous: Tensor) -> Tensor:
    return of_sums.flatten(0, 1).t() @ previous.flatten(0, 1)


def _direction(kind: str, x: Tensor, first: list[Tensor], weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """All outputs, and the last state."""
    on_input, on_state, *biases = weights
    input_bias, state_bias = biases or [x.new_zeros(len(on_input)) for _ in range(2)]
    if kind == "lstm":
        states, *last = _LSTM.apply(torch.is_grad_enabled(), x, on_input, on_state, input_bias, state_bias, *first)
        return states, last
    inputs = functional.linear(x.contiguous(), on_input, input_bias)
    if kind == "gru":
        states = _Gated.apply(inputs, *first, on_state, state_bias)
    else:
        states = _Simple.apply(inputs + state_bias, *first, on_state, kind == "rnn_relu")
    return states, [states[-1]]


def _layers(kind: str, x: Tensor, first: Any, weights: list[Tensor], *settings: Any) -> Any:
    _, layers, dropout, training, bidirectional, batch_first = settings
    first = list(first) if kind == "lstm" else [first]
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    lasts = []
    for layer in range(layers):
        x = functional.dropout(x, dropout, training) if layer else x
        outputs = []
        for backwards in range(directions):
            number = layer * directions + backwards
            own = [state[number] for state in first], weights[number * each : (number + 1) * each]
            states, last = _direction(kind, x.flip(0) if backwards else x, *own)
            outputs.append(states.flip(0) if backwards else states)
            lasts.append(last)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts))


def _run(kind: str, x: Tensor, first: Any, *rest: Any) -> Any:
    """With real tensors it is torch's own function, which is what a compiled graph is compared with."""
    if not torch_private.is_fake(x):
        return getattr(torch, kind)(x, first, *rest)
    if x.ndim != 3:
        raise Fallback("its recurrent layer is given a PackedSequence")
    if not x.is_cpu or x.dtype is not torch.float32 or torch.is_autocast_enabled("cpu"):
        raise Fallback("recurrent layers are captured only in float32 on the CPU")
    if kind == "lstm" and (first[0].shape[2] != first[1].shape[2] or not torch.backends.mkldnn.is_available()):
        raise Fallback("an LSTM is captured only without proj_size, and where torch has oneDNN")
    return _layers(kind, x, first, *rest)


# A trace names its functions in its code, so each kind has one of its own.
def lstm(*arguments: Any) -> Any:
    return _run("lstm", *arguments)


def gru(*arguments: Any) -> Any:
    return _run("gru", *arguments)


def rnn_tanh(*arguments: Any) -> Any:
    return _run("rnn_tanh", *arguments)


def rnn_relu(*arguments: Any) -> Any:
    return _run("rnn_relu", *arguments)


STAND_INS = {
    getattr(torch, function.__name__): torch.compiler.allow_in_graph(function)
    for function in (lstm, gru, rnn_tanh, rnn_relu)
}
