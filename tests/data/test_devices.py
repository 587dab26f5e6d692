import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchpipe as tp
from tests import simulated_device
from tests.data.helpers import Noisy, take
from tests.data.test_resume import Counter
from tests.helpers import learn, plain_net, report, run, samples, sgd
from torchpipe.data import transfer
from torchpipe.utils import devices, nested

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    tensor: torch.Tensor


class Movable:
    device = None

    def to(self, device):
        self.device = device
        return self


def streamed():
    devices.ASYNC_COPY_DEVICES.add(simulated_device.NAME)
    sim = simulated_device.install()
    sim.runtime.free_bytes = 1 << 30
    transfer.MIN_PREFETCHED_BYTES = 0
    return sim


def small_batches_are_copied_by_the_consumer_until_a_large_one_comes():
    least, sim = transfer.MIN_PREFETCHED_BYTES, streamed()
    transfer.MIN_PREFETCHED_BYTES = least
    batches = [torch.full((size,), number) for number, size in enumerate([64 * 784, 2, 1 << 17, 2])]
    arrived = list(tp.Feed(batches, device=sim.device))
    consumer, small = sim.runtime.current_stream(), sim.calls[:4]
    assert small == [("pin", True), ("copy", True, consumer, True, True)] * 2
    assert [call[1] for call in sim.calls[4:] if call[0] == "copy"] == [False, False]
    assert all(torch.equal(there.cpu(), here) for there, here in zip(arrived, batches, strict=True))
    ((movable, packed),) = tp.Feed([(Movable(), torch.nn.utils.rnn.pack_sequence([torch.ones(2)]))], device=sim.device)
    assert movable.device == packed.data.device == sim.device and packed.batch_sizes.is_cpu


def other_accelerators_get_plain_copies():
    sim = simulated_device.install()
    batches = list(tp.Feed(torch.arange(4), 2, device=sim.device))
    assert [call[0] for call in sim.calls] == ["copy", "copy"]
    assert batches[0].device == sim.device and take(batches) == [[0, 1], [2, 3]]


def copies_are_ordered_against_the_consumer():
    sim = streamed()
    feed, oracle = tp.Feed(Noisy(10), 2, seed=0, device=sim.device), tp.Feed(Noisy(10), 2, seed=0)
    consumer, batches = sim.runtime.current_stream(), []
    for _ in range(3):
        for batch in feed:
            # The last things before a batch is handed over: wait for its own event, then claim each tensor.
            wait, *claims = [call for call in sim.calls if call[1]][-3:]
            events = [call[3] for call in sim.calls if call[0] == "record_event"]
            assert wait == ("wait_event", True, consumer, events[len(batches)])
            assert [(name, stream, id(tensor)) for name, _, stream, tensor in claims] == [
                ("record_stream", consumer, id(tensor)) for tensor in batch
            ]
            batches.append(batch)
    (side,) = [call[2] for call in sim.calls if call[0] == "new stream"]
    background = [call[:3] if call[0] == "record_event" else call for call in sim.calls if not call[1]]
    pinned_copy = [("pin", False), ("copy", False, side, True, True)]
    assert background == [*pinned_copy, *pinned_copy, ("record_event", False, side)] * 15
    assert sim.host_reads == 0
    assert take(batches) == take(oracle) + take(oracle) + take(oracle)


def every_kind_of_batch_arrives():
    sim, x = streamed(), torch.ones(2)
    batch = {"a": Frozen(x), "b": Pair(x, "text"), "c": types.MappingProxyType({"x": x}), "d": Movable()}
    (moved,) = tp.Feed([batch], device=sim.device)
    assert [type(part) for part in moved.values()] == [type(part) for part in batch.values()]
    assert [tensor.device for tensor in nested.tensors(moved)] + [moved["d"].device] == [sim.device] * 4
    assert sum(call[0] == "record_stream" for call in sim.calls) == 3


def a_source_that_fits_lives_on_the_device():
    source = torch.rand(64, 8), np.arange(64)
    for free_bytes, copies in ((1 << 20, 2 + 2), (4096, 2 * 8 * 2)):
        sim = streamed()
        sim.runtime.free_bytes = free_bytes
        feed, oracle = (tp.Feed(source, 8, shuffle=True, seed=0, device=where) for where in (sim.device, None))
        batches = [*feed, *feed]
        assert sum(call[0] == "copy" for call in sim.calls) == copies and sim.host_reads == 0
        assert all(tensor.device == sim.device for tensor in nested.tensors(batches))
        assert take(batches) == take(oracle) + take(oracle)


def a_source_on_the_device_follows_edits():
    sim = streamed()
    columns = torch.zeros(4), np.zeros(4)
    feed = tp.Feed(columns, 4, device=sim.device)
    take(feed)
    columns[0].add_(1)
    assert take(feed) == [([1] * 4, [0] * 4)]
    columns[1][:] = 2
    assert take(feed) == [([1] * 4, [2] * 4)]


