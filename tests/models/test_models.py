import itertools
import mmap
import random
import re
import time
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import torchpipe as tp
from torchpipe import models


@pytest.fixture
def net():
    stem = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.ConvTranspose2d(2, 2, 1), nn.ReLU())
    head = weight_norm(nn.Linear(2, 3))
    return nn.Sequential(OrderedDict(stem=nn.DataParallel(stem), flat=nn.Flatten(), head=head))


@pytest.mark.parametrize(
    ("patterns", "kind", "names"),
    [
        ((), "convolution", ["stem.0", "stem.3"]),
        ((), "linear", ["head"]),
        ((), "prunable", ["stem.0", "stem.3", "head"]),
        ((), "quantizable", ["stem.0", "head"]),
        ((), "leaf", ["stem.0", "stem.1", "stem.2", "stem.3", "stem.4", "flat", "head"]),
        (("stem",), None, ["stem"]),
        (("stem.*", "head"), (nn.ReLU, nn.Linear), ["stem.2", "stem.4", "head"]),
        ((re.compile(r"\.[01]$"),), None, ["stem.0", "stem.1"]),
        (("nothing",), None, []),
    ],
)
def test_layers_are_found_by_name_pattern_and_kind(net, patterns, kind, names):
    assert list(models.find_layers(net, *patterns, kind=kind)) == names


def test_parameters_are_found_through_their_layers(net):
    assert list(models.find_parameters(net, "stem.1")) == ["stem.1.weight", "stem.1.bias"]
    assert list(models.find_parameters(net, "*.bias", kind="prunable")) == ["stem.0.bias", "stem.3.bias", "head.bias"]
    assert set(models.find_parameters(net).values()) == set(net.parameters())


def test_replace_returns_the_old_layers_and_keeps_sharing(net):
    old, new = net.head, nn.Linear(2, 7)
    assert models.replace(net, "head", new) == {"head": old} and net.head is new
    models.replace(net, "*", lambda _: nn.GELU(), kind=nn.ReLU)
    assert list(models.find_layers(net, kind=(nn.GELU, nn.ReLU))) == ["stem.2", "stem.4"]
    assert not models.find_layers(net, kind=nn.ReLU)

    shared = nn.Sequential(*[nn.Linear(1, 1)] * 2)
    models.replace(shared, "*", lambda layer: nn.Sequential(layer, nn.Tanh()))
    assert shared[0] is shared[1] and isinstance(shared[1][0], nn.Linear)


def test_a_frozen_part_stays_as_it_is_through_training(net):
    optimizer, x = torch.optim.AdamW(net.parameters(), 0.1), torch.randn(4, 1, 3, 3)

    def moved():
        before = {key: value.clone() for key, value in net.state_dict().items()}
        net.eval().train()
        net(x).square().sum().backward()
        optimizer.step()
        return {key.split(".")[0] for key, value in net.state_dict().items() if not torch.equal(value, before[key])}

    assert moved() == {"stem", "head"}
    models.freeze(net, "stem")
    assert moved() == {"head"}
    models.unfreeze(net)
    assert moved() == {"stem", "head"} and net.stem.module[1].training


def test_freezing_biases_leaves_batch_statistics_running(net):
    models.freeze(net, "*.bias")
    assert net.train().stem.module[1].training and not net.head.bias.requires_grad


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: models.freeze(net, "head", "stam"), "Nothing matches 'stam'.*stem"),
        (lambda net: models.freeze(net, kind=nn.LSTM), "Nothing in this model"),
        (lambda net: models.freeze(net, ["head"]), "A pattern is"),
        (lambda net: models.find_layers(net, kind="conv"), "'convolution'"),
        (lambda net: models.replace(net, "stem.*", nn.GELU(), kind=nn.ReLU), "2 layers match"),
        (lambda net: models.replace(net, "head", nn.GELU), "lambda old"),
        (lambda net: models.replace(net, "stem.*", lambda old: None), "must return a module"),
        (lambda net: models.replace(net, "", nn.GELU()), "the model itself"),
    ],
)
def test_a_mistake_changes_nothing(net, mistake, message):
    before = repr(net)
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(net)
    assert repr(net) == before and all(parameter.requires_grad for parameter in net.parameters())


