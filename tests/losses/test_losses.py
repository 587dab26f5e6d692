"""The expected values are worked out one number at a time, with the math module."""

import math
from collections import namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models import GoogLeNetOutputs
from torchvision.ops import sigmoid_focal_loss

import torchpipe as tp
from torchpipe import losses

GAMMAS = st.sampled_from([0, 0.5, 1, 2, 5])
REDUCTIONS = st.sampled_from(["mean", "sum", "none"])


def softmax(row, temperature=1):
    powers = [math.exp(value / temperature) for value in row]
    return [power / sum(powers) for power in powers]


def divergence(student, teacher, student_temperature=1, teacher_temperature=1):
    pairs = zip(softmax(teacher, teacher_temperature), softmax(student, student_temperature))
    return sum(p * math.log(p / q) for p, q in pairs if p)


def entropy(logits, targets):
    return -sum(math.log(softmax(row)[y]) for row, y in zip(logits.tolist(), targets.tolist())) / len(targets)


def reduced(values, reduction, count):
    return pytest.approx({"none": values, "sum": sum(values), "mean": sum(values) / count}[reduction], 1e-4, 1e-6)


@given(gamma=GAMMAS, alpha=st.sampled_from([None, 0.25]), reduction=REDUCTIONS)
def test_binary_focal(gamma, alpha, reduction):
    logits, targets = 3 * torch.randn(5), torch.tensor([0, 1, 1, 0, 0.3])
    yes, no = (1, 1) if alpha is None else (alpha, 1 - alpha)
    values = []
    for logit, y in zip(logits.tolist(), targets.tolist()):
        p = 1 / (1 + math.exp(-logit))
        values.append(-yes * y * (1 - p) ** gamma * math.log(p) - no * (1 - y) * p**gamma * math.log(1 - p))
    assert losses.BinaryFocal(gamma, alpha, reduction=reduction)(logits, targets).tolist() == reduced(
        values, reduction, 5
    )


@given(gamma=GAMMAS, weight=st.sampled_from([None, [1, 2, 5]]), reduction=REDUCTIONS)
def test_multiclass_focal(gamma, weight, reduction):
    logits, targets = 3 * torch.randn(4, 3), [2, -100, 0, 2]
    weights = [0 if y < 0 else 1 if weight is None else weight[y] for y in targets]
    chances = [softmax(row)[max(y, 0)] for row, y in zip(logits.tolist(), targets)]
    values = [-w * (1 - p) ** gamma * math.log(p) for w, p in zip(weights, chances)]
    loss = losses.MulticlassFocal(gamma, weight, reduction=reduction)(logits, torch.tensor(targets))
    assert loss.tolist() == reduced(values, reduction, sum(weights))


