"""Moving and measuring batches, and the default Step."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import Spy, batches, learn, plain_net, run, samples, sgd, step
from torchpipe.utils import nested
from torchpipe.utils.batches import samples_in

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tensor: torch.Tensor
    note: str


class Movable:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Movable(self.tensor.to(device))


def test_any_nesting_moves_and_keeps_its_types():
    t = torch.zeros(2)
    batch = {
        "pair": Pair(t, ["text", t]),
        "frozen": Frozen(t, "note"),
        "user": collections.UserDict(t=t),
        "proxy": types.MappingProxyType({"t": t}),
        "default": collections.defaultdict(list, t=t),
        "object": Movable(t),
    }
    left_of_step = Spy()
    run(tp.Epoch(left_of_step ** tp.Step(forward=lambda *_: None, device="meta"), plain_net(), [batch]))
    (moved,) = left_of_step.seen
    assert [type(value) for value in moved.values()] == [type(value) for value in batch.values()]
    assert (moved["pair"].right[0], moved["frozen"].note, moved["default"].default_factory) == ("text", "note", list)

    def found(b):
        holders = [b[key]["t"] for key in ("user", "proxy", "default")]
        return [b["pair"].left, b["pair"].right[1], b["frozen"].tensor, b["object"].tensor, *holders]

    assert all(tensor.is_meta for tensor in found(moved))
    assert all(tensor.is_cpu for tensor in found(batch))


def test_a_batch_that_is_too_deep_or_contains_itself_is_refused():
    deep, endless = torch.zeros(1), [torch.zeros(1)]
    endless += [endless, endless]
    for _ in range(64):
        deep = (deep,)
    assert tp.Detach()(deep) is deep
    for batch in ((deep,), endless):
        with pytest.raises(tp.PipelineError, match="more than 64 deep, or contains itself"):
            run(tp.Epoch(tp.Detach(), plain_net(), [batch]))


def z(*shape):
    return torch.zeros(shape)


@pytest.mark.parametrize(
    "batch",
    [
        z(5, 2),
        (z(5, 2), z(5)),
        [z(5, 2), z(5)],
        [[z(5, 2), z(5, 3)], z(5)],
        {"name": "x", "scale": z(), "ids": z(5, 9)},
        Frozen(z(5), ""),
        types.SimpleNamespace(num_graphs=5, x=z(99)),
        [{"x": z(2)}] * 5,
        ["a", "b", "c", "d", "e"],
        [z(n) for n in range(1, 6)],
        [(z(3), 1)] * 5,
        ([z(3, 8, 8)] * 5, [{"boxes": z(3, 4)}] * 5),
        ([z(3, 8, 8)] * 5, z(5)),
    ],
)
def test_batch_size(batch):
    assert samples_in(batch) == 5


class HuggingFaceStyle(nn.Module):
    def __init__(self, gives_loss):
        super().__init__()
        self.net, self.gives_loss = plain_net(), gives_loss

    def forward(self, features, labels=None):
        loss = torch.tensor(7.0) if self.gives_loss and labels is not None else None
        return types.SimpleNamespace(logits=self.net(features), loss=loss)


def test_the_default_forward():
    net, (x, y) = plain_net(), samples(4)
    expected = nn.functional.cross_entropy(net(x), y)
    assert step()(net, (x, y)).loss == expected
    for unlabelled in (x, (x,)):
        loss, predictions, targets = step()(net, unlabelled)
        assert (loss, targets) == (None, None) and torch.equal(predictions, net(x))
    assert tp.Step()(HuggingFaceStyle(True), {"features": x, "labels": y}).loss == 7
    assert step()(HuggingFaceStyle(True), {"features": x, "labels": y}).loss == expected
    output = step()(HuggingFaceStyle(False), {"features": x, "labels": y})
    assert output.loss == expected and output.targets is y and torch.equal(output.predictions, net(x))
    assert step()(net, {"input": x, "labels": y}).loss == expected  # its forward takes no labels


def test_gradient_only_switches_autograd():
    net, batch = plain_net(), batches()[0]
    assert not step()(net, batch).loss.requires_grad
    assert not step()(net, batch).loss.is_inference()
    assert not tp.steps.Eval(nn.CrossEntropyLoss())(net, batch).loss.requires_grad
    with torch.no_grad():
        assert tp.steps.Train(nn.CrossEntropyLoss())(net, batch).loss.requires_grad
        assert (step() ** learn(sgd(net)))(net, batch).requires_grad
    assert net.training


def test_autocast_is_around_forward_only():
    inside = Spy(lambda output: (output.predictions.dtype, torch.is_autocast_enabled("cpu")))
    (step(precision="bf16") ** inside)(plain_net(), batches()[0])
    assert inside.seen == [(torch.bfloat16, False)]


def test_the_module_its_criterion_and_its_optimizer_state_move():
    net, criterion = plain_net(), nn.CrossEntropyLoss(torch.ones(3))
    opt = sgd(net, momentum=0.9)
    (step() ** learn(opt))(net, batches()[0])
    # Moving to `meta` swaps a parameter's content only with this flag, as moving to a GPU always does.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        opt.zero_grad()
        (tp.Step(criterion, device="meta") ** learn(opt))(net, batches()[0])
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert net[0].weight.is_meta and criterion.weight.is_meta and opt.state[net[0].weight]["momentum_buffer"].is_meta


def test_a_list_with_a_constructor_of_its_own_is_copied_with_its_type():
    class Pair(list):
        def __init__(self, first, second):
            super().__init__([first, second])

    pair = Pair(torch.zeros(1), [1])
    twin = nested.copied({"pair": pair})["pair"]
    twin[0] += 1
    twin[1].append(2)
    assert type(twin) is Pair and twin == [1, [1, 2]] and pair == [0, [1]]
