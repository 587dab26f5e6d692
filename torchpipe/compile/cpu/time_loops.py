"""The parts of a recurrent layer that go step by step. All that can be done for all steps at once is in the graph."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.cpu.operators import define

_LSTM = 2  # oneDNN's number for this kind of cell


def _simple(inputs: Tensor, state: Tensor, weight: Tensor, relu: bool) -> Tensor:
    states, weight = inputs.clone(memory_format=torch.contiguous_format), weight.t().contiguous()
    for total in states.unbind():
        total.addmm_(state, weight)
        state = total.relu_() if relu else total.tanh_()
    return states


def _blank_gated(inputs: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        state.new_empty(inputs.shape[0], *state.shape),
        inputs.new_empty(inputs.shape),
        inputs.new_empty(inputs.shape),
    )


def _gated(inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A GRU's states, its three gates, and what the previous state gave to each gate."""
    states, gates, recalled = _blank_gated(inputs, state)
    width, weight = state.shape[1], weight.t().contiguous()
    gates.copy_(inputs)
    recalled.copy_(bias)
    parts = states, recalled, *recalled.split(2 * width, 2), gates[..., : 2 * width], *gates.chunk(3, 2)
    for following, memory, for_both, for_new, both, reset, update, new in zip(*map(torch.unbind, parts)):
        memory.addmm_(state, weight)
        both.add_(for_both).sigmoid_()
        new.copy_(torch.addcmul(new, reset, for_new).tanh_())  # tanh is slow on rows with gaps between them
        state = torch.lerp(new, state, update, out=following)
    return states, gates, recalled


def _backward(gradient: Tensor, slopes: Tensor, kept: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The whole gradient of each state, and that of the state before the first.

    A state depends on the previous one directly, by the factor ``kept``, and with ``slopes`` through ``weight``.
    """
    totals = gradient.new_zeros(len(gradient) + 1, *gradient.shape[1:])
    totals[1:] = gradient
    of_sums = slopes.new_empty(slopes.shape[1:])
    rows = of_sums.flatten(1)
    steps = zip(*map(torch.unbind, (totals[:-1], totals[1:], totals[1:, :, None], slopes, kept)))
    for earlier, total, for_each_gate, slope, share in reversed(list(steps)):
        torch.mul(slope, for_each_gate, out=of_sums)
        earlier.addcmul_(total, share).addmm_(rows, weight)
    return totals[1:].clone(), totals[0].clone()


def _lstm(given: list[Tensor], trains: bool) -> tuple[Tensor, ...]:
    """``given`` is the input, two weights, two biases and two states."""
    given = [tensor.detach().contiguous() for tensor in given]
    with torch.set_grad_enabled(trains):  # only then does oneDNN keep what its backward pass needs
        states, hidden, cell, workspace = torch_private.onednn_lstm(
            *given, False, [], _LSTM, given[-1].shape[1], 1, True, False, False, trains
        )
    return states, hidden, cell, workspace if trains else states.new_empty(0, dtype=torch.uint8)


def _blank_lstm(given: list[Tensor], _: bool) -> tuple[Tensor, ...]:
    x, shape = given[0], given[-1].shape
    # Only oneDNN knows the size of its workspace, and nothing in the graph reads it.
    return x.new_empty(x.shape[0], *shape), x.new_empty(shape), x.new_empty(shape), x.new_empty(0, dtype=torch.uint8)


def _lstm_backward(saved: list[Tensor], gradients: list[Tensor], workspace: Tensor) -> list[Tensor]:
    given = [tensor.contiguous() for tensor in (*saved, *gradients)]
    results = torch_private.onednn_lstm_backward(
        *given, False, _LSTM, saved[-1].shape[1], 1, True, True, False, [], False, workspace
    )
    of_x, of_input_weight, of_state_weight, of_bias, _, *of_states = results
    results = of_x, of_input_weight, of_state_weight, of_bias, of_bias.clone(), *of_states
    return [result.reshape(tensor.shape).contiguous() for result, tensor in zip(results, saved)]


simple = define(
    "simple_recurrence",
    "(Tensor inputs, Tensor state, Tensor weight, bool relu) -> Tensor",
    _simple,
    lambda inputs, *_: inputs.new_empty(inputs.shape),
)
gated = define(
    "gated_recurrence",
    "(Tensor inputs, Tensor state, Tensor weight, Tensor bias) -> (Tensor, Tensor, Tensor)",
    _gated,
    _blank_gated,
)
backward = define(
    "recurrence_backward",
    "(Tensor gradient, Tensor slopes, Tensor kept, Tensor weight) -> (Tensor, Tensor)",
    _backward,
    lambda gradient, *_: (gradient.new_empty(gradient.shape), gradient.new_empty(gradient.shape[1:])),
)
lstm = define("lstm", "(Tensor[] given, bool trains) -> (Tensor, Tensor, Tensor, Tensor)", _lstm, _blank_lstm)
lstm_backward = define(
    "lstm_backward",
    "(Tensor[] saved, Tensor[] gradients, Tensor workspace) -> Tensor[]",
    _lstm_backward,
    lambda saved, *_: [tensor.new_empty(tensor.shape) for tensor in saved[:7]],
)
