"""Save's files, and weights that are tied or frozen."""

import math
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, run, step
from tests.storage.on_disk import Died, dies_in, loop_at, names, scores

SUFFIXES = pytest.mark.parametrize("suffix", [".pt", ".safetensors"])


def saving(folder, values, *after, name="best.pt", run_dir=None, offset=0, **options):
    """A Loop whose Save gets ``values``, and writes a model whose bias is the round's number plus ``offset``."""
    net = nn.Linear(1, 1)

    def mark(_):
        net.bias.data.fill_(tp.context().epoch + offset)

    stage = mark ** scores(*values) ** tp.Save(net, folder / name, **options)
    return loop_at(run_dir, stage, *after, epochs=len(values))


def biases(folder):
    paths = [path for path in folder.iterdir() if path.is_file()]
    return {path.name: tp.models.average_weights([path])["bias"].item() for path in paths}


@given(st.lists(st.sampled_from([1, 2, 3, 4, 5, math.nan]), min_size=1, max_size=7), st.integers(1, 3), st.booleans())
def test_top_keeps_the_best_files(tmp_path_factory, values, top, is_max):
    folder, net = tmp_path_factory.mktemp("top"), nn.Linear(1, 1)
    save = tp.Save(net, folder / "best.pt", "max" if is_max else "min", top=top)
    for index, value in enumerate(values):
        net.bias.data.fill_(index)
        save(value)
    numbers = [index for index, value in enumerate(values) if not math.isnan(value)]
    best = sorted(numbers, key=lambda index: -values[index] if is_max else values[index])[:top]
    assert biases(folder) == {f"best-{i + 1:04d}.pt" if i != best[0] else "best.pt": i for i in best}


@pytest.mark.parametrize("options", [{"top": 3}, {"keep": 3}, {"top": 2, "name": "best.safetensors"}])
@pytest.mark.parametrize("epoch", [1, 3, 4])
def test_a_kill_between_the_file_and_the_checkpoint_leaves_the_same_files(tmp_path, options, epoch):
    values = (5, 4, 6, 3, 3.5, 2)
    saving(tmp_path / "unbroken", values, **options).run()
    with pytest.raises(Died):
        saving(tmp_path / "broken", values, dies_in(epoch), run_dir=tmp_path / "run", **options).run()
    saving(tmp_path / "broken", values, dies_in(None), run_dir=tmp_path / "run", **options).run()
    assert biases(tmp_path / "broken") == biases(tmp_path / "unbroken")


@SUFFIXES
def test_an_earlier_runs_files_are_set_aside_together(tmp_path, suffix):
    saving(tmp_path, (4, 3, 2, 1), keep=2, name=f"best{suffix}").run()
    saving(tmp_path, (2, 1), keep=2, name=f"best{suffix}", offset=10).run()
    saving(tmp_path, (1,), name=f"best{suffix}", offset=20).run()
    expected = {"best": 20, "earlier-1-best": 3, "earlier-1-best-0003": 2}
    expected |= {"earlier-2-best": 11, "earlier-2-best-0001": 10}
    assert biases(tmp_path) == {name + suffix: bias for name, bias in expected.items()}


def test_a_users_files_are_moved_only_where_they_are_in_the_way(tmp_path):
    for name in ("best.pt", "best-0001.pt", "best-2024.pt"):
        (tmp_path / name).write_text(name)
    saving(tmp_path, (2, 1), keep=2).run()
    for name in ("earlier-1-best.pt", "earlier-1-best-0001.pt", "best-2024.pt"):
        assert (tmp_path / name).read_text() == name.removeprefix("earlier-1-")


def test_a_run_that_resumes_spares_what_another_has_written_meanwhile(tmp_path):
    saving(tmp_path, (3, 2), run_dir=tmp_path / "run").run()
    saving(tmp_path, (1,), offset=10).run()
    with pytest.warns(tp.TorchpipeWarning, match="best.pt should hold this run's best weights so far, for the value 2"):
        saving(tmp_path, (3, 2, 1), run_dir=tmp_path / "run").run()
    assert biases(tmp_path) == {"best.pt": 2, "earlier-1-best.pt": 1, "earlier-2-best.pt": 10}


