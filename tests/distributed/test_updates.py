"""Updates in which the ranks do different things, against plain PyTorch on the joined batch."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

import torchpipe as tp
from tests.distributed.test_placement import refusal
from tests.distributed.test_ranks import on_all
from tests.helpers import assert_same_weights, batches, plain_net, run, samples, sgd, update
from torchpipe.distributed import gather, launch, rank, reducer, world_size

pytestmark = pytest.mark.timeout(150)


def classify(net, batch):
    return cross_entropy(net(batch[0]), batch[1])


def plain_loop(groups, forward=classify, clip=None):
    """One step for each group of batches. Returns the model, and each step's loss."""
    net, losses = plain_net(), []
    optimizer = sgd(net, momentum=0.5)
    for group in groups:
        optimizer.zero_grad()
        losses.append(forward(net, tuple(map(torch.cat, zip(*group)))))
        losses[-1].backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()
    return net, [loss.item() for loss in losses]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rank_that_skips_a_batch_joins_the_update_of_the_others(accumulate):
    data = batches(12)
    skipped = (0, 3, 6, 11)  # of either rank, and at either place in an accumulation

    def job():
        net = plain_net()
        optimizer = sgd(net, momentum=0.5)

        def forward(net, batch):
            return tp.SKIP if 2 * tp.context().batch + rank() in skipped else classify(net, batch)

        schedule = tp.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0))
        learning = update(optimizer, tp.ClipGrad(0.2), accumulate=accumulate) ** schedule
        counted = (lambda _: 1.0) ** tp.Split(tp.Sum() ** tp.Log("batches"), tp.Mean(every=2) ** tp.Log("ones"))
        history = run(tp.Epoch(tp.Step(forward=forward) ** learning**counted, net, data))
        return net, history["train/batches"][0]

    size = 2 * accumulate
    groups = [[data[at] for at in range(start, start + size) if at not in skipped] for start in range(0, 12, size)]
    for net, count in on_all(job):
        assert_same_weights(net, plain_loop(groups, clip=0.2)[0], 1e-6)
        assert count == 8


def test_a_skip_is_refused_where_the_update_needs_every_ranks_loss():
    def job():
        net = plain_net()
        step = tp.Step(forward=lambda net, batch: tp.SKIP if rank() else classify(net, batch))
        run(tp.Epoch(step ** update(torch.optim.LBFGS(net.parameters())), net, batches(2)))

    with pytest.raises(tp.PipelineError, match=r"Only some ranks skip Backward.*needs its loss.*mean_over_ranks"):
        launch(job, 2)


def test_a_rank_may_skip_one_of_two_losses():
    def job(first):
        net = plain_net()
        optimizer, step = sgd(net, momentum=0.5), tp.Step(forward=classify)
        second = step ** (lambda loss: tp.SKIP if rank() == first else loss) ** tp.Backward()
        run(
            tp.Epoch(
                tp.ZeroGrad(optimizer) ** tp.Split(step ** tp.Backward(), second) ** tp.Optimize(optimizer), net, data
            )
        )
        return net

    data = batches(4)
    for first in (0, 1):

        def forward(net, batch, first=first):
            return classify(net, batch) + classify(net, [part.chunk(2)[1 - first] for part in batch]) / 2

        for net in on_all(lambda first=first: job(first)):
            assert_same_weights(net, plain_loop([data[:2], data[2:]], forward)[0], 1e-6)


class Cached(torch.autograd.Function):
    """Its backward calls ``backward`` for each chunk, as GradCache does."""

    @staticmethod
    def forward(ctx, anchor, net, batch):
        ctx.net, ctx.batch = net, batch
        return classify(net, batch)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            for chunk in zip(*(part.chunk(2) for part in ctx.batch)):
                (classify(ctx.net, chunk) / 2).backward(gradient)
        return None, None, None


def cached(net, batch):
    return Cached.apply(torch.zeros((), requires_grad=True), net, batch)


def reentrant(net, batch):
    return cross_entropy(checkpoint(net[1:], net[0](batch[0]), use_reentrant=True), batch[1])


@pytest.mark.parametrize("forward, overlaps", [(classify, True), (cached, False), (reentrant, False)])
def test_buckets_start_during_backward_unless_it_is_nested(forward, overlaps, monkeypatch):
    def job():
        net, started, start = plain_net(), [], reducer._Bucket.start
        monkeypatch.setattr(reducer, "BUCKET_BYTES", 1)
        monkeypatch.setattr("torchpipe.distributed.wire.MOST_BYTES", 50)  # the weights go through gloo, not the biases
        monkeypatch.setattr(
            reducer._Bucket, "start", lambda it: started.append(reducer.backward_pass_id()) or start(it)
        )
        run(tp.Epoch(tp.Step(forward=forward) ** update(sgd(net, momentum=0.5)), net, data))
        return net, [each >= 0 for each in started]

    data = batches(6)
    for net, in_backward in on_all(job):
        assert_same_weights(net, plain_loop([data[:2], data[2:4], data[4:]])[0], 1e-6)
        assert in_backward == [False] * 4 + [overlaps] * 8


def info_nce(net, batch):
    queries, keys = (normalize(net(each)) for each in (batch[0], batch[0].roll(1, 1)))
    scores = queries @ gather(keys).T
    return (scores.logsumexp(1) - (queries * keys).sum(1)).mean()


