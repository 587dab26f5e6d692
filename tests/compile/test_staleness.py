"""Whatever changes between two batches, a compiled run gives the eager result."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, sgd, training
from torchpipe.compile import compiled_step

GAIN = 1.0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.weights = 1.0, torch.ones(8)

    def forward(self, x):
        return x * self.factor * self.weights * GAIN


class Annealed(tp.Step):
    beta = 1.0

    def forward(self, module, sample):
        return (self.beta * self.criterion(module(sample[0].to(self.device)), sample[1]),)


def load_other_weights(net, optimizer, **_):
    net.load_state_dict({key: value / 2 for key, value in net.state_dict().items()})
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["momentum_buffer"] += 1
    optimizer.load_state_dict(state)


def flip(parameter):
    parameter.grad.neg_()


CHANGES = {
    "learning rate": lambda optimizer, **_: optimizer.param_groups[0].update(lr=0.3),
    "momentum": lambda optimizer, **_: optimizer.param_groups[0].update(momentum=0.2),
    "step attribute": lambda step, **_: setattr(step, "beta", 0.25),
    "criterion attribute": lambda step, **_: setattr(step.criterion, "label_smoothing", 0.3),
    "module attribute": lambda net, **_: setattr(net[2], "factor", 3.0),
    "tensor attribute": lambda net, **_: setattr(net[2], "weights", torch.arange(8.0)),
    "global": lambda **_: globals().update(GAIN=2.0),
    "frozen": lambda net, **_: net[0].weight.requires_grad_(False),
    "unfrozen": lambda net, **_: net[0].bias.requires_grad_(True),
    "eval mode": lambda net, **_: net[1].eval(),
    "batch shape": lambda data, **_: data.extend(batches(5, 11)),
    "checkpoint": load_other_weights,
    "replaced layer": lambda net, **_: net.__setitem__(3, nn.ReLU()),
    "replaced forward": lambda net, **_: setattr(net[3], "forward", torch.sin),
    "replaced data": lambda net, **_: setattr(net[4].weight, "data", torch.randn(8, 3).t()),
    "forward hook": lambda net, **_: net[0].register_forward_hook(lambda module, inputs, output: output * 2),
    "forward pre-hook": lambda net, **_: net.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
    "gradient hook": lambda net, **_: net[0].weight.register_hook(lambda gradient: gradient * 5),
    "accumulation hook": lambda net, **_: net[0].weight.register_post_accumulate_grad_hook(flip),
    "optimizer hook": lambda optimizer, net, **_: optimizer.register_step_pre_hook(lambda *_: flip(net[0].weight)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_change_between_epochs_is_seen(dynamic, change, compiled, monkeypatch):
    if dynamic:
        monkeypatch.setattr("torchpipe.compile.dynamic_axes.MAX_STATIC_SIZES", 0)

    def run(compile, change=CHANGES[change]):
        net, step, data = network(nn.BatchNorm1d(8), Scaled()), Annealed(nn.CrossEntropyLoss()), batches()
        net[0].bias.requires_grad_(False)
        optimizer = sgd(net)
        epoch = training(net, compile, optimizer, step, data)
        epoch.run()
        try:
            change(net=net, optimizer=optimizer, step=step, data=data)
            return epoch.run(), net.state_dict()
        finally:
            globals().update(GAIN=1.0)

    _, changed = assert_as_eager(run)
    torch.manual_seed(0)
    _, unchanged = run(False, lambda **_: None)
    assert compiled
    assert any(not torch.allclose(changed[key], unchanged[key], atol=1e-4) for key in changed)


def test_a_closure_is_read_afresh():
    def run(compile):
        net, weight = network(), 1.0
        step = tp.Step(
            forward=lambda module, sample: (weight * functional.cross_entropy(module(sample[0]), sample[1]),)
        )
        epoch = training(net, compile, step=step)
        epoch.run()
        weight = 0.1
        return epoch.run(), net.state_dict()

    assert_as_eager(run)


def test_schedules_logs_and_tensors_that_change_need_no_new_graph(compiled):
    def run(compile):
        net, step = network(), Annealed(functional.cross_entropy)
        step.beta, optimizer = torch.tensor(1.0), sgd(net)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=12)

        def anneal(loss):
            step.beta = step.beta * 0.9
            return loss

        chain = step ** tp.Select(0) ** tp.Backward() ** tp.Optimize(optimizer) ** tp.ZeroGrad(optimizer)
        chain = chain ** tp.Schedule(scheduler) ** anneal ** tp.Log("loss")
        history = tp.Loop(tp.Epoch(chain, net, batches(), compile=compile), epochs=3, progress=False).run()
        return history["train/loss"], net.state_dict()

    assert_as_eager(run)
    assert len(compiled) == 1


def test_side_effects_happen_once_per_batch(compiled):
    class Recording(tp.Step):
        def forward(self, module, sample):
            self.last = module(sample[0])
            self.total += self.last.detach().sum()
            return (functional.cross_entropy(self.last, sample[1]) * random.uniform(0.5, 1),)

    def run(compile):
        random.seed(0)
        step = Recording()
        step.total = torch.zeros(())
        return training(network(), compile, step=step).run(), step.last, step.total

    assert_as_eager(run)
    assert len(compiled) == 1


def test_a_counter_is_right_and_its_retraces_are_bounded(compiled, monkeypatch):
    monkeypatch.setattr(compiled_step, "PATIENCE", 64)

    class Counting(tp.Step):
        calls = 0

        def forward(self, module, sample):
            self.calls += 1
            return (functional.cross_entropy(module(sample[0]), sample[1]) / self.calls,)

    def run(compile):
        step = Counting()
        return training(network(), compile, step=step, data=batches(*[4] * 24)).run(), step.calls

    assert assert_as_eager(run, warns="step.calls went from 15 to 16")[1] == 24
    assert not compiled


def test_a_rare_shape_is_compiled_only_once_it_has_come_up_often(compiled, monkeypatch):
    monkeypatch.setattr(compiled_step, "PATIENCE", 3)
    epoch, counts = training(network(), True, data=batches(8, 8, 3)), []
    for _ in range(4):
        epoch.run()
        counts.append(len(compiled))
    assert counts == [1, 1, 2, 2]


def test_the_context_is_read_afresh(compiled):
    def forward(module, sample):
        where = tp.context()
        return (functional.cross_entropy(module(sample[0]), sample[1]) * (where.epoch + where.training),)

    def run(compile):
        loop = tp.Loop(training(network(), compile, step=tp.Step(forward=forward)), epochs=2, progress=False)
        return loop.run()["train/loss"]

    assert_as_eager(run)
    assert len(compiled) == 2


def test_a_step_may_log_and_stays_one_graph(compiled):
    def forward(module, sample):
        loss = functional.cross_entropy(module(sample[0]), sample[1])
        tp.context().log("inner", {"loss": loss, "rows": len(sample[0])})
        return (loss.mul_(2),)

    def run(compile):
        return dict(
            tp.Loop(training(network(), compile, step=tp.Step(forward=forward)), epochs=2, progress=False).run()
        )

    assert len(assert_as_eager(run)["train/inner/loss"]) == 8
    assert len(compiled) == 1


def branching(loss):
    return loss * 2 if loss > 1.1 else loss


def mixing(loss):
    return loss * np.random.rand()


def printing(loss):
    print("here")
    return loss


@pytest.mark.parametrize("finish", [branching, mixing, printing])
def test_a_break_in_the_trace_gives_the_eager_result_and_one_warning_that_names_its_line(finish, capsys):
    def run(compile):
        np.random.seed(0)
        net = network()
        step = tp.Step(forward=lambda module, sample: (finish(functional.cross_entropy(module(sample[0]), sample[1])),))
        history = tp.Loop(training(net, compile, step=step), epochs=2, progress=False).run()
        return dict(history), net.state_dict(), len(capsys.readouterr().out)

    assert_as_eager(run, warns=f"{__file__}:{finish.__code__.co_firstlineno + 1}")


def test_a_backward_hook_on_a_module_fires():
    def run(compile):
        net = network()
        epoch = training(net, compile)
        epoch.run()
        net[2].register_full_backward_hook(lambda module, to_inputs, _: (to_inputs[0] * 3,))
        return epoch.run(), net.state_dict()

    assert_as_eager(run, warns="in stretches")


def test_a_hook_for_all_modules_fires():
    def run(compile):
        epoch = training(network(), compile)
        epoch.run()
        with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2):
            return epoch.run()

    assert_as_eager(run, warns="for all modules")


def test_a_fault_in_the_step_is_raised_as_it_is_and_compiling_continues(compiled):
    data = [(torch.ones(2, 5), torch.zeros(2).long())]
    epoch = training(network(), True, data=data)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        epoch.run()
    data[:] = batches()
    epoch.run()
    assert compiled


def test_a_dropped_epoch_frees_its_model(compiled):
    net = network()
    training(net, True).run()
    weight = weakref.ref(net[0].weight)
    del net
    compiled.clear()
    gc.collect()
    gc.collect()
    assert weight() is None


def replace_forward(kind):
    kind.forward = lambda self, x: nn.Linear.forward(self, x) * 3


def replace_code(kind):  # as %autoreload does
    kind.activation.__code__ = (lambda self, x: x.sin()).__code__


def replace_property(kind):
    kind.gain = property(lambda self: 5)


def override_in_subclass(kind):
    kind.activation = lambda self, x: x.cos()


@pytest.mark.parametrize("replace", [replace_forward, replace_code, replace_property, override_in_subclass])
def test_a_method_that_is_replaced_on_its_class(replace):
    def run(compile):
        class Base(nn.Linear):
            gain = property(lambda self: 2)

            def activation(self, x):
                return x.tanh()

        class Layer(Base):
            def forward(self, x):
                return self.activation(super().forward(x)) * self.gain

        epoch = training(network(Layer(8, 8)), compile)
        first = epoch.run()
        replace(Layer)
        return first, epoch.run()

    assert_as_eager(run)
