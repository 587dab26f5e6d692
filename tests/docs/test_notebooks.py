"""The notebooks run, show what their text says, and are saved with their outputs."""

import json
import re
from pathlib import Path

import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")

FOLDER = Path(__file__).parents[2] / "notebooks"
# What each must show, and what must hold when it has run.
NOTEBOOKS = {
    "tour": (["per update", "No findings", "EarlyStop: no gain", "image/png"], "history['valid/accuracy'][-1] > 0.88"),
    "explore": (
        ["suggestion=", "valid/confusion", "The logged image", "Nothing was trained", "torch.Size([64, 10])"],
        "history.last('valid/confusion').trace() > 350 and spread[wrong].mean() > 2 * spread[~wrong].mean()",
    ),
    "operators": (["does not resume exactly", "WorstRecall(10)"], "history['valid/worst recall'][-1] > 0.5"),
    "gan": (
        ["generator loss", "image/png"],
        # Most drawings lie nearest to the real digits of the kind that was asked for.
        "(y[torch.cdist(nets['generator'](noise, wanted), x).argmin(1)] == wanted).float().mean() > 0.6",
    ),
    "hunting_a_nan": (
        ["Sample 1234 of the data", "log1p(-1) gives -inf in layer 'compress'", "data:image/png"],
        "history.last('train/skipped') == 2 and labels[1234] == 2 and mended['train/accuracy'][-1] > 0.9",
    ),
    "checking": (
        ["4 findings", "No findings", "[dtype]", "[label-range]", "[non-finite]", "The bottleneck is"],
        "[finding.part for finding in tp.check(epoch_of(net, feed)).findings] == [\"layer '3' (Root)\"]",
    ),
}


def assert_shows(notebook, name):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = json.dumps(outputs)
    assert [wanted for wanted in NOTEBOOKS[name][0] if wanted not in text] == []
    assert [output for output in outputs if output.get("name") == "stderr"] == []
    return text


@pytest.fixture(scope="module")
def kernel():
    """One kernel for all notebooks, since the imports take longer than most of them."""
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


def execute(notebook, kernel, last_cell):
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
    client = nbclient.NotebookClient(notebook, kernel, timeout=200, resources={"metadata": {"path": FOLDER}})
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs(name, kernel):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    execute(notebook, kernel, f"assert {NOTEBOOKS[name][1]}")
    assert_shows(notebook, name)


def test_a_shortened_detection_run_learns_and_shows_boxes(kernel):
    notebook = nbformat.read(FOLDER / "detection.ipynb", 4)
    (sizes,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    sizes.source = "TRAIN_IMAGES, VALID_IMAGES, EPOCHS = 1000, 60, 3"
    (training,) = (cell for cell in notebook.cells if "Feed(train_samples, 32" in cell.source)
    training.source = training.source.replace("Feed(train_samples, 32", "Feed(train_samples, 16")
    execute(notebook, kernel, 'print([history["valid/boxes/map_50"][-1] for history in histories.values()])')

    ssd, yolo = json.loads("".join(output.text for output in notebook.cells[-1].outputs))
    assert ssd > 0.4 and yolo > 0.4
    pictures = [cell.outputs[-1].data for cell in notebook.cells if cell.source.splitlines()[-1].startswith("show(")]
    assert len(pictures) == 3 and all("image/png" in picture for picture in pictures)
    texts = [output.get("text") for cell in notebook.cells for output in cell.get("outputs", ())]
    assert "Warning" not in json.dumps(texts)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_its_outputs_are_saved_small_and_with_no_path(name):
    path = FOLDER / f"{name}.ipynb"
    text = assert_shows(nbformat.read(path, 4), name)
    assert path.stat().st_size < 250_000
    assert not re.search(r"[ \"'(]/(home|tmp|root|usr|work)/", text)
