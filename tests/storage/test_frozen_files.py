"""Frozen weights are stored once in a run folder, and whatever reads a checkpoint gives whole weights."""

import os
import shutil

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights
from tests.storage.on_disk import Died, contents, loop_at, names
from tests.storage.test_weight_files import FROZEN_BYTES, fine_tuning, mostly_frozen
from torchpipe.storage import checkpoint_files, frozen


@pytest.fixture(autouse=True)
def _small_models_count(monkeypatch, tmp_path):
    monkeypatch.setattr(frozen, "MIN_BYTES", FROZEN_BYTES)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def tuned(folder, *more, seed=0, **options):
    """With an EMA, EarlyStop's copy and AtEnd's."""
    net = mostly_frozen(seed)
    fine_tuning(folder, *(make(net) for make in more), net=net, **{"save_frozen": True, **options}).run()
    return net


def large_files(folder):
    return sorted(path.suffix for path in folder.rglob("*") if path.stat().st_size > FROZEN_BYTES)


def test_one_file_holds_them_and_the_script_need_not(tmp_path):
    expected = tuned(tmp_path / "unbroken")
    tuned(run := tmp_path / "run", epochs=2)
    assert_same_weights(tuned(run, seed=1, epochs=3), expected)
    assert_same_weights(tuned(run, seed=2), expected)
    assert_same_weights(torch.load(run / "best.pt", weights_only=True), expected)
    (run / "best.pt").unlink()
    assert large_files(run) == [".weights"]
    (stored,) = run.glob("checkpoints/*.weights")
    parts = [torch.load(path, weights_only=True)["train/module"] for path in (stored, run / "initial_weights.pt")]
    assert_same_weights(parts[0] | parts[1], mostly_frozen())


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_every_reader_gets_whole_weights(tmp_path, monkeypatch, prefix):
    run = f"{prefix}{tmp_path}/run"
    loop_at(None, net=(expected := mostly_frozen()), epochs=3).run()
    loop_at(run, net=(net := mostly_frozen())).run()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    (link := tmp_path / "latest.pt").symlink_to(tmp_path / "run/checkpoints/000002-step-10.pt")
    for source in (run, f"{run}/checkpoints", f"{run}/checkpoints/000002-step-10.pt", link):
        assert_same_weights(tp.load_checkpoint(source, mostly_frozen(1)), net)
    loop_at(run, net=(loaded := mostly_frozen(1))).load_checkpoint()
    assert_same_weights(loaded, net)
    loop_at(tmp_path / "branch", net=mostly_frozen(1), epochs=3, start_from=run).run()
    loop_at(run, net=(resumed := mostly_frozen(1)), epochs=3).run()
    assert_same_weights(resumed, expected)
    assert large_files(tmp_path / "run") == large_files(tmp_path / "branch") == [".weights"]
    shutil.rmtree(tmp_path / "run")
    assert_same_weights(tp.load_checkpoint(tmp_path / "branch", mostly_frozen(2)), expected)


def overwrite_now_and_then(net):
    return lambda _: tp.context().epoch % 2 and net[1].weight.data[-1].mul_(0.9)


@pytest.mark.parametrize("change", [tp.Unfreeze, overwrite_now_and_then])
def test_a_frozen_parameter_that_changes_goes_into_the_checkpoint(tmp_path, monkeypatch, change):
    for epochs in (1, 2, 3, 4):
        best = tuned(tmp_path / "run", change, epochs=epochs, seed=epochs - 1)
    monkeypatch.setattr(frozen, "MIN_BYTES", 1 << 60)
    assert_same_weights(best, tuned(tmp_path / "whole", change))
    assert_same_weights(*(tp.load_checkpoint(tmp_path / name, mostly_frozen(9)) for name in ("run", "whole")))
    assert len(names(tmp_path / "run", "checkpoints/*.weights")) == 1


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_around_any_file_resumes(tmp_path, monkeypatch, writes):
    def write(state, path, real=checkpoint_files.write):
        if next(count) == writes:
            raise Died
        real(state, path)

    count = iter(range(99))
    with monkeypatch.context() as patch, pytest.raises(Died):
        patch.setattr(checkpoint_files, "write", write)
        loop_at(tmp_path, net=mostly_frozen(), epochs=3).run()
    loop_at(tmp_path, net=mostly_frozen(), epochs=3).run()
    loop_at(None, net=(expected := mostly_frozen()), epochs=3).run()
    assert_same_weights(tp.load_checkpoint(tmp_path, mostly_frozen(1)), expected)
    assert large_files(tmp_path) == [".weights"]


