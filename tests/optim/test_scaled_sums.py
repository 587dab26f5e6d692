"""A sum with a factor accumulates to the gradient that the same code gives on one large batch."""

import functools
import queue

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, plain_net, samples, sgd, without_generated_kernels

VARIANCE = torch.tensor(3.0)
SUMS = {
    "one over the batch's size, by chance": lambda errors, _: 0.1 * errors.sum(),
    "half of that, by chance": lambda errors, _: 0.05 * errors.sum(),
    "times a constant tensor": lambda errors, _: errors.sum() * VARIANCE.reciprocal(),
    "terms times a constant tensor": lambda errors, _: (errors * VARIANCE).sum(),
    "two sums times a constant": lambda errors, _: 0.1 * (errors.sum() + errors.exp().sum()),
    "two sums times a constant tensor": lambda errors, _: (errors.sum() + errors.exp().sum()) * VARIANCE.reciprocal(),
    "halved": lambda errors, _: errors.sum() / 2,
}
MEANS = {
    "means of columns over their number": lambda errors, y: (errors.sum(0) / (y >= 0).sum()).sum() / 3,
    "means of columns times one over their number": lambda errors, y: (errors / len(y)).sum(0).sum() * (1 / 3),
    "times one over a count tensor": lambda errors, y: errors[y > 0].sum() * (y > 0).sum().reciprocal(),
    "one over the batch's size": lambda errors, _: 1 / len(errors) * errors.sum(),
    "a weight over the batch's size": lambda errors, _: 0.3 / len(errors) * errors.sum(),
    "one over a count": lambda errors, y: 1 / int((y > 0).sum()) * errors[y > 0].sum() * 0.5,
    "over a count": lambda errors, y: errors[y > 0].sum() / max(1, int((y > 0).sum())),
    "two sums times one over the size": lambda errors, _: (errors.sum() + errors.exp().sum()) * (1 / len(errors)),
    "two sums times one over a tensor": lambda errors, y: (errors.sum() + errors.exp().sum()) * (1 / y.sum()),
    "terms times one over the size": lambda errors, _: (errors * (1 / len(errors))).sum(),
}
LOSSES = SUMS | MEANS


def data():
    inputs, labels = samples(27)
    labels[0] = 1
    return inputs, labels


def trained(forward, batches=None, net=None, window=3, **options):
    net = plain_net() if net is None else net
    chain = tp.Step(forward=forward) ** learn(sgd(net, 0.01), accumulate=window)[1:]
    tp.Epoch(chain, net, batches or tp.Feed(data(), 10), **options).run()
    return net


def by_hand(forward, batch=None, net=None):
    net = plain_net() if net is None else net
    forward(net, batch or data()).backward()
    sgd(net, 0.01).step()
    return net


def loss(name, net, batch):
    return LOSSES[name](net(batch[0]).square(), batch[1])


@pytest.mark.parametrize("name", LOSSES)
def test_accumulation_equals_one_large_batch(name):
    forward = functools.partial(loss, name)
    assert_same_weights(trained(forward), by_hand(forward), 1e-6)


@pytest.mark.parametrize("options", [{"compile": True}, {"micro_batch": 8}], ids=str)
@pytest.mark.parametrize(
    "name", ["half of that, by chance", "times a constant tensor", "a weight over the batch's size"]
)
def test_so_does_a_compiled_or_sliced_step(name, options):
    forward = functools.partial(loss, name)
    with without_generated_kernels():
        assert_same_weights(trained(forward, **options), by_hand(forward), 1e-6)


def test_a_mean_keeps_its_weight_once_its_size_is_traced():
    forward = functools.partial(loss, "one over the batch's size")
    batches = list(zip(*(each.split([3, 4, 5, 5, 5, 5]) for each in data())))
    with without_generated_kernels():
        assert_same_weights(trained(forward, batches, window=6, compile=True), by_hand(forward), 1e-6)


def weights_on_ranks():
    return {name: trained(functools.partial(loss, name), tp.Feed(data(), 5)).state_dict() for name in LOSSES}


def test_two_processes_equal_one_large_batch():
    for name, weights in tp.distributed.launch(weights_on_ranks, 2).items():
        expected = by_hand(functools.partial(loss, name)).state_dict()
        torch.testing.assert_close(weights, expected, rtol=1e-6, atol=1e-6, msg=name)


def test_a_division_by_the_scripts_batch_size_is_a_mean_in_a_short_batch_too():
    def forward(net, batch, size=10):
        return net(batch[0]).square().sum() / size

    assert_same_weights(trained(forward), by_hand(functools.partial(forward, size=30)), 1e-6)


def test_a_count_that_comes_with_the_batch_is_no_constant():
    def with_count(inputs, labels):
        return {"inputs": inputs, "kept": labels > 0, "count": int((labels > 0).sum())}

    def forward(net, batch):
        return (net(batch["inputs"]).square().sum(1) * batch["kept"]).sum() * (1 / torch.tensor(batch["count"]))

    batches = [with_count(*batch) for batch in tp.Feed(data(), 10)]
    assert_same_weights(trained(forward, batches), by_hand(forward, with_count(*data())), 1e-6)


