"""What a sweep's runs say together, against pandas and plain PyTorch."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import values
from tests.sweeps.members import X, alone, build, network


@pytest.fixture(scope="module")
def runs():
    grid = {"lr": [0.01, 0.5], "fold": range(2), "seed": range(2)}
    return tp.sweep(lambda lr, fold: build(lr, fold, epochs=4), grid, progress=False)


def scripted(curves, **options):
    """A run for each point ``(setting, seed)``, which logs the given numbers as ``valid/value``."""
    points = [{"setting": setting, "seed": seed} for setting, seed in curves]

    def make(setting, seed):
        return tp.Loop(values(*curves[setting, seed]), epochs=len(curves[setting, seed]))

    return tp.sweep(make, points, progress=False, **options)


def test_the_table_has_each_value_at_the_best_epoch_of_the_first_name(runs):
    rows = []
    for point, history in zip(runs.points, runs):
        epoch = np.argmax(history["valid/accuracy"])
        rows.append(point | {name: history[name][epoch] for name in ("valid/accuracy", "train/loss")})
    frame = pd.DataFrame(rows)
    expected = frame.groupby("lr")["valid/accuracy"].agg(["mean", "std", "count"]).reset_index()
    pd.testing.assert_frame_equal(runs.table("valid/accuracy", over=["fold", "seed"]), expected)
    both = runs.table("valid/accuracy", "train/loss", over="seed")
    assert both["train/loss mean"].tolist() == pytest.approx(
        frame.groupby(["lr", "fold"])["train/loss"].mean().tolist()
    )
    assert runs.best("valid/accuracy", ["fold", "seed"]) == {"lr": expected["lr"][expected["mean"].idxmax()]}
    assert runs.table().columns[:4].tolist() == ["lr", "fold", "seed", "valid/loss mean"]
    assert runs.table("valid/loss", over=["lr", "fold", "seed"])["count"].tolist() == [8]


def test_a_setting_that_diverges_once_is_not_best(tmp_path):
    scripted({("a", 0): [3.0, 2.0], ("a", 1): [4.0, 5.0], ("b", 0): [1.0], ("b", 1): [math.nan]}, run_dir=tmp_path)
    loaded = tp.Runs.load(tmp_path)
    np.testing.assert_equal(loaded.table("valid/value", over="seed")["mean"].tolist(), [3.0, math.nan])
    assert loaded.best("valid/value", "seed") == {"setting": "a"}
    assert loaded.best("valid/value") == {"setting": "b", "seed": 0}
    assert loaded.best("valid/value", mode="max") == {"setting": "a", "seed": 1}


def test_a_value_from_the_end_and_a_key_named_like_a_column():
    def make(std):
        at_end = tp.AtEnd(values(0, 0, 7.0, name="test"))
        return tp.Loop(values(1.0, 2.0), at_end, epochs=2)

    runs = tp.sweep(make, {"std": [0.5]}, progress=False)
    assert runs.table("valid/value", "test/value")["test/value mean"].tolist() == [7.0]
    assert runs.table("valid/value").iloc[0].tolist()[:2] == [0.5, 1.0]


def test_compare_draws_means_with_bands_where_all_runs_have_values():
    runs = scripted({("a", 0): [1.0, 2.0, 9.0], ("a", 1): [3.0, 6.0], ("b", 0): [5.0, 5.0]})
    (axes,) = tp.compare(runs, "valid/value", over="seed").axes
    drawn = {line.get_label(): line.get_ydata().tolist() for line in axes.lines}
    assert drawn == {"setting=a valid": [2.0, 4.0], "setting=b valid": [5.0, 5.0]}
    (band,) = axes.collections
    heights = band.get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((2 - 2**0.5, 4 + 8**0.5))
    assert len(tp.compare(runs).axes[0].lines) == 3


@pytest.mark.parametrize("on_disk", [False, True])
def test_predict_stacks_the_matching_members_with_their_restored_weights(on_disk, tmp_path):
    def make(lr):
        return build(lr, epochs=3, restore=True, monitor="loss", mode="max")

    runs = tp.sweep(make, {"lr": [0.1, 0.2], "seed": [0, 1]}, run_dir=tmp_path if on_disk else None, progress=False)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    nets = [alone({"lr": 0.2, "seed": seed}, make)[1].eval() for seed in range(2)]
    assert any(history.best("valid/loss", "max")[0] < 2 for history in runs[2:])
    torch.testing.assert_close(runs.predict(X, lr=0.2), torch.stack([net(X) for net in nets]))
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_predict_uses_the_model_that_was_evaluated():
    def make():
        trained, evaluated = build(), nn.Linear(6, 3).requires_grad_(False)
        seen.append(evaluated)
        return tp.Loop(trained.stages[0], tp.Epoch(tp.Step(), evaluated, [X]), epochs=1)

    seen = []
    torch.testing.assert_close(tp.sweep(make, {"seed": [0]}, progress=False).predict(X)[0], seen[0](X))


def test_plain_run_folders_load_by_their_hyperparameters(tmp_path):
    for name, width in (("a", 8), ("b", 8), ("c", 16)):
        build(epochs=1, net=network(), run_dir=tmp_path / name, hparams={"width": width}, progress=False).run()
    (tmp_path / "notes.txt").touch()
    assert tp.Runs.load(tmp_path).table("valid/loss")[["width", "count"]].values.tolist() == [[8, 2], [16, 1]]
    with pytest.raises(tp.PipelineError, match=r"Call tp\.sweep as before"):
        tp.Runs.load(tmp_path).predict(X)


def test_mistakes_name_what_there_is(runs, tmp_path):
    for mistake, message in [
        (lambda: runs.table("valid/loss", over="folds"), "'folds' is no key.*lr, fold, seed"),
        (lambda: runs.best("accuracy"), "There are: .*valid/accuracy"),
        (lambda: runs.predict(X, lr=0.3), r"No member has.*\[0.01, 0.5\]"),
        (lambda: runs[:0].table(), "No run has finished"),
        (lambda: tp.compare({"a": runs[0]}, over="seed"), "over= is for the runs of a sweep"),
        (lambda: tp.Runs.load(tmp_path), "holds no run folders"),
    ]:
        with pytest.raises((tp.PipelineError, KeyError), match=message):
            mistake()


def test_predict_passes_on_an_option_unless_it_is_a_key():
    def make(batch_size=None):
        (net := network()).register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        return build(net=net, epochs=1)

    sizes = bytearray()
    for key, expected in (("seed", [20, 16] * 2), ("batch_size", [32, 4])):
        runs = tp.sweep(make, {key: [20, 21]}, progress=False)
        sizes.clear()
        runs.predict(X, batch_size=20)
        assert list(sizes) == expected
