import re
from pathlib import Path

import nbformat

PATH = Path(__file__).parents[2] / "notebooks" / "detection.ipynb"


def test_the_saved_run_reached_its_target():
    printed = "".join(
        output.get("text", "") for cell in nbformat.read(PATH, 4).cells for output in cell.get("outputs", ())
    )
    reached = dict(re.findall(r"(SSD|YOLO) +map_50 ([\d.]+)", printed))
    assert reached.keys() == {"SSD", "YOLO"} and min(map(float, reached.values())) >= 0.8