def test_focal_losses_agree_with_torch_and_torchvision_on_images():
    logits, masks, weight = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5)), torch.rand(3)
    masks[0, 0] = 255
    torch.testing.assert_close(
        losses.MulticlassFocal(0, weight, ignore_index=255)(logits, masks.byte()),
        nn.CrossEntropyLoss(weight, ignore_index=255)(logits, masks),
    )
    hot = torch.rand_like(logits) > 0.5
    expected = sigmoid_focal_loss(logits, hot.float(), 0.25, 2, "mean")
    torch.testing.assert_close(losses.BinaryFocal(2, 0.25)(logits, hot), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_gradients_stay_finite_when_the_model_is_certain(gamma, dtype):
    logits = torch.tensor([[1e4, -1e4], [1e4, -1e4]], dtype=dtype, requires_grad=True)
    binary, multiclass = losses.BinaryFocal(gamma), losses.MulticlassFocal(gamma)
    loss = binary(logits, torch.eye(2)) + multiclass(logits, torch.tensor([0, 1]))
    loss.backward()
    assert loss.item() == pytest.approx(2e4 / 4 + 2e4 / 2) and logits.grad.tolist() == [[0, 0], [0.75, -0.75]]


def test_weighted_sums_and_gives_each_head_its_own_loss():
    loss = losses.Weighted({"type": nn.L1Loss(), "size": lambda p, t: (p - t).square().sum()}, {"size": 0.5})
    assert loss(torch.tensor([1.0, 5.0]), torch.tensor([0.0, 2.0])) == 2 + 0.5 * 10
    heads = namedtuple("Heads", "size type")(torch.tensor([3.0]), torch.tensor([7.0]))
    assert loss.parts(heads, {"type": torch.ones(1), "size": torch.ones(1)}) == {"type": 6, "size": 4}


def test_combined_losses_pass_on_their_reduction_and_their_tensors():
    summed = nn.CrossEntropyLoss(torch.ones(2), reduction="sum")
    combined = [losses.Weighted({"a": summed}), losses.Auxiliary(summed), losses.Distillation(nn.ReLU(), summed)]
    assert [(loss.reduction, len(list(loss.buffers()))) for loss in combined] == [("sum", 1)] * 3


def test_auxiliary_heads_count_by_their_weight():
    main, first, second = torch.randn(3, 4, 5, requires_grad=True)
    targets, loss = torch.randint(5, (4,)), losses.Auxiliary(nn.CrossEntropyLoss(), 0.3)
    a, b, c = (entropy(head, targets) for head in (main, first, second))
    assert loss(GoogLeNetOutputs(main, first, second), targets).item() == pytest.approx(a + 0.3 * (b + c))
    assert loss({"out": main, "aux": first}, targets).item() == pytest.approx(a + 0.3 * b)
    assert loss(main.detach(), targets).item() == pytest.approx(a)


@pytest.mark.parametrize(("rescale", "factor"), [(True, 9), (False, 1)])
def test_distillation(rescale, factor):
    teacher, x, logits, targets = nn.Linear(2, 3), torch.randn(4, 2), torch.randn(4, 3), torch.randint(3, (4,))
    options = {"temperature": 2, "teacher_temperature": 4, "weight": 0.7, "rescale": rescale}
    soft = sum(divergence(s, t, 2, 4) for s, t in zip(logits.tolist(), teacher(x).tolist())) / 4
    loss = losses.Distillation(teacher, nn.CrossEntropyLoss(), **options)(logits, targets, x)
    assert loss.item() == pytest.approx(0.7 * factor * soft + 0.3 * entropy(logits, targets), 1e-5)
    assert losses.Distillation(teacher, **options)(logits, inputs=x).item() == pytest.approx(factor * soft, 1e-4)


def test_distillation_of_tokens_skips_padding_and_masked_classes():
    student, taught = torch.randn(2, 1, 3, 4)
    taught[..., 0] = -math.inf
    expected = sum(divergence(student[0, i].tolist(), taught[0, i].tolist()) for i in (0, 2)) / 2
    loss, targets = losses.Distillation(nn.Identity(), temperature=1, dim=-1), torch.tensor([[1, -100, 2]])
    assert loss(student, targets, taught).item() == pytest.approx(expected, 1e-5)
    loss.dim = 1
    assert loss(student.mT, targets, taught.mT).item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_distillation_of_one_logit_is_binary(shape):
    loss = losses.Distillation(nn.Identity(), temperature=1)(torch.full(shape, 2.0), inputs=-torch.ones(shape))
    assert loss.item() == pytest.approx(divergence([0, 2], [0, -1]))


def test_in_a_step_the_teacher_gets_the_batch_and_stays_frozen():
    teacher, student = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()), nn.Linear(2, 3)
    loss, x, y = losses.Distillation(teacher, nn.CrossEntropyLoss()).train(), torch.randn(4, 2), torch.randint(3, (4,))
    value = tp.Step(loss, gradient=True)(student, (x, y)).loss
    value.backward()
    assert value == loss(student(x), y, x) and student.weight.grad.any()
    assert not teacher[1].running_mean.any() and teacher[0].weight.grad is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: losses.Weighted({"a": nn.L1Loss()}, {"b": 1}), r"weight for \['b'\]"),
        (lambda: losses.Weighted({"a": nn.L1Loss}), r"L1Loss\(\)"),
        (lambda: losses.BinaryFocal(-1), "at least 0"),
        (lambda: losses.BinaryFocal()(torch.ones(2, 1), torch.ones(2)), "Squeeze"),
        (lambda: losses.MulticlassFocal()(torch.ones(2, 2), torch.ones(2, 2)), "class indices"),
        (lambda: losses.MulticlassFocal(2, [1, 1, 1])(torch.ones(2, 2), torch.ones(2).long()), "2 classes"),
        (lambda: losses.Distillation(nn.ReLU(), temperature=0), "above 0"),
        (lambda: losses.Distillation(nn.ReLU())(torch.ones(2, 2)), "targets, inputs"),
        (lambda: losses.Distillation(nn.ReLU())(torch.ones(2, 2), inputs=torch.ones(2, 3)), "same classes"),
        (lambda: losses.Distillation(nn.ReLU())(torch.ones(2, 2, 2), inputs=torch.ones(2, 2, 2)), "dim=-1"),
    ],
)
def test_mistakes_name_the_repair(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