@pytest.mark.parametrize(("spoil", "why"), [(os.remove, "missing"), (lambda path: os.truncate(path, 999), "damaged")])
def test_a_spoiled_file_is_an_error_that_changes_nothing(tmp_path, spoil, why):
    loop_at(None, net=(expected := mostly_frozen()), epochs=4).run()
    loop_at(run := tmp_path / "run", net=mostly_frozen()).run()
    spoil(*run.glob("checkpoints/*.weights"))
    before, net = contents(run), mostly_frozen()
    for attempt in (
        loop_at(run, net=net, epochs=3).run,
        loop_at(run, net=net).load_checkpoint,
        loop_at(tmp_path / "branch", net=net, start_from=run).run,
        lambda: tp.load_checkpoint(run, net),
        lambda: tp.load_checkpoint(f"file://{run}", net),
    ):
        with pytest.raises(tp.CheckpointError, match=rf"frozen-\w+\.weights, which is {why}.*save_frozen=False"):
            attempt()
    assert contents(run) == before
    assert_same_weights(net, mostly_frozen())
    loop_at(run, net=net, epochs=3, save_frozen=False).run()
    loop_at(run, net=mostly_frozen(), epochs=4).run()
    assert_same_weights(tp.load_checkpoint(run, mostly_frozen(1)), expected)


def test_a_file_that_is_deleted_during_the_run_is_written_again(tmp_path):
    def delete(_):
        os.remove(*tmp_path.glob("checkpoints/*.weights"))

    loop_at(tmp_path, delete, net=(net := mostly_frozen())).run()
    assert_same_weights(tp.load_checkpoint(tmp_path, mostly_frozen(1)), net)


def test_a_copied_checkpoint_gives_a_student_without_its_teachers_file(tmp_path):
    teacher, student = mostly_frozen().requires_grad_(False), nn.Linear(6, 3)
    loop_at(tmp_path / "run", net=student, side=lambda _: teacher).run()
    assert large_files(tmp_path / "run") == [".weights"]
    copy = shutil.copy(tmp_path / "run/checkpoints/000002-step-10.pt", tmp_path)
    assert_same_weights(tp.load_checkpoint(copy, nn.Linear(6, 3)), student)


@pytest.mark.parametrize("kind", ["few bytes", "small share", "ema"])
def test_small_frozen_parts_and_an_emas_copy_stay_in_the_checkpoint(tmp_path, monkeypatch, kind):
    net = mostly_frozen()
    if kind == "few bytes":
        monkeypatch.setattr(frozen, "MIN_BYTES", 2 * FROZEN_BYTES)
    elif kind == "small share":
        net.register_parameter("spare", nn.Parameter(torch.zeros(1000, 1000)))
    else:
        net.requires_grad_()
    fine_tuning(tmp_path, net=net, epochs=1, save_frozen=True).run()
    assert names(tmp_path, "checkpoints/*.weights") == []
    saved = torch.load(max(tmp_path.glob("checkpoints/*")), weights_only=True)["objects"]
    net.load_state_dict(saved["train/ema"]["weights"])


def test_ranks_get_the_frozen_weights_from_the_file(tmp_path):
    def launches():
        expected = tuned(tmp_path / "unbroken")
        tuned(tmp_path / "run", epochs=2)
        assert_same_weights(tuned(tmp_path / "run", seed=1 + tp.distributed.rank()), expected)

    tp.distributed.launch(launches, 2)
    assert large_files(tmp_path / "run/checkpoints") == [".weights"]


def test_load_state_dict_names_the_way_to_the_frozen_weights(tmp_path):
    loop_at(tmp_path, net=mostly_frozen()).run()
    state = torch.load(tmp_path / "checkpoints/000002-step-10.pt", weights_only=True)
    with pytest.raises(tp.CheckpointError, match="start_from="):
        loop_at(None, net=mostly_frozen()).load_state_dict(state)
