import json
import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

PATH = Path(__file__).parents[2] / "notebooks" / "detection.ipynb"


def test_the_saved_run_reached_its_target():
    printed = "".join(
        output.get("text", "") for cell in nbformat.read(PATH, 4).cells for output in cell.get("outputs", ())
    )
    reached = dict(re.findall(r"(SSD|YOLO) +map_50 ([\d.]+)", printed))
    assert reached.keys() == {"SSD", "YOLO"} and min(map(float, reached.values())) >= 0.8


def test_a_shortened_run_learns_and_shows_boxes(tmp_path):
    notebook = nbformat.read(PATH, 4)
    (sizes,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    sizes.source = "TRAIN_IMAGES, VALID_IMAGES, EPOCHS = 2000, 60, 3"
    last = nbformat.v4.new_code_cell('print([history["valid/boxes/map_50"][-1] for history in histories.values()])')
    notebook.cells.append(last)
    NotebookClient(notebook, timeout=250, resources={"metadata": {"path": str(tmp_path)}}).execute()

    ssd, yolo = json.loads(last.outputs[0].text)
    assert ssd > 0.4 and yolo > 0.4
    pictures = [cell.outputs[-1].data for cell in notebook.cells if cell.source.splitlines()[-1].startswith("show(")]
    assert len(pictures) == 3 and all("image/png" in picture for picture in pictures)
    assert "Warning" not in json.dumps(
        [output.get("text") for cell in notebook.cells for output in cell.get("outputs", ())]
    )