def test_the_summary_counts_tied_weights_once():
    net = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10, bias=False), nn.BatchNorm1d(10).half())
    net[1].weight = net[0].weight
    net[0].bias.requires_grad = False
    summary = models.summary(nn.DataParallel(net))
    assert (summary.parameters, summary.trainable, summary.bytes) == (130, 120, 110 * 4 + 40 * 2 + 8)
    assert re.search(r"^0\.bias +\(10,\) +float32 +10 +40 B +frozen$", str(summary), re.MULTILINE)


def test_learning_rates_are_set_per_group_and_tensors_in_place(net):
    rate = torch.tensor(0.5)
    optimizer = torch.optim.SGD(models.decay_groups(net, 0.1), lr=rate)
    models.set_learning_rate(optimizer, 0.25, groups=1)
    assert models.learning_rates(optimizer) == [0.5, 0.25]
    models.set_learning_rate(optimizer, 0.125)
    assert models.learning_rates(optimizer) == [0.125, 0.125] and optimizer.param_groups[0]["lr"] is rate
    with pytest.raises(IndexError, match="2 parameter groups"):
        models.set_learning_rate(optimizer, 1.0, groups=[0, 2])
    assert models.learning_rates(optimizer) == [0.125, 0.125]


def test_only_weights_decay(net):
    decayed, spared = models.decay_groups(net, 0.1, exclude="head")
    assert set(decayed["params"]) == {net.stem.module[0].weight, net.stem.module[3].weight}
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0.0)
    assert len(spared["params"]) == len(list(net.parameters())) - 2


@given(dims=st.lists(st.integers(0, 2), unique=True))
def test_sparsity_and_samples_follow_the_dimensions(dims):
    numbers = torch.arange(1.0, 25.0).view(2, 3, 4)
    tensor = numbers * (torch.rand(2, 3, 4) < 0.5)
    shares, drawn = models.sparsity(tensor, dims), models.sample(numbers, 5, dims)
    assert drawn.shape == (*shares.shape, 5)
    for index in itertools.product(*(range(tensor.shape[dim]) for dim in dims)):
        where = tuple(dict(zip(dims, index)).get(dim, slice(None)) for dim in range(3))
        zeros = np.mean(tensor[where].numpy() == 0)
        assert (shares[index], models.density(tensor, dims)[index]) == pytest.approx((zeros, 1 - zeros), abs=1e-6)
        assert torch.isin(drawn[index], numbers[where].flatten()).all()


def test_several_tensors_count_by_their_sizes():
    assert models.sparsity(iter([torch.zeros(1), torch.ones(3, 1)])) == 0.25
    assert set(models.sample(torch.arange(4), 200, generator=torch.Generator()).tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_mask_difference(dtype):
    old, new = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]).to(dtype)
    assert models.mask_difference(old, new).tolist() == [0, 1, -1, 0]


