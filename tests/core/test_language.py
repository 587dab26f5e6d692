"""The five rules, direct calls, and the flow operators."""

import copy
import pickle
import threading
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchpipe as tp
from tests.helpers import Spy, assert_same_weights, batches, learn, plain_net, report, run, sgd, step


def bracket(operators, data):
    if len(operators) == 1:
        return operators[0]
    cut = data.draw(st.integers(1, len(operators) - 1))
    return bracket(operators[:cut], data) ** bracket(operators[cut:], data)


@given(st.data())
def test_any_bracketing_runs_and_saves_alike(data):
    def train(join):
        net = plain_net()
        opt = sgd(net, momentum=0.9)
        parts = [step(), *learn(opt, accumulate=2), tp.Every(2, tp.Log("now")), tp.Detach(), tp.Mean(), tp.Log("loss")]
        chain = join(parts)
        loop = tp.Loop(tp.Epoch(chain, net, batches()), epochs=2, progress=False)
        assert list(chain) == parts
        return repr(chain), dict(loop.run()), net, loop.state_dict()

    flat, bracketed = train(lambda parts: tp.Pipeline(*parts)), train(lambda parts: bracket(parts, data))
    assert flat[:2] == bracketed[:2]
    assert_same_weights(flat[2], bracketed[2])
    assert flat[3]["chain"] == bracketed[3]["chain"]
    assert flat[3]["ranks"][0]["operators"] == bracketed[3]["ranks"][0]["operators"]


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=8))
def test_operands_never_change(numbers):
    left, right = tp.Every(2, tp.Log("even")) ** tp.Detach(), tp.Sum() ** tp.Log("sum")
    before = pickle.dumps((left, right))
    chain = left**right
    for number in numbers:
        chain(number)
    assert chain.finish()["sum"] == sum(numbers)
    assert pickle.dumps((left, right)) == before
    assert right.finish() == {}


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=6), st.lists(st.integers(-5, 5), min_size=1, max_size=6))
def test_reuse_shares_no_state(first, second):
    total = tp.Sum() ** tp.Log("sum")
    twice = tp.Split(total, torch.neg**total ** tp.Log("negative"))
    epochs = [
        tp.Epoch(twice, nn.Linear(1, 1), list(torch.tensor(numbers)), name=name)
        for name, numbers in (("a", first), ("b", second))
    ]
    for _ in range(2):
        history = run(*epochs)
        assert history["a/sum"] == [sum(first), -sum(first)]
        assert history["b/sum"] == [sum(second), -sum(second)]


def test_a_users_operator_and_step_are_never_copied():
    class Counting(tp.Step):
        def __init__(self):
            self.calls = 0

        def forward(self, module, sample):
            self.calls += 1
            return self.device

    counting, spy = Counting(), Spy()
    run(tp.Epoch(counting**spy, plain_net(), batches(3)), epochs=2)
    assert counting.calls == 6
    assert spy.seen == [torch.device("cpu")] * 6


def test_position_says_when():
    before, per_batch, per_pass, after = (Spy() for _ in range(4))
    chain = before ** step() ** tp.Select("loss") ** per_batch ** tp.Mean() ** per_pass ** tp.Log("loss")
    run(tp.Epoch(chain, plain_net(), batches(3)) ** after, epochs=2)
    assert [len(spy.seen) for spy in (before, per_batch, per_pass, after)] == [6, 6, 2, 2]
    assert after.seen[0] == {"loss": pytest.approx(float(sum(per_batch.seen[:3])) / 3)}


def test_repr_reads_as_written():
    opt = sgd(plain_net())
    chain = step(device="auto") ** tp.Split(tp.Select(loss=0) ** tp.Optimize(opt, accumulate=4), torch.sigmoid)
    assert repr(chain) == (
        "Step(CrossEntropyLoss, device='auto') ** Split(Select(loss=0) ** Optimize(SGD, accumulate=4), sigmoid)"
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_chains_pickle_and_deep_copy(clone):
    net = plain_net()
    opt = sgd(net)
    update = learn(opt) ** tp.Schedule(torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)) ** tp.EMA(net, 0.9)
    chain = step() ** tp.Split(update, report(), tp.Every(2, tp.Select(a=0, b=1) ** tp.Flatten()))
    chain(net, batches()[0])
    chain.finish()
    twin_chain, twin = clone((chain, net))
    for batch in batches():
        chain(net, batch), twin_chain(twin, batch)
    assert chain.finish() == twin_chain.finish()
    assert repr(twin_chain) == repr(chain)
    assert_same_weights(net, twin)


def test_a_chain_of_a_thousand_operators():
    chain = tp.Lambda(lambda value: value + 1)
    for _ in range(999):
        chain = chain ** (lambda value: value + 1)
    assert chain(0) == 1000
    assert repr(chain).count("**") == 999


