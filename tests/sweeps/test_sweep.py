"""A sweep in one process: its members, their folders, failures and bad input."""

import copy
import io
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn, mean_loss, sgd, step
from tests.sweeps.members import X, Y, alone, assert_each_equals_its_run_alone, build, network
from torchpipe.data.torch_private import stop_persistent_workers


def sweep(make, grid, **options):
    return tp.sweep(make, grid, progress=False, **options)


def plain(lr, fold=0):
    return build(lr, fold)


def test_each_member_equals_its_run_alone_and_the_callers_generator_stays():
    before = torch.get_rng_state()
    runs = sweep(plain, {"lr": [0.1, 0.3], "fold": np.arange(2), "seed": [0, 7]})
    assert torch.equal(torch.get_rng_state(), before)
    assert runs.points[:3] == [{"lr": 0.1, "fold": fold, "seed": seed} for fold, seed in ((0, 0), (0, 7), (1, 0))]
    assert runs[-1].hparams == {"lr": 0.3, "fold": 1, "seed": 7} and len({each["train/loss"][0] for each in runs}) == 8
    assert_each_equals_its_run_alone(runs)


def test_build_gets_the_seed_and_the_folder_if_it_takes_them(tmp_path):
    seen = []

    def make(seed, run_dir):
        seen.append((seed, torch.initial_seed()))
        return build(epochs=1, save=run_dir / "best.pt", run_dir=tp.RunDir(run_dir, keep=1), hparams={"width": 8})

    for _ in range(2):
        (history,) = sweep(make, [{"seed": 3}], run_dir=tmp_path)
    assert seen == [(3, 3)] * 2 and history.hparams == {"width": 8, "seed": 3}
    assert (tmp_path / "seed=3/best.pt").exists()


def test_a_sweep_resumes_after_ctrl_c_and_a_larger_grid_trains_only_what_is_new(tmp_path):
    trained = []

    def make(lr, fold):
        def note(summaries):
            trained.append((lr, tp.context().epoch))
            if pending and lr == 0.2:
                signal.raise_signal(pending.pop())

        return build(lr, fold, after=note)

    pending = bytearray([signal.SIGINT])  # a checkpoint would restore a list
    with pytest.raises(KeyboardInterrupt, match=r"after 1 of 2 runs\. The same call resumes") as caught:
        sweep(make, {"lr": [0.1, 0.2], "fold": [1]}, run_dir=tmp_path)
    assert len(caught.value.runs) == 1 and "1 that have not finished" in repr(tp.Runs.load(tmp_path))
    runs = sweep(make, {"fold": [1], "lr": [0.3, 0.2, 0.1]}, run_dir=tp.RunDir(tmp_path, keep=1))
    assert trained == [(0.1, 0), (0.1, 1), (0.2, 0), (0.3, 0), (0.3, 1), (0.2, 1)]
    assert [len(list(tmp_path.glob(f"fold=1,lr={lr}/checkpoints/*.pt"))) for lr in (0.1, 0.3)] == [2, 1]
    assert_each_equals_its_run_alone(runs)
    loaded = tp.Runs.load(tmp_path)
    assert loaded.points == runs.points and list(loaded) == list(runs)


def test_an_edited_build_does_not_get_the_old_results(tmp_path):
    sweep(lambda lr: build(lr, epochs=1), {"lr": [0.1]}, run_dir=tmp_path)
    assert len(sweep(lambda lr: build(lr, epochs=2), {"lr": [0.1]}, run_dir=tmp_path)[0]["valid/loss"]) == 2
    with pytest.raises(ExceptionGroup) as caught:
        sweep(lambda lr: build(2 * lr), {"lr": [0.1]}, run_dir=tmp_path)
    assert caught.group_contains(tp.CheckpointError, match="lr=0.2")


@pytest.mark.parametrize("in_workers", [False, True])
def test_failures_come_together_at_the_end_with_the_other_runs(in_workers):
    class Unpicklable(Exception):
        def __init__(self, first, second):
            super().__init__("no fold 3")

    def make(fold):
        if fold == 3:
            raise Unpicklable(1, 2)
        return build(fold=fold % 2, after=lambda summaries: 1 / fold)

    with ThreadPoolExecutor(1) as pool, pytest.raises(ExceptionGroup, match="2 of 4 runs failed") as caught:
        sweep(make, {"fold": range(4)}, executor=pool if in_workers else None)
    first, second = caught.value.exceptions
    assert isinstance(first, ZeroDivisionError) and "torchpipe: in the member fold=0" in first.__notes__
    assert "no fold 3" in str(second) and caught.value.runs.points == [{"fold": 1}, {"fold": 2}]


def test_threads_do_not_mix_their_random_numbers():
    with ThreadPoolExecutor(4) as pool:
        assert_each_equals_its_run_alone(sweep(plain, {"lr": [0.1], "seed": range(4)}, executor=pool))


