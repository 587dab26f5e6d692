"""Users' operators and the stage operators on real processes, against one process."""

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.core.operators import Doubling, Patience
from tests.distributed.test_ranks import assert_close, feed, on_all
from tests.helpers import Spy, learn, plain_net, report, run, sgd, step, values
from tests.optim.test_per_update import add_noise, clamp
from torchpipe.distributed import launch, rank

pytestmark = pytest.mark.timeout(150)


def test_the_whole_language_equals_one_process():
    def trained():
        net = plain_net()
        torch.manual_seed(rank())
        opt = sgd(net)
        shared = (lambda loss: tp.context().mean_over_ranks(loss)) ** tp.Mean() ** tp.Log("shared")
        backward = tp.Select(0) ** tp.Split(shared) ** (lambda loss: (loss, loss * 2)) ** tp.ToAll(tp.Backward())
        update = backward ** tp.PerUpdate(add_noise) ** tp.Optimize(opt, 2) ** tp.PerUpdate(Doubling(clamp))
        train = tp.Epoch(step() ** tp.ZeroGrad(opt) ** update, net, feed(26))
        best = tp.Select(0) ** tp.OnBest(tp.Mean() ** tp.Log("bests"))
        valid = tp.Epoch(step() ** tp.Split(report(), best), net, feed(14))
        stages = tp.AtStart(valid), tp.Repeat(2, train), valid ** tp.Select("loss") ** Patience(9), tp.AtEnd(valid)
        loop = tp.Loop(*stages, progress=False)
        loop.run(updates=7)
        history = loop.run(updates=12)
        return net.state_dict(), dict(history)

    first, second = on_all(trained)
    assert_close(first, second, 0)
    assert_close(first, trained())
    assert len(first[1]["train/shared"]) == 5


def test_a_rank_that_is_out_of_evaluation_data_did_not_come():
    def means():
        spy = Spy(lambda batch: tp.context().mean_over_ranks(batch.float().mean()))
        tp.Epoch(spy, nn.Identity(), tp.Feed(torch.arange(5), 2)).run()
        return spy.seen

    assert on_all(means) == [[1.5, None], [1.5]]


def test_on_main_runs_on_rank_zero_and_its_failure_fails_all():
    class Unpicklable(Exception):
        pass

    def fail(_):
        raise Unpicklable("upload")

    def outcome():
        spy = Spy(lambda _: rank())
        run(tp.Epoch(tp.OnMain(spy), nn.Identity(), feed(12)) ** tp.OnMain(spy))
        with pytest.raises(Exception, match="upload") as caught:
            run(values(1) ** tp.OnMain(fail))
        return spy.seen, type(caught.value).__name__

    assert on_all(outcome) == [([0, 0, 0], "Unpicklable"), ([], "RuntimeError")]


def test_a_stop_on_one_rank_ends_a_repeat_on_all():
    def passes():
        net, spy = plain_net(), Spy()
        stop = tp.If(lambda _: rank() == 1, lambda _: tp.context().stop("mine"))
        history = run(tp.Repeat(3, tp.Epoch(step() ** learn(sgd(net)), net, feed()) ** spy**stop))
        return len(spy.seen), history.stop_reason

    assert on_all(passes) == [(1, "mine")] * 2


def test_each_rank_resumes_its_own_state_and_starts_from_rank_zeros_weights():
    class Own(tp.Stateful):
        def reset(self):
            self.first = tp.context().modules[0][0].weight.sum().item()
            self.total = 0

        def forward(self, batch):
            self.total += batch[0].sum().item()
            return self.first, self.total

    def totals():
        def loop():
            spy = Spy()
            return tp.Loop(tp.Epoch(Own() ** spy, plain_net(rank()), feed(12)), progress=False), spy.seen

        (first, whole), (second, rest) = loop(), loop()
        first.run(1)
        second.load_state_dict(first.state_dict())
        first.run(2), second.run(2)
        assert rest == whole[2:]
        return rest[-1]

    first, second = on_all(totals)
    assert first[0] == second[0] and first[1] != second[1]


def test_an_epoch_that_has_run_alone_spreads_when_it_is_launched():
    epoch = tp.Epoch((lambda batch: len(batch[0])) ** tp.Sum() ** tp.Log("n"), nn.Identity(), feed(26))
    assert epoch.run() == launch(epoch.run, 2) == {"n": 26}
