"""A window's gradient and a pass's loss are those of the one joined batch."""

import copy
import functools
import io
import signal
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import torchpipe as tp
from tests import simulated_device
from tests.helpers import assert_same_weights, batches, learn, plain_net, samples, sgd, step, without_generated_kernels
from tests.hugging_face import fit, language_model, padded, reported, sentences
from tests.stored.downgrade import as_format_1

CLASSES = 3
MEAN = tp.Select("loss") ** tp.Mean() ** tp.Log("loss")


class Tagger(nn.Module):
    """Gives ``(N, C, ...)``, as torch's criteria want it, for each layout of a batch."""

    def __init__(self, layout):
        super().__init__()
        self.layout = layout
        self.linear = nn.Linear(2, CLASSES, dtype=torch.float64)

    def forward(self, features):
        logits = self.linear(features).log_softmax(-1)
        return logits.flatten(0, 1) if self.layout == "flattened" else logits.movedim(-1, 1)


def collated(layout, ignored, rows):
    if layout == "one label":
        return torch.stack([x[0] for x, _ in rows]), torch.stack([y[0] for _, y in rows])
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=layout != "time first")
    features, labels = pad([x for x, _ in rows]), pad([y for _, y in rows], padding_value=ignored)
    if layout == "mapping":
        return {"features": features, "labels": labels}
    return features, labels.flatten() if layout == "flattened" else labels


def loss_by_hand(net, criterion, batch):
    features, labels = batch.values() if isinstance(batch, dict) else batch
    return criterion(net(features), labels)


@st.composite
def criteria(draw):
    options = {
        "ignore_index": draw(st.sampled_from([-100, -1, 255, 0])),
        "weight": draw(st.sampled_from([None, [1.0, 0.2, 20.0], [2.0, 0.0, 1.0]])),
    }
    options["weight"] = options["weight"] and torch.tensor(options["weight"], dtype=torch.float64)
    kind = draw(st.sampled_from(["CrossEntropyLoss", "NLLLoss", "partial"]))
    if kind != "NLLLoss" and options["weight"] is None:
        options["label_smoothing"] = draw(st.sampled_from([0.0, 0.2]))
    made = functools.partial(F.cross_entropy, **options) if kind == "partial" else getattr(nn, kind)(**options)
    return made, options["ignore_index"]


@settings(max_examples=150)
@given(
    criteria(),
    st.sampled_from(["one label", "batch first", "time first", "flattened", "mapping"]),
    st.lists(st.lists(st.sampled_from([0, 1, 2, None]), min_size=1, max_size=5), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from([tp.Feed, DataLoader]),
)
def test_any_criterion_layout_and_window_equals_the_joined_batch(drawn, layout, labels, size, window, loader):
    criterion, ignored = drawn
    torch.manual_seed(0)
    for row in labels[:: size * window]:
        row[0] = 2  # a joined batch in which nothing counts has no loss to compare with
    rows = [
        (torch.randn(len(row), 2).double(), torch.tensor([ignored if y is None else y for y in row])) for row in labels
    ]
    collate = functools.partial(collated, layout, ignored)
    data = loader(rows, size, **{"collate" if loader is tp.Feed else "collate_fn": collate})
    net = Tagger(layout)
    twin = copy.deepcopy(net)

    loss = tp.Epoch(tp.Step(criterion) ** MEAN, net, data).run()["loss"]
    assert loss == pytest.approx(loss_by_hand(net, criterion, collate(rows)).item(), rel=1e-9)

    tp.Epoch(tp.Step(criterion) ** learn(sgd(net), accumulate=window), net, data).run()
    optimizer = sgd(twin)
    for start in range(0, len(rows), size * window):
        optimizer.zero_grad()
        loss_by_hand(twin, criterion, collate(rows[start : start + size * window])).backward()
        optimizer.step()
    assert_same_weights(net, twin, 1e-9)


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "BERT", "T5", "LoRA"])
def test_a_hugging_face_loss_counts_by_its_labels(kind):
    net = language_model("GPT2" if kind == "LoRA" else kind)
    if kind == "LoRA":
        import peft

        net = peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    twin = copy.deepcopy(net)
    whole = twin(**padded(sentences())).loss
    whole.backward()
    sgd(twin).step()

    loss = tp.evaluate(net, sentences(), batch_size=3, collate=padded)["loss"]
    history = fit(net, tp.Feed(sentences(), 2, collate=padded), criterion=None, accumulate=4)
    assert [loss, *history["train/loss"]] == pytest.approx([whole.item()] * 2, rel=1e-5)
    assert_same_weights(net, twin, 1e-6)


