"""The loops over time of RNN, GRU and LSTM layers, as custom operators. Work on all steps at once is in the graph."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import define_op
from torchpipe.compile.torch_private import private_op

_LSTM = 2  # oneDNN's code for the LSTM cell


def _rnn(inputs: Tensor, state: Tensor, weight: Tensor, relu: bool) -> Tensor:
    states, weight = inputs.clone(memory_format=torch.contiguous_format), weight.t().contiguous()
    for total in states.unbind():
        total.addmm_(state, weight)
        state = total.relu_() if relu else total.tanh_()
    return states


def _empty_gru(inputs: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    states = state.new_empty(inputs.shape[0], *state.shape)
    return states, inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)


def _gru(inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the hidden states, the three gates, and the previous state's linear projection for each gate."""
    states, gates, projected = _empty_gru(inputs, state)
    width, weight = state.shape[1], weight.t().contiguous()
    gates.copy_(inputs)
    projected.copy_(bias)
    parts = states, projected, *projected.split(2 * width, 2), gates[..., : 2 * width], *gates.chunk(3, 2)
    for next_state, projection, h_both, h_new, both, reset, update, new in zip(*map(torch.unbind, parts)):
        projection.addmm_(state, weight)
        both.add_(h_both).sigmoid_()
        new.copy_(torch.addcmul(new, reset, h_new).tanh_())  # tanh is slow on a non-contiguous tensor
        state = torch.lerp(new, state, update, out=next_state)
    return states, gates, projected


def _backward_through_time(gradient: Tensor, slopes: Tensor, kept: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Backpropagate through time. Return the total gradient of each hidden state, and that of the initial state.

    A state depends on the previous state directly, by the factor ``kept``, and through ``weight``.
    ``slopes`` is the derivative of each state with respect to that linear projection, for each gate.
    """
    totals = gradient.new_zeros(len(gradient) + 1, *gradient.shape[1:])
    totals[1:] = gradient
    grad_sums = slopes.new_empty(slopes.shape[1:])
    rows = grad_sums.flatten(1)
    steps = zip(*map(torch.unbind, (totals[:-1], totals[1:], totals[1:, :, None], slopes, kept)))
    for earlier, total, total_per_gate, slope, factor in reversed(list(steps)):
        torch.mul(slope, total_per_gate, out=grad_sums)
        earlier.addcmul_(total, factor).addmm_(rows, weight)
    return totals[1:].clone(), totals[0].clone()


def _lstm(tensors: list[Tensor], training: bool) -> tuple[Tensor, ...]:
    """``tensors`` holds the input, two weights, two biases, and the initial hidden and cell states."""
    tensors = [tensor.detach().contiguous() for tensor in tensors]
    with torch.set_grad_enabled(training):  # oneDNN fills the workspace for backward only in grad mode
        states, hidden, cell, workspace = private_op("mkldnn_rnn_layer")(
            *tensors, False, [], _LSTM, tensors[-1].shape[1], 1, True, False, False, training
        )
    return states, hidden, cell, workspace if training else states.new_empty(0, dtype=torch.uint8)


def _empty_lstm(tensors: list[Tensor], _: bool) -> tuple[Tensor, ...]:
    x, shape = tensors[0], tensors[-1].shape
    # Only oneDNN knows the size of its workspace, and nothing in the graph reads it.
    return x.new_empty(x.shape[0], *shape), x.new_empty(shape), x.new_empty(shape), x.new_empty(0, dtype=torch.uint8)


def _lstm_backward(saved: list[Tensor], gradients: list[Tensor], workspace: Tensor) -> list[Tensor]:
    tensors = [tensor.contiguous() for tensor in (*saved, *gradients)]
    results = private_op("mkldnn_rnn_layer_backward")(
        *tensors, False, _LSTM, saved[-1].shape[1], 1, True, True, False, [], False, workspace
    )
    results = *results[:4], results[3].clone(), *results[5:]  # the two biases have the same gradient
    return [result.reshape(tensor.shape).contiguous() for result, tensor in zip(results, saved)]


rnn = define_op(
    "rnn",
    "(Tensor inputs, Tensor state, Tensor weight, bool relu) -> Tensor",
    _rnn,
    lambda inputs, *_: inputs.new_empty(inputs.shape),
)
gru = define_op(
    "gru",
    "(Tensor inputs, Tensor state, Tensor weight, Tensor bias) -> (Tensor, Tensor, Tensor)",
    _gru,
    _empty_gru,
)
backward_through_time = define_op(
    "backward_through_time",
    "(Tensor gradient, Tensor slopes, Tensor kept, Tensor weight) -> (Tensor, Tensor)",
    _backward_through_time,
    lambda gradient, *_: (gradient.new_empty(gradient.shape), gradient.new_empty(gradient.shape[1:])),
)
lstm = define_op("lstm", "(Tensor[] tensors, bool training) -> (Tensor, Tensor, Tensor, Tensor)", _lstm, _empty_lstm)
lstm_backward = define_op(
    "lstm_backward",
    "(Tensor[] saved, Tensor[] gradients, Tensor workspace) -> Tensor[]",
    _lstm_backward,
    lambda saved, *_: [tensor.new_empty(tensor.shape) for tensor in saved[:7]],
)
