"""History.plot and tp.compare."""

import subprocess
import sys

import pytest

import torchpipe as tp
from tests.insight.runs import looped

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


def test_values_within_a_pass_put_all_curves_on_steps():
    figure = looped(tp.Select("loss") ** tp.Log("each")).run().plot(skip=1)
    assert curves(figure)["each", "train"][0] == [3, 4, 5, 6, 7, 8]
    assert curves(figure)["loss", "valid"][0] == [6, 9]
    assert {axes.get_xlabel() for axes in figure.axes} == {"step"}


def test_runs_are_overlaid_in_a_colour_each_under_any_name():
    first, second = looped(epochs=2).run(), looped(tp.Accuracy() ** tp.Log(r"$\bad{$")).run()
    figure = tp.compare({"_first": first, r"$\no$": second})
    assert curves(figure)["loss", "_first valid"] == ([1, 2], first["valid/loss"])
    assert curves(figure)["loss", r"$\no$ train"] == ([1, 2, 3], second["train/loss"])
    styles = [(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines]
    assert len(set(styles)) == 4 and styles[0][0] == styles[1][0] != styles[2][0]
    assert figure._repr_png_()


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
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