def test_starting_afresh_in_a_run_folder_keeps_its_best_weights(tmp_path):
    saving(tmp_path / "run", (2, 1), run_dir=tmp_path / "run").run()
    best = (tmp_path / "run/best.pt").read_bytes()
    shutil.rmtree(tmp_path / "run/checkpoints")
    saving(tmp_path / "run", (9,), run_dir=tmp_path / "run").run()
    assert (tmp_path / "run/earlier-1-best.pt").read_bytes() == best


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_best_file_that_is_missing_or_stale_after_a_resume_is_reported(tmp_path, is_stale):
    saving(tmp_path, (2,), run_dir=tmp_path / "run").run()
    first = (tmp_path / "best.pt").read_bytes()
    saving(tmp_path, (2, 1), run_dir=tmp_path / "run").run()
    (tmp_path / "best.pt").write_bytes(first) if is_stale else (tmp_path / "best.pt").unlink()
    with pytest.warns(tp.TorchpipeWarning, match="best.pt should hold .* is missing or holds others"):
        saving(tmp_path, (2, 1, 5), run_dir=tmp_path / "run").run()


def test_one_run_replaces_its_own_file_from_any_place_and_after_load_state_dict(tmp_path):
    def build():
        net = plain_net()
        save = tp.Save(net, tmp_path / "last.pt", None)
        return loop_at(None, save, save, net=net)

    first, second = build(), build()
    first.run()
    second.load_state_dict(first.state_dict())
    second.run(3)
    assert names(tmp_path) == ["last.pt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top": 2, "keep": 2}, "not both"), ({"top": 2, "mode": None}, "mode="), ({"top": 0}, "top must be")],
)
def test_bad_options_for_save(options, message):
    with pytest.raises(tp.PipelineError, match=message):
        tp.Save(plain_net(), "best.pt", **options)


def tied_net():
    net = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 200), nn.Linear(200, 3))
    net[2].weight = net[1].weight
    return net