def tagged(count=11):
    generator = torch.Generator().manual_seed(0)
    lengths = [1 + 3 * index % 7 for index in range(count)]
    draw = functools.partial(torch.randint, CLASSES, generator=generator)
    return [(torch.randn(length, 2, generator=generator).double(), draw((length,))) for length in lengths]


def tagging(batch_size, window, **options):
    torch.manual_seed(0)
    net = Tagger("batch first")
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 0.2, 20.0]).double())
    data = tp.Feed(tagged(), batch_size, collate=functools.partial(collated, "batch first", -100))
    chain = tp.Step(criterion) ** tp.Split(learn(sgd(net), accumulate=window), MEAN)
    return net, tp.Epoch(chain, net, data, **options)


def outcome(*arguments, **options):
    net, epoch = tagging(*arguments, **options)
    return {"loss": torch.tensor(epoch.run()["loss"]), **net.state_dict()}


def test_two_processes_weigh_as_one():
    assert_same_weights(tp.distributed.launch(functools.partial(outcome, 2, 2), 2), outcome(8, 1), 1e-9)


def test_a_compiled_step_weighs_as_an_eager_one():
    with warnings.catch_warnings(action="ignore"):  # of the batches' many shapes
        assert_same_weights(outcome(4, 2, compile=True), outcome(8, 1), 1e-7)


def test_size_replaces_the_counted_labels():
    net, epoch = tagging(4, 3, size=lambda batch: len(batch[1]))
    losses = [loss_by_hand(net, epoch.pipeline[0].criterion, batch).item() for batch in epoch.data]
    assert epoch.run()["loss"] == pytest.approx((4 * losses[0] + 4 * losses[1] + 3 * losses[2]) / 11)


def test_the_weight_serves_the_loss_and_nothing_else():
    net, epoch = tagging(4, 1)
    sizes = tp.Select("targets") ** tp.Lambda(lambda _: float(tp.context().size)) ** tp.Mean() ** tp.Log("size")
    summary = tp.Epoch(epoch.pipeline[0] ** tp.Split(MEAN, sizes), net, epoch.data).run()
    assert summary["size"] == pytest.approx((4 * 4 + 4 * 4 + 3 * 3) / 11)


