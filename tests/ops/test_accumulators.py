"""Accumulators and metrics, against torch and scikit-learn."""

import gc
import math
import weakref

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

import torchpipe as tp
from tests.helpers import Spy, batches, plain_net, report, run, samples, step


def gathered(accumulator, data, size):
    spy = Spy()
    tp.Epoch(accumulator**spy, nn.Identity(), tp.Feed(data, size)).run()
    (result,) = spy.seen
    return result


@given(st.integers(1, 60))
def test_mean_and_accuracy_do_not_depend_on_batch_size(size):
    net, (x, y) = plain_net(), samples()
    logits = net(x).detach()
    assert tp.Epoch(step() ** report(), net, tp.Feed((x, y), size)).run() == {
        "loss": pytest.approx(metrics.log_loss(y, logits.double().softmax(1)), abs=1e-6),
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
    }


def test_a_short_last_batch_counts_by_its_size():
    assert gathered(torch.mean ** tp.Mean(), torch.tensor([0.0] * 100 + [1.0]), 100) == 1 / 101


@given(st.integers(1, 30))
def test_statistics_equal_torchs_on_the_joined_values(size):
    numbers = torch.randn(25, dtype=torch.float64, generator=torch.Generator().manual_seed(size)) + 1e8
    for kind, oracle in {
        tp.Sum: torch.sum,
        tp.Min: torch.min,
        tp.Max: torch.max,
        tp.Std: torch.std,
        tp.Mean: torch.mean,
    }.items():
        expected = {"a": oracle(numbers), "b": oracle(-numbers)}
        torch.testing.assert_close(gathered(kind(), {"a": numbers, "b": -numbers}, size), expected, rtol=1e-7, atol=0)


def test_mean_is_not_misled_by_a_tensor_that_changes_in_place():
    counter, chain = torch.tensor(0.0, dtype=torch.float64), tp.Split(tp.Mean() ** tp.Log("mean"), tp.Log("first"))
    for _ in range(3):
        chain(counter.add_(1))
    assert counter == 3
    counter.add_(10)
    assert chain.finish() == {"mean": 2, "first": 3}


def test_mean_every():
    history = run(tp.Epoch(tp.Mean(every=2) ** tp.Log("m"), nn.Identity(), [1.0, 3.0, 5.0, 7.0, 10.0]), epochs=2)
    assert history["valid/m"] == [2, 6, 10] * 2


def test_collect_joins_part_by_part():
    x, y = samples(9)
    joined = gathered(tp.Collect(), (x, y), 4)
    assert type(joined) is tuple and torch.equal(joined[0], x) and torch.equal(joined[1], y)
    assert torch.equal(gathered(tp.Collect(), {"y": y}, 4)["y"], y)
    assert gathered(tp.Lambda(torch.Tensor.tolist) ** tp.Collect(), y, 4) == y.tolist()
    assert gathered(tp.Lambda(len) ** tp.Collect(), y, 4).tolist() == [4, 4, 1]
    assert torch.equal(gathered(list ** tp.Collect(), (x, y), 2)[0], x)
    summary = tp.Epoch(step() ** tp.Select(1) ** tp.Collect() ** tp.Log("all"), plain_net(), batches()).run()
    assert summary["all"].shape == (20, 3)


def test_accuracy_in_every_layout():
    logits, targets = torch.randn(30, 5, 7), torch.randint(5, (30, 7))
    targets[0] = -100
    kept = targets != -100
    flat_logits, flat_targets = logits.transpose(1, 2)[kept], targets[kept]
    for k in (1, 3):
        expected = pytest.approx(metrics.top_k_accuracy_score(flat_targets, flat_logits, k=k))
        assert gathered(tp.Accuracy(k), (logits, targets), 8) == expected
        assert gathered(tp.Accuracy(k), (logits.transpose(1, 2), targets), 8) == expected
        assert gathered(tp.Accuracy(k), (flat_logits, flat_targets[:, None]), 8) == expected
    scores, labels = torch.randn(30, 1), torch.randint(2, (30,))
    assert gathered(tp.Accuracy(threshold=0.3), (scores, labels.float()), 8) == metrics.accuracy_score(
        labels, scores > 0.3
    )
    assert gathered(tp.Accuracy(), (torch.full((4, 3), math.nan), torch.zeros(4).long()), 8) == 0


