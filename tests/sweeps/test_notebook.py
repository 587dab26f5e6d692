"""The notebook on sweeps. Its cells run in this process, since a kernel would take longer to start than they do."""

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
            exec("".join(cell["source"]) if cell["cell_type"] == "code" else "", names)
    assert display.call_count == 1 and "<b>15/15 runs</b>" in display.return_value.update.call_args[0][0]["text/html"]
    assert names["ensemble"] > 0.95 and names["members"].shape == (5, 360, 10)


def test_it_is_saved_with_a_table_a_plot_and_no_path():
    text = PATH.read_text("utf-8")
    assert [part for part in ("15/15 runs", "<th>std</th>", "image/png", "The curves part") if part not in text] == []
    assert len(text) < 250_000 and "/tmp" not in text and "stderr" not in text
