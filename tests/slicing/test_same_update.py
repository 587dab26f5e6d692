"""Slices and accumulation give the update of the whole batch."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import torchpipe as tp
from tests.helpers import Spy, assert_same_weights, learn, plain_net, report, run, samples, sgd, step, update
from tests.slicing import losses
from torchpipe.utils.batch_slices import rows_of

MEAN = tp.Mean() ** tp.Log("loss")


def gradients(net):
    return torch.cat([each.grad.flatten() for each in net.parameters() if each.grad is not None])


def trained(net, own_step, data, accumulate=1, **options):
    chain = own_step ** tp.Select(0) ** update(sgd(net, 0.0), accumulate=accumulate) ** MEAN
    return tp.Epoch(chain, net, data, **options).run()["loss"], gradients(net)


@pytest.mark.parametrize("name", losses.ALL)
def test_slices_and_accumulation_equal_the_whole_batch(name):
    net, own_step, batch = losses.ALL[name]()
    tolerance = 1e-5 if name in losses.IN_FLOAT32 else 1e-9
    loss, expected = trained(net, own_step, [batch])
    runs = [trained(net, own_step, [batch], micro_batch=3)]
    if name in losses.ONE_COUNT:
        parts = [rows_of(batch, rows, losses.N) for rows in (slice(2), slice(2, 4), slice(4, None))]
        runs.append(trained(net, own_step, parts, accumulate=3))
    for _, got in runs:
        assert (got - expected).norm() <= tolerance * expected.norm()
    assert runs[0][0] == pytest.approx(loss, rel=tolerance)
    evaluated = tp.Epoch(own_step ** tp.Select(0) ** MEAN, net, [batch], micro_batch=2).run()["loss"]
    assert evaluated == pytest.approx(loss, rel=tolerance)


@settings(max_examples=40)
@given(
    st.sampled_from(["ignored labels", "masked sum over its count", "class weights", "a sum", "masked mean"]),
    st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=2, max_size=12),
    st.integers(1, 6),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_any_slices_accumulation_and_masks_equal_plain_pytorch(name, masks, batch_size, micro_batch, accumulate):
    mask, loss = torch.tensor(masks), losses.OWN[name]
    mask[:: batch_size * accumulate, 0] = True  # an update without labels has nothing to compare with
    x, y = torch.randn(*mask.shape, 3).double(), torch.randint(1, losses.C, mask.shape).where(mask, -100)
    net = losses.tagger()
    twin = copy.deepcopy(net)
    chain = tp.Step(forward=lambda net, batch: loss(net, *batch)) ** update(sgd(net), accumulate=accumulate)
    tp.Epoch(chain, net, tp.Feed((x, y), batch_size), micro_batch=micro_batch).run()
    for rows in torch.arange(len(x)).split(batch_size * accumulate):
        twin.zero_grad()
        loss(twin, x[rows], y[rows]).backward()
        sgd(twin).step()
    assert_same_weights(net, twin, 1e-9)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", ["ignored labels", "masked sum over its count", "sum over a Python count", "a sum"])
def test_counts_are_read_without_autograd_and_from_a_traced_graph(name, compile, monkeypatch):
    monkeypatch.setattr("torchpipe.compile.compiled_step.PATIENCE", 0)
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: torch.no_grad()(graph.forward))
    loss = losses.OWN[name] if "Python" not in name else lambda net, x, y: net(x).square().sum() / len(x)
    net, own_step, batch = losses.own(loss)
    parts = [rows_of(batch, rows, losses.N) for rows in (slice(2), slice(2, 5), slice(5, 6), slice(6, None))]
    parts += [rows_of(batch, slice(size), losses.N) for size in (4, 5)]
    joined = [torch.cat(column) for column in zip(*parts)]
    loss(net, *joined).backward()
    expected = gradients(net)
    torch.testing.assert_close(trained(net, own_step, parts, 6, compile=compile)[1], expected)
    torch.testing.assert_close(trained(net, own_step, [tuple(joined)], compile=compile, micro_batch=6)[1], expected)
    if name != "a sum":
        evaluated = tp.Epoch(own_step ** tp.Select(0) ** MEAN, net, parts, compile=compile).run()
        assert evaluated["loss"] == pytest.approx(loss(net, *joined).item())


def test_every_operator_sees_the_whole_batch_and_forward_only_a_slice():
    def seen(**options):
        net, sizes = plain_net(), []
        net.register_forward_pre_hook(lambda _, args: sizes.append((len(args[0]), tp.context().indices.tolist())))
        outputs, norms = Spy(lambda out: [each.detach() for each in out]), Spy(lambda each: each[0].grad.clone())
        chain = step() ** tp.Split(report(), learn(sgd(net), tp.PerUpdate(norms), accumulate=2), outputs)
        summary = tp.Epoch(chain, net, tp.Feed(samples(28), 8), **options).run()
        return (summary, outputs.seen, norms.seen, net.state_dict()), sizes

    (expected, _), (got, sizes) = seen(), seen(micro_batch=3)
    torch.testing.assert_close(got, expected)
    assert max(sizes)[0] == 3 and sizes[-2:] == [(3, [24, 25, 26]), (1, [27])]


def test_logits_that_nothing_reads_are_not_kept(monkeypatch):
    joined, cat = [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts, *rest: joined.append(parts[0].shape) or cat(parts, *rest))
    net = plain_net()
    tp.Epoch(step() ** learn(sgd(net)), net, [samples(8)], micro_batch=4).run()
    assert (4, 3) not in joined
    tp.Epoch(step() ** tp.Split(learn(sgd(net)), report()), net, [samples(8)], micro_batch=4).run()
    assert (4, 3) in joined


def test_an_operator_that_makes_the_loss_and_one_before_the_step_are_trained():
    def weights(**options):
        torch.manual_seed(0)
        nets = nn.ModuleList([nn.Linear(6, 6), plain_net()]).double()
        encode = tp.Lambda(lambda batch: (nets[0](batch[0].double()), batch[1]))
        chain = encode ** step() ** (lambda out: out.loss + out.predictions.std()) ** update(sgd(nets))
        tp.Epoch(chain, nets[1], tp.Feed(samples(16), 8), **options).run()
        return nets

    assert_same_weights(weights(micro_batch=3), weights(), 1e-12)


def test_fit_evaluate_and_predict_take_it():
    def results(**options):
        net, (x, y) = plain_net(), samples(20)
        scoring = {"criterion": nn.CrossEntropyLoss(), "metrics": {"accuracy": tp.Accuracy()}, **options}
        history = tp.fit(net, (x, y), (x, y), optimizer=sgd(net), epochs=2, progress=False, **scoring)
        streamed = torch.cat(list(tp.predict(net, x, stream=True, **options)))
        return dict(history), tp.evaluate(net, (x, y), **scoring), tp.predict(net, x, **options), streamed

    torch.testing.assert_close(results(micro_batch=6), results())


def test_fp16_slices_equal_the_whole_batch():
    def weights(**options):
        net = plain_net()
        tp.Epoch(step(precision="fp16") ** learn(sgd(net), tp.ClipGrad(0.3)), net, [samples(8)] * 4, **options).run()
        return net

    assert_same_weights(weights(micro_batch=3), weights(), 1e-3)


def info_nce(pair):
    left, right = pair
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


def contrasted(batch_size, micro_batch=None, dropout=0.0):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(dropout), nn.Linear(8, 4)).double()
    data = tp.Feed((torch.randn(20, 3).double(), torch.randn(20, 3).double()), batch_size)
    encode = tp.Step(forward=lambda net, pair: (net(pair[0]), net(pair[1])))
    chain = encode ** tp.WholeBatch(info_nce) ** update(sgd(net)) ** MEAN
    return {"loss": torch.tensor(tp.Epoch(chain, net, data, micro_batch=micro_batch).run()["loss"]), **net.state_dict()}


def test_a_loss_over_the_whole_batch_is_exact_over_slices_and_ranks():
    expected = contrasted(8)
    assert_same_weights(contrasted(8, 3), expected, 1e-12)
    assert_same_weights(tp.distributed.launch(functools.partial(contrasted, 4, 3), 2), expected, 1e-7)


def test_the_second_pass_draws_the_random_numbers_of_the_first():
    got, after = contrasted(20, 8, dropout=0.5), torch.rand(1)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 4)).double()
    left, right = torch.randn(20, 3).double(), torch.randn(20, 3).double()
    rows = [(net(a), net(b)) for a, b in zip(left.split(8), right.split(8))]
    info_nce([torch.cat(side) for side in zip(*rows)]).backward()
    sgd(net).step()
    del got["loss"]
    assert_same_weights(got, net, 1e-12)
    assert after == torch.rand(1)


def test_counting_without_autograd_changes_no_value():
    def forward(net, x):
        errors = net(x)[:, 0] / 2
        errors /= 3
        errors[0] = 5
        parts = torch.stack([errors.sum().clamp_(max=1), errors.mean()])
        return parts.mul_(2).sum().abs_().mean()

    net, x, seen = plain_net(), samples(4)[0], Spy()
    tp.Epoch(tp.Step(forward=forward) ** tp.Split(seen, MEAN), net, [x]).run()
    assert seen.seen == [forward(net, x)]


def test_what_a_step_logs_comes_once_for_the_whole_batch():
    def forward(net, batch):
        logits = net(batch[0])
        tp.context().log("entropy", loss := F.cross_entropy(logits, batch[1]))
        tp.context().log("mean", logits.mean().item())
        tp.context().log("number", loss.item())
        tp.context().log("labels", (batch[1] >= 0).sum())
        tp.context().log("largest", logits.max())
        return (loss,)

    def logged(**options):
        net, (inputs, labels) = plain_net(), samples(14)
        labels[:2] = -100
        chain = tp.Step(forward=forward) ** tp.Select(0) ** update(sgd(net))
        return dict(run(tp.Epoch(chain, net, tp.Feed((inputs, labels), 7), **options)))

    torch.testing.assert_close(logged(micro_batch=4), logged(), rtol=1e-5, atol=1e-6)


def test_a_logged_value_that_slices_cannot_give_warns_once():
    def forward(net, batch):
        tp.context().log("spread", (logits := net(batch[0])).std())
        return logits.square().mean()

    with pytest.warns(tp.TorchpipeWarning, match="'spread' is logged as the mean") as warned:
        tp.Epoch(tp.Step(forward=forward), plain_net(), tp.Feed(samples(14), 7), micro_batch=4).run()
    assert len(warned) == 1


def test_a_token_metric_needs_no_loss():
    own = tp.Step(lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels))
    chain = own ** tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")
    net, (inputs, labels) = nn.Embedding(9, 9), torch.randint(9, (2, 11, 5))
    accuracy = tp.Epoch(chain, net, [(inputs, labels)], micro_batch=4).run()["accuracy"]
    assert accuracy == pytest.approx((net(inputs).argmax(-1) == labels).double().mean().item())


def test_a_detectors_checked_targets_are_cut():
    boxes = torch.tensor([[8.0, 8.0, 40.0, 40.0], [0.0, 30.0, 30.0, 60.0]])
    targets = [{"boxes": boxes[: 1 + index % 2], "labels": [1] * (1 + index % 2)} for index in range(5)]
    batch = tp.detection.collate([(torch.rand(3, 64, 64), target) for target in targets])
    defaults = tp.detection.DefaultBoxes(64, feature_maps=[4], scales=[0.4, 0.6], aspect_ratios=[[2]])
    net = nn.Sequential(nn.Conv2d(3, 16, 16, stride=16), tp.detection.SSDHead(defaults, [16], num_classes=2))
    own = tp.Step(lambda output, targets: sum(tp.detection.SSDLoss(defaults)(output, targets).values()))
    torch.testing.assert_close(trained(net, own, [batch], micro_batch=2), trained(net, own, [batch]))