@SUFFIXES
def test_tied_weights_are_stored_once(tmp_path, suffix):
    net = tied_net()
    watch = scores(1) ** tp.Save(net, tmp_path / f"best{suffix}") ** tp.EarlyStop(2, restore=net)
    run(tp.Epoch(step(), net, batches()), watch, run_dir=tmp_path)
    once = net[1].weight.nbytes
    copies = {path.name: path.stat().st_size // once for path in [*tmp_path.rglob("*.pt"), tmp_path / f"best{suffix}"]}
    assert copies == {f"best{suffix}": 1, "initial_weights.pt": 1, "000001-step-0.pt": 2}
    tp.models.load_weights(loaded := tied_net(), tmp_path / f"best{suffix}")
    assert_same_weights(loaded, net)


def test_a_safetensors_name_gets_that_format(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    tp.Save(net, tmp_path / "model.safetensors", "min")(1.0)
    assert_same_weights(safetensors.torch.load_file(tmp_path / "model.safetensors"), net)


def test_average_weights(tmp_path):
    nets = [noisy_net(seed).bfloat16() for seed in range(3)]
    suffixes = (".pt", ".safetensors", ".pt")
    paths = [tp.models.save_weights(net, tmp_path / f"{i}{suffixes[i]}") for i, net in enumerate(nets)]
    torch.save(nn.DataParallel(nets[2]).state_dict(), paths[2])
    mean = tp.models.average_weights(iter(paths))
    expected = torch.stack([net[0].weight.double() for net in nets]).mean(0).bfloat16()
    assert torch.equal(mean["0.weight"], expected) and mean["1.num_batches_tracked"].dtype == torch.int64
    noisy_net().load_state_dict(mean)
    with pytest.raises(tp.CheckpointError, match=r"from different models: they differ in 1.weight"):
        tp.models.average_weights([paths[0], tp.models.save_weights(plain_net(), tmp_path / "other.pt")])
    for wrong in ([], paths[0]):
        with pytest.raises(tp.PipelineError, match="a list of one or more files"):
            tp.models.average_weights(wrong)


def mostly_frozen(seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3))
    net[:2].requires_grad_(False)
    return net


FROZEN_BYTES = 300 * 300 * 4


def fine_tuning(folder, *more, net, epochs=4, **options):
    """Its first round stays the best."""
    opt = torch.optim.Adam(net.parameters(), 0.01)
    train = tp.Epoch(step() ** learn(opt) ** tp.EMA(net, 0.5), net, batches())
    watch = scores(1, 2, 1.5, 2) ** tp.Save(net, folder / "best.pt") ** tp.EarlyStop(9, restore=net)
    run_dir = tp.RunDir(folder, resume=True, source=False, **{"save_frozen": False, **options})
    ending = tp.AtEnd(tp.Epoch(step(), net, batches()))
    return tp.Loop(train, watch, *more, ending, epochs=epochs, run_dir=run_dir, progress=False)


def test_frozen_parameters_are_in_no_file_and_the_run_resumes_exactly(tmp_path):
    fine_tuning(tmp_path / "unbroken", net=(expected := mostly_frozen()), save_frozen=True).run()
    fine_tuning(tmp_path / "run", net=mostly_frozen(), epochs=2).run()
    fine_tuning(tmp_path / "run", net=(net := mostly_frozen())).run()
    assert sum(path.stat().st_size for path in (tmp_path / "run").rglob("*")) < FROZEN_BYTES
    assert_same_weights(net, expected)
    for name in (None, "train/ema"):
        last = [tp.load_checkpoint(tmp_path / each, mostly_frozen(), name=name) for each in ("run", "unbroken")]
        assert_same_weights(*last)
    tp.models.load_weights(best := mostly_frozen(), tmp_path / "run/best.pt")
    assert_same_weights(best, expected)


def test_other_frozen_values_are_refused_and_nothing_is_loaded(tmp_path):
    def nudged():
        net = mostly_frozen()
        net[1].weight[-1, -1] += 1e-6
        return net

    fine_tuning(tmp_path, net=mostly_frozen(), epochs=1).run()
    net = nudged()
    attempts = (
        fine_tuning(tmp_path, net=net).run,
        lambda: tp.load_checkpoint(tmp_path, net),
        lambda: tp.models.load_weights(net, tmp_path / "best.pt"),
    )
    for attempt in attempts:
        with pytest.raises(tp.CheckpointError, match=r"1\.weight ha[sd] other values.*same base weights"):
            attempt()
        assert_same_weights(net, nudged())
    with pytest.raises(tp.CheckpointError, match="different model"):
        fine_tuning(tmp_path, net=plain_net()).run()


@pytest.mark.parametrize("how", ["unfrozen", "through data"])
def test_a_frozen_parameter_that_changes_is_saved_and_its_best_values_come_back(tmp_path, how):
    def launch(name, epochs, **options):
        def shrink(_):
            net[1].weight.data.mul_(0.9)

        net = mostly_frozen()
        change = tp.Unfreeze(net) if how == "unfrozen" else shrink
        fine_tuning(tmp_path / name, change, net=net, epochs=epochs, **options).run()
        return net, tp.load_checkpoint(tmp_path / name, mostly_frozen())

    expected = launch("unbroken", 4, save_frozen=True)
    launch("run", 2)
    best, last = launch("run", 4)
    assert_same_weights(best, expected[0])
    assert_same_weights(last, expected[1])
    assert torch.equal(best[1].weight, mostly_frozen()[1].weight) and not torch.equal(last[1].weight, best[1].weight)


@pytest.mark.parametrize("first", [True, False])
def test_the_option_may_be_switched_between_launches(tmp_path, first):
    fine_tuning(tmp_path, net=mostly_frozen(), epochs=2, save_frozen=first).run()
    fine_tuning(tmp_path, net=mostly_frozen(), save_frozen=not first).run()
    assert (max(tmp_path.glob("checkpoints/*")).stat().st_size < FROZEN_BYTES) == first


def test_ranks_resume_without_frozen_parameters(tmp_path):
    def launch(name, epochs):
        net = mostly_frozen(tp.distributed.rank())  # rank 0's weights count
        fine_tuning(tmp_path / name, net=net, epochs=epochs).run()

    tp.distributed.launch(lambda: [launch("unbroken", 3), launch("run", 2), launch("run", 3)], 2)
    assert_same_weights(*(tp.load_checkpoint(tmp_path / name, mostly_frozen()) for name in ("run", "unbroken")))


@SUFFIXES
def test_save_leaves_frozen_parameters_out_on_its_own(tmp_path, suffix):
    net = mostly_frozen()
    loop_at(None, scores(2, 1) ** tp.Save(net, tmp_path / f"best{suffix}", top=2, save_frozen=False), net=net).run()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < FROZEN_BYTES / 10
    tp.models.load_weights(loaded := mostly_frozen(), tmp_path / f"best{suffix}")
    assert_same_weights(loaded, net)
    assert sorted(tp.models.average_weights(tmp_path.iterdir())) == ["3.bias", "3.weight"]
