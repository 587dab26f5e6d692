"""The notebook on sweeps. Its cells run in this process, for fewer epochs, since a kernel is slow to start."""

import json
from unittest import mock

from tests.helpers import ROOT

PATH = ROOT / "notebooks/sweeps.ipynb"


def test_it_runs_with_one_display_for_the_sweep():
    names = {"__name__": "__main__"}
    with (
        mock.patch("torchpipe.report.notebook.in_notebook", return_value=True),
        mock.patch("IPython.display.display") as display,
    ):
        for cell in json.loads(PATH.read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]).replace("epochs=12", "epochs=2"), names)
    assert display.call_count == 1 and "<b>15/15 runs</b>" in display.return_value.update.call_args[0][0]["text/html"]
    assert names["ensemble"] > 0.85 and names["members"].shape == (5, 360, 10)


def test_it_is_saved_with_a_table_a_plot_and_no_path():
    text = PATH.read_text("utf-8")
    assert [part for part in ("15/15 runs", "<th>std</th>", "image/png", "The curves part") if part not in text] == []
    assert len(text) < 250_000 and "/tmp" not in text and "stderr" not in text
