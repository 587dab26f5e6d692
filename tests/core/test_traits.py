"""What an operator declares, what a subclass inherits, and the node protocol."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import torchpipe as tp
from tests.helpers import plain_net, run, samples, sgd, step
from torchpipe.core.node import Node
from torchpipe.core.traits import traits_of


class Renamed(tp.Select):
    def __init__(self):
        super().__init__("loss")

    def describe(self):
        return "the loss"


class Negated(tp.Select):
    def forward(self, data):
        return -super().forward(data)


class Declared(tp.Operation):
    traits = tp.Traits(is_opaque=False, selects=("loss",))

    def forward(self, output):
        return output.loss


def test_a_subclass_keeps_the_traits_that_its_overrides_cannot_have_broken():
    class Ending(tp.EarlyStop):
        def end_run(self):
            pass

    class Doubling(tp.Log):
        def forward(self, data):
            return 2 * super().forward(data)

    assert traits_of(Renamed()) == traits_of(tp.Select("loss"))
    assert traits_of(Ending(1)) == traits_of(tp.EarlyStop(1)).replace(is_opaque=True)
    assert traits_of(Doubling("x")) == traits_of(tp.Log("x")).replace(is_opaque=True, passes_input=False)


def test_an_attribute_of_the_same_name_is_the_operators_own():
    class Breeding(tp.Select):
        def __init__(self):
            super().__init__(0)
            self.traits = ["height", "weight"]

    assert traits_of(Breeding()) == traits_of(tp.Select(0)) and Breeding()([3]) == 3


@pytest.mark.parametrize("select", [Renamed(), Declared()])
def test_a_declared_selection_keeps_the_item_count_of_the_loss(select):
    inputs, targets = samples(12)
    targets[:5] = -100
    net, expected = plain_net(), plain_net()
    optimizer = sgd(net)
    # The lambda hides which tensor is the loss, so only the traits can tell.
    learn = select ** tp.Lambda(lambda loss: 1 * loss) ** tp.ZeroGrad(optimizer) ** tp.Backward()
    run(tp.Epoch(step() ** learn ** tp.Optimize(optimizer, accumulate=2), net, tp.Feed((inputs, targets), 6)))
    cross_entropy(expected(inputs), targets).backward()
    sgd(expected).step()
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


def test_a_select_that_overrides_forward_does_not_inherit_the_direction_of_its_key():
    scores = tp.Epoch(step() ** tp.Accuracy() ** tp.Log("accuracy"), plain_net(), [samples(8)])
    run(scores ** tp.Select("accuracy") ** tp.EarlyStop(1))
    with pytest.raises(tp.PipelineError, match="cannot tell whether a higher value is better"):
        run(scores ** Negated("accuracy") ** tp.EarlyStop(1))


def test_uneven_slices_of_a_batch_are_weighted_by_their_own_samples():
    inputs, targets = samples(10)
    net, expected = plain_net(), plain_net()
    optimizer = sgd(net)
    loss = tp.Step(forward=lambda module, batch: cross_entropy(module(batch[0]), batch[1]))
    learn = loss ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer, accumulate=2)
    slices = tp.Lambda(lambda batch: list(zip(batch[0].split([8, 2]), batch[1].split([8, 2]))))
    run(tp.Epoch(slices ** tp.ToAll(learn), net, [(inputs, targets)]))
    cross_entropy(expected(inputs), targets).backward()
    sgd(expected).step()
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


def test_the_node_protocol_has_at_most_eight_methods():
    methods = [name for name, value in vars(Node).items() if inspect.isroutine(value) or isinstance(value, property)]
    assert 0 < len([name for name in methods if not name.startswith("__")]) <= 8


def test_no_file_asks_for_the_class_of_another_files_node():
    trees = {path: ast.parse(path.read_text()) for path in Path(tp.__file__).parent.rglob("*.py")}
    classes = [(path, each) for path, tree in trees.items() for each in tree.body if isinstance(each, ast.ClassDef)]
    homes = {each.name: path for path, each in classes if each.name.endswith("Node")}
    asked = [
        (path, name.id)
        for path, tree in trees.items()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in ("isinstance", "issubclass")
        for name in ast.walk(call.args[1])
        if isinstance(name, ast.Name) and name.id in homes
    ]
    assert asked and [(path.name, name) for path, name in asked if homes[name] != path] == []


def test_a_summed_loss_is_averaged_per_sample_only_while_its_values_are_kept():
    class Cap(tp.Operation):
        traits = tp.Traits(keeps_direction=True)

        def forward(self, loss):
            return loss.clamp(max=1.0)

    def mean(between):
        step = tp.Step(torch.nn.L1Loss(reduction="sum"))
        chain = step ** tp.Select("loss") ** between ** tp.Mean() ** tp.Log("loss")
        return tp.Epoch(chain, torch.nn.Identity(), [(torch.zeros(4), torch.full((4,), 3.0))]).run()["loss"]

    assert (mean(tp.Detach()), mean(Cap())) == (3, 1)