def state_in_the_data_is_saved_at_the_position_and_not_ahead():
    sim = streamed()
    feed, fresh = (tp.Feed(Counter(20), 2, device=sim.device, prefetch=3) for _ in range(2))
    next(batches := iter(feed))
    fresh.load_state_dict(feed.state_dict())
    assert take(fresh) == take(batches) == take(tp.Feed(Counter(20), 2))[1:]


def a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    sim = streamed()
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    for device in (sim.device, torch.device("meta")):
        ((moved,),) = tp.Feed([(packed,)], device=device)
        assert moved.data.device == moved.sorted_indices.device == device and moved.batch_sizes.is_cpu


def check_lengths_stay_on_the_cpu(device):
    rows, seen = [torch.ones(length, 2) for length in (3, 1, 2, 2)], []
    collate = functools.partial(tp.data.pad_collate, lengths=True)

    def note(_, batch):
        seen.append((batch[0].device.type, batch[1].device.type, batch[1].tolist()))

    for data in (
        tp.Feed(rows, 4, collate=collate, device=device, workers=1, batch_transform=lambda batch: batch),
        DataLoader(rows, 4, collate_fn=collate),
    ):
        run(tp.Epoch(tp.Step(forward=note, device=device), torch.nn.Linear(1, 1), data))
    assert seen == [(device.type, "cpu", [3, 1, 2, 2])] * 2


def lengths_stay_on_the_cpu():
    check_lengths_stay_on_the_cpu(streamed().device)


def only_a_views_own_bytes_are_pinned():
    corpus = torch.arange(64 * 4096).view(64, 4096)
    images = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    for view in (corpus[:, 7:42], corpus[3:5], corpus[0, :9].expand(4, 9), corpus[0, :20].unfold(0, 5, 1), images):
        sim = streamed()
        (arrived,) = tp.Feed([view], device=sim.device)
        assert sim.runtime.pinned_bytes == view.nbytes and sim.blocking_copies == 0
        assert torch.equal(arrived.cpu(), view)
    assert arrived.stride() == images.stride()


def indirect_sources(device):
    x, y = torch.arange(80.0).view(40, 2).to(device), torch.arange(40).to(device)
    return [
        Subset(Subset(TensorDataset(x, y), range(39, 3, -1)), range(0, 36, 2)),
        tp.data.Windows((x, y), 4, 2),
        Subset(tp.data.Windows((x, y), 4), range(5, 30)),
        (x, y, np.arange(40)),
    ]


def device_tensors_behind_a_subset_or_windows_make_no_blocking_upload():
    sim = streamed()
    for source, on_cpu in zip(indirect_sources(sim.device), indirect_sources("cpu")):
        sim.reset()
        batches = list(tp.Feed(source, 4, shuffle=True, seed=0))
        assert sim.blocking_copies == sim.host_reads == 0
        assert sum(call[0] == "copy" for call in sim.calls) == len(batches)  # the indices, once for all columns
        assert take(batches) == take(tp.Feed(on_cpu, 4, shuffle=True, seed=0))


def fit_pins_and_copies_ahead():
    def fitted(net, **options):
        data = list(zip(*samples(32)))
        criterion = torch.nn.CrossEntropyLoss()
        sim.reset()
        options |= {"optimizer": sgd(net), "criterion": criterion, "epochs": 1, "batch_size": 8, "progress": False}
        return dict(tp.fit(net, data, data, **options))

    sim = streamed()
    expected = fitted(plain_net(), device="cpu")
    for device in (sim.device, None):
        torch.testing.assert_close(fitted(plain_net().to(sim.device), device=device), expected)
        assert [call[1] for call in sim.calls if call[0] == "pin"] == [False] * 16  # in the background
        assert sim.blocking_copies == 0
    places = set()
    fitted(plain_net(), device=sim.device, size=lambda batch: places.add(batch[1].device.type) or 8)
    assert places == {"cpu"}


def python_floats_arrive_as_float32_where_there_is_no_float64():
    sim = simulated_device.install()
    devices.WITHOUT_FLOAT64.add(simulated_device.NAME)
    sim.runtime.has_float64 = False
    rows = [([0.5] * 6, number % 3, 0.25) for number in range(8)]
    (batch,) = tp.Feed(rows, 8, device=sim.device)
    assert [part.dtype for part in batch] == [torch.float32, torch.int64, torch.float32]
    assert next(iter(tp.Feed(rows, 8, device="cpu")))[2].dtype == torch.float64
    net, step = plain_net(), tp.Step(torch.nn.CrossEntropyLoss(), device=sim.device)
    chain = step ** tp.Split(learn(sgd(net), accumulate=2), report())
    assert run(tp.Epoch(chain, net, tp.Feed([row[:2] for row in rows], 3)))["train/loss"][0] > 0
    sim.runtime.has_float64 = True
    devices.WITHOUT_FLOAT64.remove(simulated_device.NAME)


