"""find, replace and without."""

import pytest
import torch

import torchpipe as tp
from tests.core.operators import Doubling, Patience
from tests.helpers import Spy, assert_same_weights, batches, learn, plain_net, report, run, sgd, step


def build(clip, *stop, **options):
    net = plain_net()
    opt = sgd(net)
    train = tp.Epoch(step() ** tp.Split(learn(opt, tp.ClipGrad(clip)), report()), net, batches())
    valid = tp.Pipeline(tp.Epoch(step() ** report(), net, batches()), tp.Select("loss"), *stop)
    return tp.Loop(train, Doubling(valid), epochs=3, progress=False, **options), net


def test_an_edited_loop_equals_one_that_was_written_so_and_the_original_stays():
    loop, net = build(1.0, Patience(0))
    before = repr(loop)
    edited = loop.replace(tp.ClipGrad, tp.ClipGrad(0.1)).without(Patience)
    written, expected = build(0.1)
    assert (repr(edited), str(edited), repr(loop)) == (repr(written), str(written), before)
    assert dict(edited.run()) == dict(written.run())
    assert_same_weights(net, expected)
    assert not loop.history and loop.run().stop_reason == "no gain"
    assert not loop.without(Patience).history


def test_find_goes_by_class_instance_chain_or_function():
    mean, part = tp.Mean(), tp.Select(0) ** tp.Detach()
    chain = abs ** tp.Split(mean, tp.Every(2, part ** tp.Mean()), tp.If(bool, abs))
    assert [found is mean for found in chain.find(tp.Accumulator)] == [True, False]
    assert chain.find(mean) == [mean] and chain.find(part) == [part]
    assert len(chain.find(abs)) == 2 and chain.find(tp.Log) == []
    assert [log.name for log in build(1.0)[0].find(tp.Log)] == ["loss", "accuracy"] * 2
    assert repr(chain.replace(part, float).without(abs)) == (
        "Split(Mean(), Every(2, Lambda(float) ** Mean()), If(bool, Pipeline()))"
    )


def test_the_new_chain_may_hold_the_target_and_starts_blank():
    total, spy = tp.Sum(), Spy()
    chain = total ** tp.Log("sum")
    chain(5)
    edited = chain.replace(total, spy**total)
    edited(1)
    assert (edited.finish(), chain.finish(), spy.seen) == ({"sum": 1}, {"sum": 5}, [1])


def test_an_edited_epoch_is_checked_again():
    net = plain_net()
    update = learn(sgd(net))
    train = tp.Epoch(step() ** tp.Split(update, report()), net, batches())
    assert list(run(train.without(update))) == ["valid/loss", "valid/accuracy"]
    assert_same_weights(net, plain_net())
    with pytest.raises(tp.PipelineError, match="no Backward"):
        train.without(tp.Backward)


def test_a_stage_that_is_taken_out_is_gone():
    loop, _ = build(1.0)
    assert loop.without(Doubling).stages == loop.stages[:1]


@pytest.mark.parametrize("whole", [tp.Mean() ** abs, build(1.0)[0], build(1.0)[0].stages[0]], ids=type)
def test_nothing_to_replace_is_an_error(whole):
    with pytest.raises(tp.PipelineError, match="There is no EMA"):
        whole.without(tp.EMA)
    with pytest.raises(tp.PipelineError, match=r"There is no Mean\(\)"):
        whole.replace(tp.Mean(), torch.neg)


def test_assigning_to_a_loop_works_or_raises(tmp_path):
    loop, _ = build(1.0)
    with pytest.raises(AttributeError):
        loop.stages = (*loop.stages, print)
    loop.run_dir = tmp_path
    loop.run()
    assert list(tmp_path.glob("checkpoints/*.pt"))