def test_seed_repeats_every_generator():
    def draws(seed):
        models.seed(seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(1) == draws(1) and not set(draws(1)) & set(draws(2))
    assert not torch.are_deterministic_algorithms_enabled()


def test_memory_sees_an_allocation():
    before = models.memory()
    # Mapped afresh, since the allocator may serve a tensor from memory that the process already holds.
    block = torch.frombuffer(mmap.mmap(-1, 2**26, flags=mmap.MAP_PRIVATE), dtype=torch.uint8).fill_(1)
    assert models.memory().used - before.used == pytest.approx(block.numel(), rel=0.2)
    assert before.used < before.total <= pytest.importorskip("psutil").virtual_memory().total
    assert str(models.Memory(1536, 2**30)) == "1.50 KiB of 1.00 GiB"


@pytest.mark.parametrize(("text", "size"), [("512", 512), ("1.5 GiB", 3 * 2**29), (" 200mb", 2 * 10**8), ("2Ki", 2048)])
def test_sizes_are_read(text, size):
    assert models.parse_size(text) == size


@given(st.integers(0, 2**70))
def test_sizes_go_both_ways(size):
    assert models.parse_size(models.format_size(size)) == pytest.approx(size, rel=0.005)
    assert models.format_size(2**20 - 1) == "1.00 MiB"


def test_classes_become_rows_and_names():
    assert models.one_hot([2, -100], 3).tolist() == [[0, 0, 1], [0, 0, 0]]
    masks = torch.randint(4, (2, 5, 6))
    assert torch.equal(models.one_hot(masks, 4, dim=1).argmax(1), masks)
    assert models.class_names(torch.tensor([[1], [0]]), ["cat", "dog"]) == [["dog"], ["cat"]]
    assert models.class_names(np.int64(1), {"0": "no", "1": "yes"}) == "yes"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: models.one_hot([3], 3), "index 3"),
        (lambda: models.class_names([-1], ["a"]), "index -1"),
        (lambda: models.class_names(torch.rand(2, 2), ["a", "b"]), "argmax"),
        (lambda: models.parse_size("1,5 GB"), "no commas"),
        (lambda: models.seed(2**32), "below"),
        (lambda: models.mask_difference(torch.ones(2), torch.ones(2, 1)), "one shape"),
        (lambda: models.summary(nn.LazyLinear(2)), "Run one batch"),
        (lambda: models.benchmark(nn.ReLU(), torch.ones(2, 2)), r"\[batch\]"),
        (lambda: models.benchmark(nn.ReLU(), []), "empty"),
        (lambda: models.benchmark(nn.ReLU(), [torch.ones(1)], precision="half"), "'fp16'"),
    ],
)
def test_bad_input_names_the_repair(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_benchmark_separates_warm_up_model_and_transfers(monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Transferred:
        def to(self, device):
            now[0] += 10

    class Model(nn.Linear):
        def forward(self, x, extra):
            now[0] += len(x) if seen else 1000
            seen.append((self.training, torch.is_grad_enabled(), super().forward(x).dtype))
            return Transferred()

    model = Model(2, 2)
    batches = [{"x": torch.ones(size, 2), "extra": Transferred(), "labels": None} for size in (1, 3)]
    result = models.benchmark(model, batches, precision="bf16", warmup=1, runs=4)
    assert (result.model.seconds, result.end_to_end.seconds) == ([3, 1, 3, 1], [23, 21, 23, 21])
    assert (result.model.per_batch, result.model.per_item, result.end_to_end.per_item) == (2, 1, 11)
    assert (result.model.percentile(99), result.end_to_end.percentile(100, per_item=True)) == (3, 21)
    assert set(seen) == {(False, False, torch.bfloat16)} and model.training
    assert "p50 2000.000" in str(result)


@pytest.mark.cuda
def test_benchmark_on_a_gpu_leaves_the_module_where_it_is():
    model = nn.Linear(2, 2)
    assert models.benchmark(model, [torch.ones(1, 2)], device="cuda").device.type == "cuda"
    assert model.weight.device.type == "cpu"


def test_a_deterministic_seed_does_not_fill_new_tensors(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    try:
        models.seed(0, deterministic=True)
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.empty(1000).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_norm_over_several_dimensions_gets_no_decay():
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.LayerNorm([4, 8, 8]))
    assert [each.shape for each in models.decay_groups(net, 0.1)[0]["params"]] == [net[0].weight.shape]


def test_unfreezing_between_epochs_lets_a_batch_norm_learn_again():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    models.freeze(net, "0", "1")
    options = {"optimizer": torch.optim.SGD(net.parameters(), 0.1), "criterion": nn.MSELoss(), "batch_size": 8}
    data = torch.randn(32, 4), torch.randn(32, 1)
    tp.fit(net, data, epochs=3, progress=False, after=lambda _: models.unfreeze(net), **options)
    assert net[1].num_batches_tracked == 8