def a_source_that_is_on_the_device_needs_no_copy_per_batch():
    sim = streamed()
    source = torch.arange(64).to(sim.device)
    sim.reset()
    batches = list(tp.Feed(source, 8, shuffle=True, seed=0))
    assert [call[0] for call in sim.calls] == ["copy"]
    assert take(batches) == take(tp.Feed(torch.arange(64), 8, shuffle=True, seed=0))


def reading_ahead_changes_neither_batches_nor_position():
    sim, reused = streamed(), torch.zeros(1)

    def build(prefetch):
        return tp.Feed(DataLoader(Noisy(12), 2, shuffle=True), seed=1, device=sim.device, prefetch=prefetch)

    whole, feed, fresh = take(build(0)), build(3), build(3)
    assert take(feed, 2) == whole[:2]
    fresh.load_state_dict(feed.state_dict())
    assert take(fresh) == whole[2:]
    assert take(tp.Feed(lambda: reused.add_(1), device=sim.device), 4) == [[1], [2], [3], [4]]


def batch_operators_run_on_the_device_and_a_model_trains():
    sim = streamed()
    images, labels = torch.randint(256, (16, 1, 2, 2), dtype=torch.uint8), torch.randint(2, (16,))
    weights = []
    for device in ("cpu", sim.device):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2)).to(device)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        prepare = tp.data.RandomFlip() ** tp.data.Normalize(0.5, 0.25)
        for x, y in tp.Feed((images, labels), 4, shuffle=True, device=device, batch_transform=prepare):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        assert sim.host_reads == 0
        weights.append(net[1].weight.detach().cpu())
    torch.testing.assert_close(*weights)
    assert sim.host_reads == 1
    with pytest.raises(RuntimeError, match="same device"):
        net(images.float())


def test_on_a_simulated_device():
    simulated_device.run(
        other_accelerators_get_plain_copies,
        python_floats_arrive_as_float32_where_there_is_no_float64,
        small_batches_are_copied_by_the_consumer_until_a_large_one_comes,
        copies_are_ordered_against_the_consumer,
        every_kind_of_batch_arrives,
        a_source_that_fits_lives_on_the_device,
        a_source_on_the_device_follows_edits,
        state_in_the_data_is_saved_at_the_position_and_not_ahead,
        a_packed_sequence_keeps_its_batch_sizes_on_the_cpu,
        lengths_stay_on_the_cpu,
        only_a_views_own_bytes_are_pinned,
        device_tensors_behind_a_subset_or_windows_make_no_blocking_upload,
        fit_pins_and_copies_ahead,
        a_source_that_is_on_the_device_needs_no_copy_per_batch,
        reading_ahead_changes_neither_batches_nor_position,
        batch_operators_run_on_the_device_and_a_model_trains,
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_cuda_points_to_auto():
    with pytest.raises(tp.PipelineError, match='"auto"'):
        tp.Feed(torch.arange(4), 2, device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"transform": torch.clone}, {"transform": torch.clone, "workers": 2}])
def test_batches_survive_a_slow_consumer_and_memory_stays_flat(options):
    rows, reserved = torch.arange(64.0)[:, None].repeat(1, 1 << 16), []
    with tp.Feed(rows, 4, device="cuda", **options) as feed:
        for _ in range(12):
            means = []
            for batch in feed:
                torch.cuda._sleep(2_000_000)
                means.append(batch.double().mean(1))
            assert torch.cat(means).tolist() == list(range(64))
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2] + rows.nbytes * 2


@pytest.mark.cuda
def test_a_batch_transform_is_seeded_on_the_gpu():
    feeds = [tp.Feed(torch.zeros(8), 4, seed=0, device="cuda", batch_transform=torch.rand_like) for _ in range(2)]
    before = torch.cuda.get_rng_state()
    assert take(feeds[0]) == take(feeds[1]) and torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.cuda
def test_lengths_stay_on_the_cpu_beside_a_gpu():
    check_lengths_stay_on_the_cpu(torch.device("cuda"))


@pytest.mark.cuda
def test_views_and_indirect_sources_reach_the_gpu_without_a_host_sync():
    corpus = torch.arange(64 * 4096).view(64, 4096)
    views = [corpus[:, 7:42], corpus[0, :9].expand(4, 9)]
    feeds = [tp.Feed(views, device="cuda"), *(tp.Feed(source, 4) for source in indirect_sources("cuda"))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        passes = [list(feed) for feed in feeds]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [views, *(tp.Feed(source, 4) for source in indirect_sources("cpu"))]
    assert list(map(take, passes)) == list(map(take, expected))