def paused(loop_of, step):
    """The state of a run after so many batches, as a file holds it."""
    file = io.BytesIO()
    loop = loop_of(tp.Lambda(lambda _: tp.context().step == step - 1 and signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        loop.run()
    torch.save(loop.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_resumed_pass_keeps_the_weights_that_it_began_with(version):
    nets = []

    def loop_of(last=tp.Lambda(id), **options):  # noqa: B008
        net, epoch = tagging(2, 3)
        nets.append(net)
        return tp.Loop(tp.Epoch(epoch.pipeline**last, net, epoch.data, **options), epochs=1, progress=False)

    began_with = {"size": lambda batch: len(batch[1])} if version == 1 else {}
    state = paused(functools.partial(loop_of, **began_with), 4)
    if version == 1:
        del state["ranks"][0]["operators"][0]["weighs_by_size"]
        state = as_format_1(state)
    resumed = loop_of()
    resumed.load_state_dict(state)
    assert_same_weights(nets[1], nets[0])
    assert resumed.run()["train/loss"] == loop_of(**began_with).run()["train/loss"]
    assert_same_weights(nets[1], nets[2])


def counting_on_a_device():
    sim = simulated_device.install()

    def reads(count):
        net = plain_net().to(sim.device)
        chain = tp.Step(nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))) ** tp.Split(
            learn(sgd(net, fused=True), accumulate=2), MEAN
        )
        before = sim.host_reads
        tp.Epoch(chain, net, tp.Feed(samples(count * 4), 4)).run()
        return sim.host_reads - before

    assert 0 < reads(4) == reads(40)


def test_counting_labels_waits_for_no_device():
    simulated_device.run(counting_on_a_device)


@pytest.mark.parametrize("loader", [tp.Feed, DataLoader])
def test_samples_that_collate_drops_are_not_counted(loader):
    (x, y), net = samples(12), plain_net()
    kept = [0, 4, 5, 6, 7, 9, 10]
    rows = [(x[index], y[index]) if index in kept else None for index in range(12)]
    option = {"collate" if loader is tp.Feed else "collate_fn": lambda rows: default_collate(list(filter(None, rows)))}
    sizes = []
    own = tp.Step(lambda logits, labels: F.cross_entropy(logits, labels))
    chain = own ** tp.Split(MEAN, lambda _: sizes.append(tp.context().size))
    loss = tp.Epoch(chain, net, loader(rows, 4, **option)).run()["loss"]
    assert sizes == [1, 4, 2] and loss == pytest.approx(F.cross_entropy(net(x[kept]), y[kept]).item())


LAYOUTS = {
    "time first": (torch.zeros(5, 3, 2), torch.zeros(3)),
    "bags": (torch.zeros(17), torch.zeros(3), torch.zeros(3)),
    "bags by name": {"tokens": torch.zeros(17), "offsets": torch.zeros(3), "labels": torch.zeros(3)},
    "flattened labels": (torch.zeros(3, 5), torch.zeros(15)),
    "a shared grid": (torch.zeros(3, 2), torch.zeros(3, 4), torch.zeros(9)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_are_counted_by_the_targets(layout):
    chain = tp.Lambda(lambda _: tp.context().size) ** tp.Log("size")
    assert tp.Epoch(chain, nn.Identity(), [LAYOUTS[layout]]).run()["size"] == 3


def test_a_loss_that_cannot_be_seen_into_warns_once_where_it_matters():
    net, epoch = tagging(4, 1)
    own = tp.Step(lambda logits, labels: F.cross_entropy(logits, labels).clamp(max=100))
    loop = tp.Loop(tp.Epoch(own**MEAN, net, epoch.data), epochs=2, progress=False)
    assert "size=" in reported(loop)
    with pytest.warns(tp.TorchpipeWarning, match="size=") as warned:
        loop.run()
    assert len(warned) == 1
    exact = tp.Epoch(own**MEAN, net, epoch.data, size=lambda batch: (batch[1] != -100).sum()).run()
    assert exact == pytest.approx(tp.Epoch(step() ** MEAN, net, epoch.data).run())


@pytest.mark.parametrize("count", [9, 10, 11])
@pytest.mark.parametrize(
    "scaled",
    [lambda total, _: total / 2, lambda total, _: total * (1 / 3), lambda total, size: 1 / (2 * size) * total],
    ids=["half", "third", "mean"],
)
def test_a_scaled_sum_is_read_alike_in_a_short_last_batch(scaled, count):
    def loss(net, batch):
        return scaled(net(batch[0]).square().sum(), len(batch[0]))

    net, expected = plain_net(), plain_net()
    tp.Epoch(tp.Step(forward=loss) ** learn(sgd(net), accumulate=3)[1:], net, tp.Feed(samples(count), 4)).run()
    loss(expected, samples(count)).backward()
    sgd(expected).step()
    assert_same_weights(net, expected, 1e-6)


@pytest.mark.parametrize(
    "criterion",
    [
        tp.losses.Distillation(nn.Linear(6, 3), nn.CrossEntropyLoss()),
        {"plain": nn.CrossEntropyLoss(), "smooth": nn.CrossEntropyLoss(label_smoothing=0.1)},
        lambda logits, labels: {"once": F.cross_entropy(logits, labels), "twice": F.cross_entropy(2 * logits, labels)},
    ],
    ids=["Distillation", "a mapping of criteria", "a mapping of losses"],
)
def test_the_total_of_named_losses_counts_by_its_labels_in_evaluation(criterion):
    inputs, labels = samples(11)
    labels[:5] = -100
    whole, parts = (tp.evaluate(plain_net(), (inputs, labels), criterion=criterion, batch_size=n) for n in (11, 4))
    assert parts == pytest.approx(whole)


def test_l1_loss_keeps_its_weight_while_its_calls_are_watched():
    def criterion(predictions, targets):
        return F.l1_loss(predictions, targets, weight=(targets > 0).float())

    net, inputs, targets = plain_net(), samples(11)[0], torch.randn(11, 3)
    loss = tp.evaluate(net, (inputs, targets), criterion=criterion, batch_size=4)["loss"]
    assert loss == pytest.approx(criterion(net(inputs), targets).item())


def test_a_penalty_on_the_weights_is_not_counted_in_evaluation():
    def loss(net, batch):
        return net[0].weight.abs().mean() + net(batch[0]).abs().mean()

    net = plain_net()
    mean = tp.Epoch(tp.Step(forward=loss) ** MEAN[1:], net, tp.Feed(samples(11), 4)).run()["loss"]
    assert mean == pytest.approx(loss(net, samples(11)).item())


def masked_mean(predictions, targets):
    mask = (targets > 0).float()
    return ((predictions - targets).square() * (mask / mask.sum())).sum()


def masked_sum(predictions, targets):
    return ((targets > 0).float() * (predictions - targets).square()).sum()


def sum_of_weighted_columns(predictions, targets):
    return ((predictions - targets).square() * torch.tensor([[0.5, 0.3, 0.2]])).sum()


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"micro_batch": 2}], ids=str)
@pytest.mark.parametrize("criterion", [masked_mean, masked_sum, sum_of_weighted_columns])
def test_a_weighted_sum_is_a_mean_if_its_weights_add_up_to_one_over_the_batch(criterion, options):
    inputs, targets = samples(17)[0], torch.randn(17, 3, generator=torch.Generator().manual_seed(0))
    targets[:, 0] = 1
    net, expected, feed = plain_net(), plain_net(), tp.Feed((inputs, targets), 4)
    loss = criterion(expected(inputs), targets)
    by_size = sum(criterion(expected(x), y).item() * len(y) for x, y in feed) / 17
    logged = pytest.approx(loss.item() if criterion is masked_mean else by_size)
    with without_generated_kernels():
        assert tp.Epoch(tp.Step(criterion) ** MEAN, net, feed, **options).run()["loss"] == logged
        chain = tp.Step(criterion) ** tp.Split(learn(sgd(net, 0.01), accumulate=5), MEAN)
        assert tp.Epoch(chain, net, feed, **options).run()["loss"] == logged
    loss.backward()
    sgd(expected, 0.01).step()
    assert_same_weights(net, expected, 1e-6)


