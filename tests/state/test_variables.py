"""What a run changes in closures, on layers and on operators is in its checkpoints."""

import collections
import copy
import io
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, plain_net, sgd, step, update

CALLS = 0


def in_a_closure(net):
    calls, is_odd = 0, False

    def scale(loss):
        nonlocal calls, is_odd
        calls, is_odd = calls + 1, not is_odd
        return loss * (1 + is_odd) / calls

    return scale


def in_a_global(net):
    globals()["CALLS"] = 0

    def scale(loss):
        global CALLS
        CALLS += 1
        return loss / CALLS

    return scale


def in_containers(net):
    count, seen, space = [0], collections.Counter(), types.SimpleNamespace(total=0.0)

    def scale(loss):
        count[0] += 1
        seen[count[0] % 3] += 1
        space.total += loss.item()
        return loss * seen[1] / count[0] / space.total

    return scale


def in_lists_that_are_read(net):
    window, losses = collections.deque(maxlen=3), []

    def scale(loss):
        window.append(loss.item())
        losses.append(loss.item())
        return loss * min(losses) / sum(window)

    return scale


def in_arrays(net):
    running, small, large, rebound = torch.ones(()), np.ones(3), np.ones(200_000), 1.0

    def scale(loss):
        nonlocal rebound
        rebound = 0.9 * rebound + loss.detach()
        running.lerp_(loss.detach(), 0.3)
        small[0] += 1
        large[tp.context().step] = loss.item()
        return loss / running / rebound / float(small.sum()) * float(large[:20].mean())

    return scale


def on_an_operator(net):
    class Decay(tp.Operation):
        factor = 1.0

        def forward(self, loss):
            self.factor *= 0.8
            return loss * self.factor

    return Decay()


def on_layers(net):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.zeros(3), persistent=False)
            self.hidden = torch.zeros(3)

        def forward(self, logits):
            self.hidden = 0.5 * self.hidden.detach() + logits.mean(0)
            self.offset += logits.detach().std(0)
            return logits + self.hidden + 0.1 * self.offset

    net.extend([nn.Dropout(0.0), Remembering()])

    def anneal(loss):
        if tp.context().step == 3:
            net[3].p = 0.5
        return loss

    return anneal


def beside_a_handle(net):
    class Lazy:
        def __init__(self):
            self.calls, self.is_open, self.file = 0, False, None

        def __call__(self, loss):
            if not self.is_open:
                self.file, self.is_open = io.StringIO(), True
            self.calls += 1
            self.file.write("called")
            return loss / self.calls

    return Lazy()


KINDS = [
    in_a_closure,
    in_a_global,
    in_containers,
    in_lists_that_are_read,
    in_arrays,
    on_an_operator,
    on_layers,
    beside_a_handle,
]


def build(make, folder=None):
    net = plain_net()
    chain = step() ** tp.Select("loss") ** make(net) ** update(sgd(net))
    run_dir = folder and tp.RunDir(folder, resume=True, source=False)
    return tp.Loop(tp.Epoch(chain, net, batches()), run_dir=run_dir, progress=False), net


def trained(make, epochs, folder=None):
    loop, net = build(make, folder)
    loop.run(epochs)
    return net


@pytest.mark.parametrize("make", KINDS)
def test_a_resumed_run_equals_the_unbroken_one(make, tmp_path):
    trained(make, 1, tmp_path)
    trained(make, 2, tmp_path)
    assert_same_weights(trained(make, 3, tmp_path), trained(make, 3))


@pytest.mark.parametrize("make", [in_a_closure, in_containers, in_lists_that_are_read, on_an_operator, on_layers])
def test_loading_an_earlier_state_takes_later_changes_back(make):
    loop, net = build(make)
    start = loop.state_dict()
    loop.run(2)
    loop.load_state_dict(start)
    loop.run(3)
    assert_same_weights(net, trained(make, 3))


def test_each_rank_keeps_its_own_values(tmp_path):
    def on_each():
        def total_after(epochs, folder):
            total = 0.0

            def add(loss):
                nonlocal total
                total += loss.item()
                return loss

            trained(lambda net: add, epochs, tmp_path / folder)
            return total

        total_after(1, "broken")
        assert total_after(2, "broken") == total_after(2, "unbroken")

    tp.distributed.launch(on_each, 2)


def test_an_itertools_count_and_a_dict_with_paths_as_keys_are_restored(tmp_path):
    def launch(epochs):
        counter, by_path = itertools.count(10, 2), {}

        def note(loss):
            by_path[tmp_path] = by_path.get(tmp_path, 0) + 1
            next(counter)
            return loss

        build(lambda net: note, tmp_path)[0].run(epochs)
        return next(counter), by_path

    launch(1)
    assert launch(2) == (30, {tmp_path: 10})


def test_a_list_that_only_collects_and_values_that_only_the_script_changes_are_no_state(tmp_path):
    def launch(epochs, factor):
        seen, settings = [], {"factor": None}

        def note(loss):
            seen.append((settings["factor"], len(seen)))
            return loss

        loop, _ = build(lambda net: note, tmp_path)
        loop.state_dict()
        settings["factor"] = factor
        loop.run(epochs)
        return seen

    launch(1, 1)
    assert launch(2, 2) == [(2, count) for count in range(5)]


def test_a_module_that_the_run_makes_is_refused_at_the_first_checkpoint(tmp_path):
    def copying(net):
        teacher = None

        def keep(loss):
            nonlocal teacher
            teacher = copy.deepcopy(net)
            return loss

        return keep

    def loading(net):
        teacher = copy.deepcopy(net)
        return tp.Split(lambda _: teacher.load_state_dict(net.state_dict()))

    with pytest.raises(tp.CheckpointError, match=r"new Sequential in train/Lambda.fn.teacher.*before the Loop"):
        trained(copying, 1, tmp_path / "copying")
    assert_same_weights(trained(copying, 1), trained(loading, 1, tmp_path / "loading"))


def test_state_that_cannot_be_stored_is_refused_before_training(tmp_path):
    class Guarded:
        def state_dict(self):
            return {"lock": threading.Lock()}

        def load_state_dict(self, state):
            pass

    guarded = Guarded()
    loop, net = build(lambda net: lambda loss: guarded and loss, tmp_path)
    with pytest.raises(tp.CheckpointError, match=r"Lambda.fn.guarded holds a _thread.lock"):
        loop.run(1)
    assert_same_weights(net, plain_net())
    trained(lambda net: lambda loss: guarded and loss, 1)  # a run without a folder stores nothing