def on_feed(feed, net=None):
    net = net or network()
    return tp.Loop(tp.Epoch(step() ** tp.Split(learn(sgd(net)), mean_loss()), net, feed), epochs=2)


@pytest.mark.parametrize("shared", ["cache", "feed"])
def test_members_share_stored_samples_and_no_position(shared, tmp_path, monkeypatch):
    def new_feed(**options):
        return tp.Feed(list(zip(X, Y)), 6, shuffle=True, transform=copy.copy, **options)

    builds = []
    encode = tp.data.settings.Settings._encode_samples
    monkeypatch.setattr(tp.data.settings.Settings, "_encode_samples", lambda *args: builds.append(1) or encode(*args))
    one = new_feed(preload=True)
    runs = sweep(lambda: on_feed(one if shared == "feed" else new_feed(cache=tmp_path)), {"seed": range(3)})
    assert len(builds) == 1
    for point, history in zip(runs.points, runs):
        assert dict(history) == dict(alone(point, lambda: on_feed(new_feed(preload=True)))[0])


def test_a_model_that_members_share_is_refused_unless_build_resets_it():
    net = network()
    fresh = copy.deepcopy(net.state_dict())

    def resetting():
        net.load_state_dict(fresh)
        return build(net=net)

    assert len(sweep(resetting, {"seed": range(2)})) == 2
    with pytest.raises(tp.PipelineError, match="a model that an earlier member has trained"):
        sweep(lambda: build(net=net), {"seed": range(2)})


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([{"lr": 0.1}, {"rate": 0.1}], "unexpected keyword argument 'rate'.*arguments: lr, fold"),
        ([{"lr": 0.1}, {"fold": 1}], "missing a required argument: 'lr'"),
        ({}, "grid is empty"),
        ([], "grid is empty"),
        ({"lr": [0.1], "fold": []}, "no value for 'fold'"),
        ({"lr": 0.1}, r"\{'lr': \[0.1\]\}"),
        ({"lr": "fast"}, "needs a list of values"),
        ({1: [2]}, "keys are names"),
        ([0.1, 0.2], "a mapping or a list of mappings"),
        (None, "a mapping or a list of mappings"),
        ({"lr": [0.1], "seed": [0, -1]}, "A seed must be"),
        ({"lr": [0.1], "seed": [0, 2**32]}, "A seed must be"),
        ({"lr": [0.1, 0.1]}, "would share a folder"),
        ({"lr": [1, "1"]}, "would share a folder"),
        ({"lr": ["Adam", "adam"]}, "would share a folder"),
        ({"lr": [lambda: 1, lambda: 2]}, "would share a folder"),
    ],
)
def test_a_bad_grid_is_refused_before_any_member_is_built(grid, message, tmp_path):
    with pytest.raises(tp.PipelineError, match=message):
        sweep(lambda lr, fold=0: pytest.fail("built"), grid, run_dir=tmp_path / "runs")
    assert not list(tmp_path.iterdir())


def test_other_bad_arguments_name_their_repair(tmp_path):
    grid, lock = {"seed": range(2)}, io.TextIOWrapper(io.BytesIO())
    (tmp_path / "file").touch()
    with ThreadPoolExecutor(1) as pool:
        for make, options, message in [
            (build(), {}, "a function that returns a new Loop"),
            (lambda: None, {}, "tp.recipe"),
            (lambda: None, {"executor": pool}, "tp.recipe"),
            (lambda: build(hparams={"log": lock}), {"executor": pool}, "cannot be sent to a worker"),
            (build, {"executor": 2}, "ProcessPoolExecutor"),
            (build, {"run_dir": tmp_path / "file"}, "is a file"),
            (lambda: build(run_dir=tmp_path / "own"), {"run_dir": tmp_path}, "Leave it out of the Loop"),
            (lambda: build(epochs=1, run_dir=tp.RunDir(tmp_path / "own", resume=True)), {}, "holds the member seed=0"),
        ]:
            with pytest.raises(tp.PipelineError, match=message):
                sweep(make, grid, **options)


def test_values_stay_text_in_folder_names_and_tables(tmp_path):
    hostile = ["../../up", "<b>$x$\n</b>", "é" * 300, "é" * 301, None, 1, nn.ReLU, (1, "a"), np.arange(2000)]
    runs = sweep(lambda note: build(epochs=1), {"note": hostile}, run_dir=tmp_path / "runs")
    names = {path.name for path in (tmp_path / "runs").iterdir()}
    assert len(names) == len(hostile) and {"note=..%2F..%2Fup", "note=ReLU", "note=None"} < names
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    for each in (runs, tp.Runs.load(tmp_path / "runs")):
        assert each.table("valid/loss")["note"].tolist()[:8] == [*hostile[:6], "ReLU", "(1, 'a')"]
        assert "<b>" not in each._repr_html_() + each.table("valid/loss")._repr_html_()
    assert runs[6:].best("valid/loss") == {"note": nn.ReLU}