@pytest.mark.parametrize(("empty", "size"), [(range(5), None), (range(10), None), ([0, 1, 8, 9], 4)])
def test_a_count_is_no_constant_where_the_tried_samples_have_no_items(empty, size):
    def forward(net, batch):
        kept = batch[1] > 0
        return (net(batch[0]).square().sum(1) * kept).sum() * (1 / kept.sum().clamp(min=1))

    inputs, labels = data()
    labels[list(empty)] = 0
    net = trained(forward, tp.Feed((inputs, labels), 10), micro_batch=size)
    assert_same_weights(net, by_hand(forward, (inputs, labels)), 1e-3)  # the divisor 1 counts as one item


def test_a_count_of_two_does_not_halve_a_sum():
    def forward(net, batch):
        return (net(batch[0]).square().sum(1) * (batch[1] > 0)).sum() / int((batch[1] > 0).sum())

    inputs, labels = data()
    labels[:10] = torch.eye(10).long()[[0, 7]].sum(0)
    assert_same_weights(trained(forward, tp.Feed((inputs, labels), 10)), by_hand(forward, (inputs, labels)), 1e-6)


@pytest.mark.parametrize("gains", [(7.0, 0.1, -30.0), (0.0, 0.5, 1.0)])
def test_an_episodes_return_is_a_weight_and_no_count(gains):
    def forward(net, episode):
        return -net(episode[0]).log_softmax(1)[:, 0].sum() * episode[1]

    episodes = [(states, torch.tensor(gain)) for (states, _), gain in zip(tp.Feed(data(), 10), gains)]
    expected = by_hand(lambda net, _: sum(forward(net, each) for each in episodes))
    assert_same_weights(trained(forward, episodes), expected, 1e-5)


def test_the_size_of_a_batch_with_time_first_is_no_constant():
    def forward(net, batch):
        return 1 / batch.shape[1] * net(batch).square().sum((0, 2)).sum()

    whole = torch.randn(12, 15, 6)
    assert_same_weights(trained(forward, list(whole.split(5, 1))), by_hand(lambda net, _: forward(net, whole)), 1e-6)


def test_finding_out_leaves_no_trace():
    def run(train):
        torch.manual_seed(0)
        total = torch.zeros(())
        net, sizes = nn.Sequential(nn.Embedding(3, 4, max_norm=1.0), nn.BatchNorm1d(4), nn.Dropout()), []

        def forward(net, batch):
            sizes.append(len(batch[1]))
            net[1].bias.data.add_(1)  # as a teacher's average is written
            loss = 0.001 * net(batch[1]).matmul(net[0].weight.T).square().sum()
            total.add_(loss)
            return loss

        train(forward, net)
        return {**net.state_dict(), "sizes": torch.tensor(sizes), "total": total.detach(), "next": torch.rand(1)}

    def plainly(forward, net):
        for batch in batches:
            forward(net, batch).backward()
        sgd(net, 0.01).step()

    batches = list(tp.Feed(data(), 10))
    assert_same_weights(run(lambda forward, net: trained(forward, batches, net)), run(plainly), 1e-6)


def test_the_logged_mean_keeps_the_weight_of_the_first_batch():
    def forward(net, batch):
        return (net(batch[0]).square().sum() * (1 / batch[0].abs().sum()),)

    net = plain_net()
    expected = 2 * forward(net, data())[0].item()
    chain = tp.Step(forward=forward) ** tp.Select(0) ** (lambda value: 2 * value) ** learn(sgd(net), accumulate=3)[1:]
    summary = tp.Epoch(chain ** tp.Mean() ** tp.Log("loss"), net, tp.Feed(data(), 10)).run()
    assert summary["loss"] == pytest.approx(expected)


def test_a_step_that_reads_an_iterator_does_not_run_again():
    numbers = iter(range(10))
    trained(lambda net, batch: (net(batch[0]) + next(numbers)).square().sum() * 0.001)
    assert next(numbers) == 3


def test_a_division_and_a_mean_cost_no_further_run():
    calls = queue.SimpleQueue()  # nothing can put it back

    def forward(net, batch):
        calls.put(None)
        errors = net(batch[0]).square()
        return errors.sum() / (batch[1] > 0).sum() + 0.1 * errors.sum() + 0.5 * errors.mean()

    trained(forward)
    assert calls.qsize() == 3


def test_data_that_the_step_can_reach_is_not_searched():
    class Record:
        def __getattribute__(self, name):
            raise AssertionError(name)

    records = [Record() for _ in range(2000)]

    def forward(net, batch):
        return 0.1 * net(batch[0]).square().sum() + 0 * len(records)

    assert_same_weights(trained(forward), by_hand(forward), 1e-6)


def test_a_step_that_needs_its_batch_size_is_read_from_its_graph():
    def forward(net, batch):
        return 0.5 * net(batch[0].view(9, -1)).square().sum()

    expected = by_hand(lambda net, batch: 0.5 * net(batch[0]).square().sum())
    assert_same_weights(trained(forward, tp.Feed(data(), 9)), expected, 1e-6)