def test_a_function_sees_the_whole_pass_of_sorted_data():
    labels, scores = torch.arange(40) // 20, torch.randn(40)
    auc = tp.Metric(lambda predictions, targets: metrics.roc_auc_score(targets, predictions))
    assert gathered(auc, (scores, labels), 5) == metrics.roc_auc_score(labels, scores)


def test_an_undefined_metric_is_nan():
    def strict(predictions, targets):
        raise ValueError("Only one class")

    assert math.isnan(gathered(tp.Metric(strict), (torch.randn(6), torch.zeros(6)), 4))
    with pytest.raises(ValueError, match="Only one class"):
        gathered(tp.Metric(strict), (torch.randn(6), torch.arange(6)), 4)


def test_torchmetrics_objects_are_cloned_and_exact():
    logits, targets = torch.randn(40, 3), torch.randint(3, (40,))
    f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    expected = pytest.approx(metrics.f1_score(targets, logits.argmax(1), average="macro"))
    assert gathered(tp.Metric(f1), (logits, targets), 7) == expected
    both = torchmetrics.MetricCollection({"f1": f1, "auc": torchmetrics.AUROC("multiclass", num_classes=3)})
    assert gathered(tp.Metric(both), (logits, targets), 7) == {
        "f1": expected,
        "auc": pytest.approx(metrics.roc_auc_score(targets, logits.softmax(1), multi_class="ovr")),
    }
    assert f1.update_count == 0


def test_streaming_keeps_no_output_and_no_graph_alive():
    class Held(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            ctx.marker = torch.zeros(1)
            references.append(weakref.ref(ctx.marker))
            return logits.clone()

    def forward(net, batch):
        logits = Held.apply(net(batch[0]))
        references.append(weakref.ref(logits))
        return tp.steps.StepOutput(nn.functional.cross_entropy(logits, batch[1]), logits, batch[1])

    def alive(_):
        gc.collect(0)
        return sum(reference() is not None for reference in references)

    references, spy = [], Spy(alive)
    chain = tp.Step(forward=forward, gradient=True) ** report() ** tp.Split(tp.Select(0) ** tp.Log("now")) ** spy
    tp.Epoch(chain, plain_net(), batches(50), train=False).run()
    assert set(spy.seen) == {2}


def test_a_users_accumulator_is_fresh_in_each_place_and_gets_detached_values():
    class Longest(tp.Accumulator):
        def reset(self):
            self.flags = []

        def forward(self, data):
            self.flags.append(data.loss.requires_grad)

        def calculate(self):
            return self.flags

    longest, spy = Longest(), Spy()
    run(
        tp.Epoch(step(gradient=True) ** tp.Split(longest**spy, longest**spy), plain_net(), batches(2), train=False),
        epochs=2,
    )
    assert spy.seen == [[False, False]] * 4
    assert not hasattr(longest, "flags")


def test_accuracy_tells_one_hot_from_multi_label_targets_and_notices_probabilities():
    logits, classes, labels = torch.randn(40, 3), torch.randint(3, (40,)), torch.randint(2, (40, 3))
    one_hot = nn.functional.one_hot(classes) * 0.7 + 0.1
    assert gathered(tp.Accuracy(), (logits, one_hot), 7) == metrics.accuracy_score(classes, logits.argmax(1))
    assert gathered(tp.Accuracy(), (logits, labels), 7) == pytest.approx(1 - metrics.hamming_loss(labels, logits > 0))
    with pytest.raises(tp.PipelineError, match=r"threshold=0\.5"):
        gathered(tp.Accuracy(), (logits[:, 0].sigmoid(), labels[:, 0]), 7)