def test_a_first_batch_without_weights_does_not_make_a_mean_a_sum():
    def criterion(predictions, targets):
        mask = (targets > 0).float()
        return ((predictions - targets).square() * (mask / mask.sum().clamp(min=1))).sum()

    net, inputs, targets = plain_net(), samples(12)[0], torch.rand(12, 3)
    targets[:5] = -1
    expected = plain_net()
    tp.Epoch(tp.Step(criterion) ** learn(sgd(net), accumulate=3), net, tp.Feed((inputs, targets), 4)).run()
    criterion(expected(inputs), targets).backward()
    sgd(expected).step()
    assert_same_weights(net, expected, 1e-6)


def test_a_compiled_models_own_loss_is_averaged_although_its_graph_saves_no_labels():
    class Classifier(nn.Linear):
        def forward(self, features, labels):
            logits = super().forward(features)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def loss(compile):
        torch.manual_seed(0)
        net, data = Classifier(6, 3), [{"features": x, "labels": y} for x, y in batches()]
        return tp.Epoch(tp.Step() ** tp.Split(learn(sgd(net)), MEAN), net, data, compile=compile).run()["loss"]

    with without_generated_kernels():
        assert loss(True) == pytest.approx(loss(False))


def test_a_gradient_in_memory_that_the_next_batch_overwrites_is_accumulated():
    """As a module gives it that the user has compiled with mode="reduce-overhead"."""
    memory = torch.zeros(3, 6)

    class CompiledFunction(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, inputs):
            memory.fill_(torch.nan)
            context.inputs = inputs
            return inputs @ weight.T

        @staticmethod
        def backward(context, incoming):
            return memory.copy_(incoming.T @ context.inputs).detach(), None

    def trained(product):
        torch.manual_seed(0)
        net = nn.Linear(6, 3, bias=False)
        forward = tp.Step(forward=lambda net, batch: F.cross_entropy(product(net.weight, batch[0]), batch[1]))
        tp.Epoch(forward ** learn(sgd(net), accumulate=3)[1:], net, batches()).run()
        return net

    assert_same_weights(trained(CompiledFunction.apply), trained(lambda weight, x: x @ weight.T), 1e-6)


def test_backward_on_a_mapping_of_losses_names_the_repair_under_slices():
    net, forward = plain_net(), lambda net, batch: {"loss": F.cross_entropy(net(batch[0]), batch[1])}
    with pytest.raises(tp.PipelineError, match="Pick the loss first"):
        tp.Epoch(tp.Step(forward=forward) ** learn(sgd(net))[1:], net, batches(), micro_batch=2).run()