def test_an_exception_keeps_its_type_and_gains_one_note():
    def explode(data):
        if tp.context().step == 0 and (tp.context().epoch, tp.context().batch) == (1, 2):
            raise ZeroDivisionError("mine")

    epoch = tp.Epoch(step() ** tp.Split(report(), tp.Select(0) ** explode), plain_net(), batches())
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        run(epoch, epochs=3)
    (note,) = caught.value.__notes__
    assert "Lambda(explode) (operator 2 in branch 2 of Split, operator 2 of the chain), epoch 1, batch 2" in note


def test_stop_iteration_from_a_step_is_not_the_end_of_the_data():
    with pytest.raises(StopIteration):
        run(tp.Epoch(tp.Step(forward=lambda *_: next(iter(()))), plain_net(), batches()))


def test_direct_calls_keep_state_until_finish():
    net, twin = plain_net(), plain_net()
    chain = step() ** tp.Split(learn(sgd(net), accumulate=2), report())
    outputs = [chain(net, batch) for batch in batches(3)]
    summary = chain.finish()
    assert outputs[0]._fields == ("loss", "predictions", "targets")
    assert summary == tp.Epoch(step() ** tp.Split(learn(sgd(twin), accumulate=2), report()), twin, batches(3)).run()
    assert_same_weights(net, twin)
    assert chain.finish() == {}


def test_a_chain_called_inside_an_operator_sees_the_running_pass():
    inner = tp.Select(0) ** tp.Log("inner")
    history = run(tp.Epoch(step() ** tp.Lambda(lambda output: inner(output)), plain_net(), batches(2)))
    assert len(history["valid/inner"]) == 2


def test_context_tells_where_an_operator_is():
    net = plain_net()

    def see(_):
        c = tp.context()
        return c.name, c.training, c.epoch, c.batch, c.step, c.updates, c.size, c.rank, c.module is net, len(c.sample)

    spy = Spy(see)
    train = tp.Epoch(step() ** learn(sgd(net), accumulate=2) ** spy, net, batches(3))
    run(train, tp.Epoch(step() ** spy, net, batches(1, 7)), epochs=2)
    assert [row[:7] for row in spy.seen[3:]] == [
        ("valid", False, 0, 0, 3, 2, 7),
        ("train", True, 1, 0, 3, 2, 4),
        ("train", True, 1, 1, 4, 3, 4),
        ("train", True, 1, 2, 5, 3, 4),
        ("valid", False, 1, 0, 6, 4, 7),
    ]
    assert {row[7:] for row in spy.seen} == {(0, True, 2)}
    with pytest.raises(tp.PipelineError, match="only works while a chain runs"):
        tp.context()


def test_loops_in_two_threads_keep_apart():
    results = {}

    def work(name):
        results[name] = run(tp.Epoch(tp.Step(forward=lambda *_: 1) ** tp.Sum() ** tp.Log("n"), net, data, name=name))

    net, data = plain_net(), batches(500, 1)
    threads = [threading.Thread(target=work, args=(name,)) for name in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert {name: dict(history) for name, history in results.items()} == {"a": {"a/n": [500]}, "b": {"b/n": [500]}}


@dataclass
class Point:
    x: int
    y: int


def test_select():
    assert tp.Select(1)((5, 6)) == 6
    assert tp.Select("b", "a")({"a": 1, "b": 2}) == (2, 1)
    assert tp.Select("keys")({"keys": 3}) == 3
    assert tp.Select("y")(Point(1, 2)) == 2
    assert (tp.Select(loss=1, other=0) ** tp.Select("loss"))([7, 8]) == 8


def test_branching_operators():
    assert tp.Split(abs, str)(-1) == -1
    assert tp.Split(abs, str, lambda _: tp.SKIP, return_modified=True)(-1) == (1, "-1", None)
    assert [tp.If(lambda v: v > 0, str, abs)(v) for v in (1, -1)] == ["1", 1]
    assert tp.If(False, str)(1) == 1
    assert tp.ToAll(abs)({"a": -1, "b": -2}) == {"a": 1, "b": 2}
    assert tp.Flatten()((1, [2, (3, "ab")])) == (1, 2, 3, "ab")
    both = tp.Split(tp.Min(), tp.Max(), return_modified=True) ** (lambda pair: pair[1] - pair[0]) ** tp.Log("range")
    assert [both(number) for number in (3, 9, 4)] == [tp.SKIP] * 3
    assert both.finish() == {"range": 6}


def test_skip_ends_only_its_branch():
    after_skip, other = Spy(), Spy()
    tp.Split((lambda _: tp.SKIP) ** after_skip, other)(1)
    assert (after_skip.seen, other.seen) == ([], [1])


def test_every_counts_across_passes():
    spy = Spy()
    run(tp.Epoch(tp.Every(3, spy), plain_net(), list(torch.arange(4))), epochs=3)
    assert spy.seen == [2, 1, 0, 3]


def test_to_leaves_class_labels_alone():
    images, labels = tp.To(torch.float16)((torch.ones(1, dtype=torch.uint8), torch.ones(1, dtype=torch.long)))
    assert (images.dtype, labels.dtype) == (torch.float16, torch.long)
    assert tp.To(torch.float32)(labels).dtype == torch.float32
    assert tp.To("meta")({"a": [labels]})["a"][0].is_meta
