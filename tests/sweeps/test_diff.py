"""The settings that a run records, and how two runs differ."""

import json
import shutil
import sys
import types

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn, mean_loss, step
from tests.sweeps.members import X, Y


def loop(folder=None, seed=0, lr=0.1, decay=0.0, smoothing=0.0, p=0.1, floor=0.0, x=X, epochs=2, **more):
    tp.seed(seed)
    torch.rand(more.get("draws", 0))
    net = nn.Sequential(nn.Linear(6, 8), more.get("activation", nn.ReLU)(), nn.Dropout(p), nn.Linear(8, 3))
    opt = torch.optim.SGD(net.parameters(), lr, weight_decay=decay)
    cosine = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total, floor))
    chain = tp.Step(nn.CrossEntropyLoss(label_smoothing=smoothing)) ** tp.Split(
        learn(opt, *more.get("on_gradients", ())) ** cosine, tp.Select("loss") ** tp.Log("loss")
    )
    train = tp.Epoch(chain, net, tp.Feed((x, Y), 12, shuffle=more.get("shuffle", False)))
    save = tp.Select("loss") ** tp.Save(net, folder / "best.pt") if folder else tp.Select("loss")
    run_dir = folder and tp.RunDir(folder, resume=True, allow_changes=more.get("allow_changes", False))
    return tp.Loop(train**save, epochs=epochs, run_dir=run_dir, progress=False, hparams=more.get("hparams"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"seed": 1}, {"seed": (0, 1)}),
        ({"lr": 0.2, "decay": 0.5}, {"train/optimizer 0.lr": (0.1, 0.2), "train/optimizer 0.weight_decay": (0.0, 0.5)}),
        ({"smoothing": 0.1}, {"train/criterion label_smoothing": (0.0, 0.1)}),
        ({"p": 0.5, "activation": nn.GELU}, {"train/module 2.p": (0.1, 0.5), "train/module 1.type": ("ReLU", "GELU")}),
        ({"floor": 0.01}, {"train/schedule eta_min": (0.0, 0.01)}),
        ({"epochs": 3}, {"epochs": (2, 3), "train/schedule T_max": (6, 9)}),
        ({"on_gradients": [tp.ClipGrad(1.0)]}, {"train/ClipGrad": ("(absent)", "present")}),
        ({"hparams": {"note": "x"}}, {"hparams note": ("(absent)", "x")}),
    ],
    ids=lambda value: ",".join(value),
)
def test_two_loops_differ_in_just_what_was_changed(change, expected):
    found = tp.diff(loop(), loop(**change))
    assert found and found.settings == expected and all(name in str(found) for name in expected)


def test_other_data_a_feeds_option_and_earlier_draws_show():
    assert list(tp.diff(loop(), loop(x=X + 1)).settings) == ["train/data samples[0]"]
    assert "shuffle" in tp.diff(loop(), loop(shuffle=True)).code["the Loop"]
    assert list(tp.diff(loop(), loop(draws=1)).settings) == ["random_state"]


def test_twins_do_not_differ_and_looking_changes_nothing(tmp_path):
    first = loop(tmp_path / "a")
    assert not tp.diff(first, first)
    history = first.run()
    loop(tmp_path / "b").run()
    for a in (first, history, tmp_path / "a", loop(tmp_path / "c")):
        assert not (found := tp.diff(a, tmp_path / "b")), found
    assert "No recorded setting" in str(found) and not (tmp_path / "c").exists()


def test_folders_tell_their_settings_code_versions_and_where_the_curves_part(tmp_path, monkeypatch):
    histories = []
    for name, floor in (("a", 0.0), ("b", 0.01)):
        (script := tmp_path / f"train_{name}.py").write_text(f"import torch\nfloor = {floor}  # <b>\n")
        monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(script)))
        monkeypatch.setitem(sys.modules, "some_package", types.SimpleNamespace(__version__=name))
        monkeypatch.setattr(sys, "argv", [str(script)])
        histories.append(loop(tmp_path / name, floor=floor).run())
    found = tp.diff(tmp_path / "a", tmp_path / "b")
    assert found.settings == {"train/schedule eta_min": (0.0, 0.01), "packages some_package": ("a", "b")}
    assert found.code == {"the script": "@@ -2 +2 @@\n-floor = 0.0  # <b>\n+floor = 0.01  # <b>"}
    same = [a == b for a, b in zip(*(each["train/loss"] for each in histories))]
    assert same[:3] == [True, True, False] and found.step == histories[0].steps("train/loss")[2]
    assert f"The curves part at step {found.step}: train/loss is" in str(found) and "<b>" not in found._repr_html_()


def test_run_json_follows_an_edit_and_keeps_the_seed(tmp_path):
    loop(tmp_path, seed=5).run()
    with pytest.warns(tp.TorchpipeWarning):
        loop(tmp_path, seed=6, smoothing=0.2, epochs=3, allow_changes=True).run()
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["seed"], record["limits"]["epochs"]) == (5, 3)
    assert record["settings"]["train/criterion"]["label_smoothing"] == 0.2


def test_a_secret_in_a_layer_is_not_recorded(tmp_path):
    class Remote(nn.Linear):
        def __init__(self, password):
            super().__init__(6, 3)
            self.password = password

        def forward(self, inputs):
            return super().forward(inputs)

    evaluation = tp.Epoch(step() ** mean_loss(), Remote("open-sesame-456"), [(X, Y)])
    tp.Loop(evaluation, epochs=1, run_dir=tmp_path, progress=False).run()
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["valid/module"]["password"] == "***"


def test_folders_of_earlier_releases_compare_by_what_they_have(release, tmp_path):
    shutil.copytree(release, tmp_path / "old")
    old = next(tmp_path.glob("old/**/metrics.csv")).parent
    assert not tp.diff(old, old) and "a has no record of them" in str(tp.diff(old, loop()))


def test_a_history_without_a_folder_is_refused():
    with pytest.raises(tp.PipelineError, match="Give the Loop itself"):
        tp.diff(loop(epochs=1).run(), loop())