def test_gathered_negatives_equal_the_joined_batch_when_ranks_are_short_or_out_of_data():
    def job():
        net, step, feed = plain_net(), tp.Step(forward=info_nce), tp.Feed(samples(17), 12 // world_size())
        train = tp.Epoch(step ** update(sgd(net, momentum=0.5)), net, feed)
        history = run(train, tp.Epoch(step ** tp.Mean() ** tp.Log("loss"), net, feed))
        return net, history["valid/loss"][0]

    parts = list(zip(*(column.split(12) for column in samples(17))))
    expected, _ = plain_loop([[part] for part in parts], info_nce)
    loss = sum(info_nce(expected, part).item() * len(part[0]) for part in parts) / 17
    for net, valid in on_all(job, 3):
        assert_same_weights(net, expected, 1e-6)
        assert valid == pytest.approx(loss)


def test_gather_joins_rows_of_different_counts_outside_a_chain():
    def job():
        rows = torch.full((rank() + 1, 2), float(rank()), requires_grad=True)
        joined = gather(rows)
        (joined.sum() * (rank() + 1)).backward()
        told = refusal(lambda: gather(torch.zeros(1, rank())))
        return joined[:, 0].tolist(), rows.grad.unique().tolist(), "Pad them" in told[rank()]

    assert on_all(job) == [([0, 1, 1], [3], True)] * 2
    with pytest.raises(tp.PipelineError, match=r"number\[None\]"):
        gather(torch.zeros(()))


def test_weights_that_part_later_are_found_when_the_epoch_ends(tmp_path):
    def job():
        net = plain_net()

        def nudge(_):
            net[2].bias.detach().add_(0.01 * rank() * (tp.context().step == 3))

        train = tp.Epoch(tp.Step(forward=classify) ** update(sgd(net)) ** nudge, net, batches(4))
        return refusal(lambda: run(train, epochs=3))

    assert all("end of epoch 1, the ranks hold different values of '2.bias'" in told for told in launch(job, 2))


def test_a_rank_whose_stream_has_ended_runs_nothing_and_resumes_exactly():
    def job(stops):
        net, state = plain_net(), None
        for updates in stops:
            feed = tp.Feed(Stream(data[:1] if rank() else data[1:]), sharded=True)
            loop = tp.Loop(
                tp.Epoch(tp.Step(forward=classify) ** update(sgd(net, momentum=0.5)), net, feed), progress=False
            )
            if state is not None:
                loop.load_state_dict(state)
            loop.run(updates=updates)
            state = loop.state_dict()
        return net

    data = batches(5)
    expected, _ = plain_loop([data[:2], *([batch] for batch in data[2:])])
    for unbroken, resumed in on_all(lambda: (job([4]), job([2, 4]))):
        assert_same_weights(unbroken, expected, 1e-6)
        assert_same_weights(resumed, unbroken)


class Stream:
    def __init__(self, items):
        self.items, self.taken = items, 0

    def __iter__(self):
        while self.taken < len(self.items):
            self.taken += 1
            yield self.items[self.taken - 1]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def test_a_loss_over_all_gathered_rows_counts_each_row_once():
    def clip(net, batch):
        left, right = gather(net(batch[0])), gather(net(batch[0].flip(1)))
        return cross_entropy(left @ right.T, torch.arange(len(left)))

    def job():
        net = plain_net()
        chain = tp.Step(forward=clip) ** update(sgd(net), accumulate=2) ** tp.Mean() ** tp.Log("loss")
        return net, run(tp.Epoch(chain, net, tp.Feed(samples(28), 8 // world_size())))["train/loss"][0]

    (net, loss), (expected, expected_loss) = launch(job, 2), job()
    assert_same_weights(net, expected, 1e-6)
    assert loss == pytest.approx(expected_loss)


def test_a_rank_that_skips_keeps_count_for_what_follows_the_update():
    def job(condition=None):
        net = plain_net()
        ema = tp.EMA(net, 0.5)
        step = tp.Step(forward=lambda net, batch: tp.SKIP if batch[0].equal(data[1][0]) else classify(net, batch))
        later = tp.Every(2, ema) if condition is None else tp.If(condition, tp.Every(2, ema))
        run(tp.Epoch(step ** update(sgd(net)) ** later, net, data if world_size() > 1 else joined))
        return ema.module

    data = batches(6)
    joined = [data[0], *(tuple(map(torch.cat, zip(*data[at : at + 2]))) for at in (2, 4))]
    for average in on_all(job):
        assert_same_weights(average, job(), 1e-6)
    with pytest.raises(tp.PipelineError, match=r"If.* would not act on all ranks"):
        launch(lambda: job(lambda loss: loss > 0), 2)


def test_a_lazy_layer_is_refused_with_its_repair():
    def job():
        net = nn.LazyLinear(3)
        return refusal(lambda: run(tp.Epoch(tp.Step(forward=classify) ** update(sgd(net)), net, batches(2))))

    assert all("Run one batch" in told for told in launch(job, 2))


def test_stop_on_nan_after_the_step_ends_all_ranks_with_that_batch():
    def job():
        def forward(net, batch):
            seen.append(tp.context().batch)
            is_bad = rank() == 1 and tp.context().batch == 2
            return classify(net, batch), torch.tensor(torch.nan if is_bad else 0.0)

        net, seen = plain_net(), []
        chain = tp.Step(forward=forward) ** tp.Split(tp.Select(0) ** update(sgd(net, momentum=0.5)), tp.StopOnNan())
        run(tp.Epoch(chain, net, data))
        return net, seen

    data = batches(12)
    for net, seen in on_all(job):
        assert seen == [0, 1, 2]
        assert_same_weights(net, plain_loop([data[start : start + 2] for start in (0, 2, 4)])[0], 1e-6)
