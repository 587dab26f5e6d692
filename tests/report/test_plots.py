"""History.plot and tp.compare."""

import io
import sys

import pytest

import torchpipe as tp
from tests.processes import run_script
from tests.runs import looped

pytest.importorskip("matplotlib")


def curves(figure):
    return {
        (axes.get_title(), text.get_text()): (list(line.get_xdata()), list(line.get_ydata()))
        for axes in figure.axes
        for line, text in zip(axes.lines, axes.get_legend().get_texts(), strict=True)
    }


def test_train_and_validation_share_a_panel():
    history = looped(tp.Accuracy() ** tp.Log("accuracy")).run()
    figure = history.plot()
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy"]
    assert curves(figure) == {
        (name.split("/")[1], name.split("/")[0]): ([1, 2, 3], values) for name, values in history.items()
    }
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert set(curves(history.plot("loss"))) == {("loss", "train"), ("loss", "valid")}
    assert curves(history.plot("valid/loss", skip=1)) == {("loss", "valid"): ([2, 3], history["valid/loss"][1:])}
    assert history.plot(log=True).axes[0].get_yscale() == "log"


def test_values_within_a_pass_put_their_own_panel_on_steps():
    figure = looped(tp.Select("loss") ** tp.Log("each")).run().plot(skip=1)
    assert curves(figure)["each", "train"][0] == [3, 4, 5, 6, 7, 8]
    assert curves(figure)["loss", "valid"][0] == [2, 3]
    assert {axes.get_title(): axes.get_xlabel() for axes in figure.axes} == {"each": "step", "loss": "epoch"}


def test_runs_are_overlaid_in_a_colour_each_under_any_name():
    first, second = looped(epochs=2).run(), looped(tp.Accuracy() ** tp.Log(r"$\bad{$")).run()
    figure = tp.compare({"_first": first, r"$\no$": second})
    assert curves(figure)["loss", "_first valid"] == ([1, 2], first["valid/loss"])
    assert curves(figure)["loss", r"$\no$ train"] == ([1, 2, 3], second["train/loss"])
    styles = [(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines]
    assert len(set(styles)) == 4 and styles[0][0] == styles[1][0] != styles[2][0]
    assert figure._repr_png_()


def test_the_rate_is_drawn_when_asked_for_and_is_no_key():
    history = looped().run()
    assert curves(history.plot("train/lr")) == {("lr", "train"): ([1, 2, 3], [0.01] * 3)}
    assert "train/lr" not in history and len(history.plot().axes) == 1


def test_the_text_is_legible_on_a_dark_and_on_a_light_page():
    import matplotlib.image

    pixels = matplotlib.image.imread(io.BytesIO(looped().run().plot()._repr_png_()))
    title = pixels[:22]
    assert pixels[0, 0, 3] == 0 and 0.45 < title[title[..., 3] > 0.9][:, :3].mean() < 0.6


def test_runs_are_compared_by_their_folders(tmp_path):
    histories = {name: looped(run_dir=tmp_path / name).run() for name in ("a/x", "a/y [2]", "b/x")}
    (tmp_path / "a" / "notes").mkdir()

    def legend(runs):
        return {label: values for (_, label), (_, values) in curves(tp.compare(runs, "valid/loss")).items()}

    losses = {name: history["valid/loss"] for name, history in histories.items()}
    assert legend(tmp_path / "a" / "*") == {"x valid": losses["a/x"], "y [2] valid": losses["a/y [2]"]}
    assert legend(f"{tmp_path}/*/x") == {"a/x valid": losses["a/x"], "b/x valid": losses["b/x"]}
    assert legend(tmp_path / "a/y [2]") == legend([tmp_path / "a/y [2]"]) == {"y [2] valid": losses["a/y [2]"]}
    assert legend({"old": tmp_path / "b/x", "new": histories["a/x"]}).keys() == {"old valid", "new valid"}
    with pytest.raises(tp.PipelineError, match=r"No run folder matches.*runs/\*"):
        tp.compare(tmp_path)


def test_nothing_to_plot_is_explained():
    history = looped().run()
    with pytest.raises(KeyError, match="train/loss"):
        history.plot("los")
    with pytest.raises(tp.PipelineError, match="skip=3"):
        history.plot(skip=3)
    with pytest.raises(tp.PipelineError, match=r"tp\.Log"):
        tp.History().plot()
    with pytest.raises(tp.PipelineError, match="by name"):
        tp.compare([history])


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[plot\]"):
        looped().run().plot()


def test_optional_packages_load_only_when_used():
    script = (
        "import sys, torchpipe as tp; tp.check, tp.testing; print({'matplotlib', 'IPython', 'wandb'} & {*sys.modules})"
    )
    assert run_script("-c", script).stdout.strip() == "set()"
