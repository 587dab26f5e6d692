"""The fused steps against the optimizers' own."""

import copy
import functools

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from torchpipe.compile.fused_optimizers import FusedOptimizer
from torchpipe.core.context import Run, Scope

KINDS = {
    "SGD": functools.partial(SGD, lr=0.1),
    "nesterov": functools.partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.5, maximize=True),
    "Adam": functools.partial(Adam, lr=0.1, weight_decay=0.1),
    "amsgrad": functools.partial(Adam, lr=torch.tensor(0.1), amsgrad=True, maximize=True, betas=(0.5, 0.6)),
    "decoupled": functools.partial(Adam, lr=0.1, weight_decay=0.1, decoupled_weight_decay=True),
    "AdamW": functools.partial(AdamW, lr=0.1, weight_decay=0.1, eps=0.01),
    "already fused": functools.partial(AdamW, lr=0.1, fused=True),
}


def fused_step(optimizer, as_formula):
    fused = FusedOptimizer(Scope(Run()))
    fused.changes = 9 * as_formula
    if (step := fused.prepare(optimizer)) is not None:
        flag = torch.ones((), device=optimizer.param_groups[0]["params"][0].device)
        step(flag)  # held back, so it must change nothing
        step(flag * 0)
    return step is not None


def fused_steps(kind, meddle=lambda parameters, turn: None, device="cpu", dtype=torch.float32, as_formula=False):
    """Step two twins five times, check that they stay alike, and say which steps were fused."""
    ends, fused = [], []
    for fuses in (False, True):
        torch.manual_seed(0)
        shapes = [(4, 3, 2, 2), (37,), ()]
        parameters = [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]
        optimizer = kind([{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": 0.5}])
        settings = copy.deepcopy(optimizer.state_dict()["param_groups"])
        for turn in range(5):
            for parameter in parameters:
                parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape))
            meddle(parameters, turn)
            fused.append(fuses and fused_step(optimizer, as_formula))
            if not fused[-1]:
                optimizer.step()
        assert optimizer.state_dict()["param_groups"] == settings
        ends.append((parameters, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*ends, check_device=False)
    return fused[5:]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_formula", [False, True])
def test_a_fused_step_is_the_optimizers_own(kind, as_formula, device):
    assert fused_steps(KINDS[kind], device=device, as_formula=as_formula)[1:] == [True] * 4


@pytest.mark.parametrize("kind", ["dampened", "Adam"])
def test_a_first_gradient_that_comes_late(kind):
    def freeze(parameters, turn):
        if turn < 2:
            parameters[1].grad = None

    assert fused_steps(KINDS[kind], freeze) == [False, True, False, True, True]


@pytest.mark.parametrize("kind", ["nesterov", "Adam"])
@pytest.mark.parametrize("from_turn", [0, 2])
def test_state_in_another_layout_than_its_parameter(kind, from_turn):
    def channels_last(parameters, turn):
        if turn >= from_turn:
            parameters[0].data = parameters[0].data.contiguous(memory_format=torch.channels_last)
            parameters[0].grad = parameters[0].grad.contiguous(memory_format=torch.channels_last)

    assert fused_steps(KINDS[kind], channels_last)[1:] == [True] * 4


def test_a_gradient_in_another_layout_than_its_parameter():
    def channels_last(parameters, turn):
        parameters[0].grad = parameters[0].grad.contiguous(memory_format=torch.channels_last)

    assert not any(fused_steps(KINDS["Adam"], channels_last))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_other_dtypes_are_left_to_the_optimizer(dtype):
    assert not any(fused_steps(KINDS["Adam"], dtype=dtype))