def test_a_secret_in_the_grid_reaches_no_file(tmp_path):
    sweep(lambda api_key: build(epochs=1), {"api_key": ["open-sesame-123"]}, run_dir=tmp_path)
    (folder,) = tmp_path.iterdir()
    assert "sesame" not in folder.name + (folder / "run.json").read_text()
    assert json.loads((folder / "run.json").read_text())["sweep"]["point"] == {"api_key": "***"}


def test_a_sweep_at_a_url_resumes_and_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url = f"memory://{tmp_path.name}/cv"
    runs = sweep(plain, {"lr": [0.2, 0.1]}, run_dir=url)
    assert list(tp.Runs.load(url)) == list(runs)
    assert tp.diff(runs[0], f"{url}/lr=0.1").settings["train/optimizer 0.lr"] == (0.2, 0.1)


@pytest.mark.parametrize("in_terminal", [False, True])
def test_there_is_one_display_for_the_whole(in_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: in_terminal)
    monkeypatch.setattr("torchpipe.report.notebook.UPDATE_SECONDS", 0)
    tp.sweep(plain, {"lr": [0.1, 0.2]})
    shown = capsys.readouterr().err
    assert "2/2 runs" in shown and "epoch 1/2" not in shown
    assert shown.count("\n") == (1 if in_terminal else 2)
    assert ("lr=0.2: epoch 2" if in_terminal else "lr=0.2: train/loss=") in shown


def test_a_frozen_backbone_may_be_shared_unless_its_statistics_move():
    def make():
        return build(net=nn.Sequential(backbone, nn.Linear(6, 3)), epochs=1)

    backbone = nn.BatchNorm1d(6).requires_grad_(False).eval()
    backbone.register_buffer("cache", torch.zeros(1), persistent=False)
    backbone.register_forward_hook(lambda layer, *_: setattr(layer, "cache", torch.ones(1)))
    assert dict(sweep(make, {"seed": range(2)})[1]) == dict(alone({"seed": 1}, make)[0])
    backbone.train()
    with pytest.raises(tp.PipelineError, match=r"'running_mean' would not start afresh.*eval\(\)"):
        sweep(make, {"seed": range(2)})


def test_members_do_not_inherit_persistent_workers():
    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    shared, own = (torch.utils.data.DataLoader(list(zip(X, Y)), 18, **options) for _ in range(2))
    try:
        runs = sweep(lambda: on_feed(shared), {"seed": range(2)})
        assert dict(runs[1]) == dict(alone({"seed": 1}, lambda: on_feed(own))[0])
    finally:
        stop_persistent_workers(shared)
        stop_persistent_workers(own)


def test_a_key_at_its_default_finds_the_finished_run(tmp_path):
    def make(lr, fold=0):
        return build(lr, fold, epochs=1)

    def folders():
        return sorted(path.name for path in tmp_path.iterdir())

    sweep(make, {"lr": [0.1, 0.2]}, run_dir=tmp_path)
    for _ in range(2):
        runs = sweep(make, {"lr": [0.1], "fold": [0, 1], "seed": [0]}, run_dir=tmp_path)
    assert folders() == ["fold=1,lr=0.1,seed=0", "lr=0.1", "lr=0.2"]
    assert_each_equals_its_run_alone(runs, make)
    table = tp.Runs.load(tmp_path).table("valid/loss", over="seed")
    assert sorted(table[["lr", "fold", "count"]].values.tolist()) == [[0.1, 0, 1], [0.1, 1, 1], [0.2, 0, 1]]
    sweep(lambda lr, fold=1: make(lr, fold), {"lr": [0.2], "fold": [1]}, run_dir=tmp_path)  # another default
    assert "fold=1,lr=0.2" in folders()
    sweep(lambda lr, noise=3: make(lr), {"lr": [0.2], "noise": [3]}, run_dir=tmp_path)  # the old run did not know it
    assert "lr=0.2,noise=3" in folders()
    with pytest.raises(tp.CheckpointError, match="default fold=0, and build now has fold=1"):
        sweep(lambda lr, fold=1: make(lr), {"lr": [0.2]}, run_dir=tmp_path)


@pytest.mark.parametrize("noises, folders", [([0.0, 0.5], ["noise=0.5"]), ([0.0, 0], ["noise=0.0"])])
def test_a_default_of_0_is_the_grids_0_point_0(noises, folders, tmp_path):
    def make(lr, noise=0, fold=0):
        return build(lr, fold, epochs=1)

    sweep(make, {"lr": [0.1], "fold": [0, 1]}, run_dir=tmp_path)
    sweep(make, {"lr": [0.1], "fold": [0], "noise": noises}, run_dir=tmp_path)
    assert [path.name.rpartition(",")[2] for path in tmp_path.glob("*noise*")] == folders
    if 0.5 in noises:
        assert tp.Runs.load(tmp_path).table("valid/loss", over="fold")["count"].tolist() == [2, 1]
