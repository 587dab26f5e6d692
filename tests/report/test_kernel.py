"""The live display, in a real Jupyter kernel."""

import ast
import re
import time
from pathlib import Path

import pytest

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")
ROOT = Path(__file__).parents[2]

SETUP = """
import sys, time, torch, torchpipe as tp
from tests.runs import looped

def slow(data):
    time.sleep(pause)

def made(*more, **options):
    torch.manual_seed(0)
    return looped(slow, *more, **{"progress": True, **options})
"""


class Kernel:
    def __init__(self):
        self.manager, self.client = jupyter_client.manager.start_new_kernel(cwd=ROOT, startup_timeout=120)

    def run(self, code, interrupt_on=None):
        """A cell's output messages. It is interrupted once a display's text holds ``interrupt_on``."""
        messages = []

        def hear(message):
            nonlocal interrupt_on
            if message["msg_type"] not in ("status", "execute_input"):
                messages.append(message)
            if interrupt_on and interrupt_on in message["content"].get("data", {}).get("text/plain", ""):
                interrupt_on = None
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=hear, timeout=200, stop_on_error=False)
        return messages

    def value(self, expression):
        *_, result = self.run(f"print(end=repr({expression}))")  # one write, which no flush can split
        assert result["msg_type"] == "stream", result["content"]
        return ast.literal_eval(result["content"]["text"])


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    try:
        assert [message["content"] for message in kernel.run(SETUP) if message["msg_type"] == "error"] == []
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def html(message):
    return message["content"]["data"]["text/html"]


def test_one_display_is_updated_in_place_and_seldom(kernel):
    pytest.importorskip("matplotlib")
    began = time.monotonic()
    first, *later = kernel.run("pause = 0.004; history = made(tp.Accuracy() ** tp.Log('<i>'), epochs=150).run()")
    seconds = time.monotonic() - began
    assert first["msg_type"] == "display_data" and {message["msg_type"] for message in later} == {"update_display_data"}
    assert {message["content"]["transient"]["display_id"] for message in later} == {
        first["content"]["transient"]["display_id"]
    }
    assert 2 <= len(later) <= 1 + seconds / 0.4
    assert any("data:image/png" in html(message) and "As of epoch" in html(message) for message in later[:-1])
    last = html(later[-1])
    assert "epoch 150/150" in last and "width:100.0%" in last and "data:image/png" in last
    assert f">{kernel.value('dict(history)')['valid/loss'][-1]:.4g}<" in last
    assert any(" left<" in html(message) for message in later[:-1]) and " left<" not in last
    assert "&lt;i&gt;" in last and "<i>" not in last and "<script" not in last


def test_an_interrupted_cell_carries_on_to_the_unbroken_result(kernel):
    kernel.run(
        "pause = 0; unbroken = dict(made(epochs=100, progress=False).run()); pause = 0.05; loop = made(epochs=100)"
    )
    *displays, error = kernel.run("loop.run();", interrupt_on="valid/loss")
    assert error["content"]["ename"] == "KeyboardInterrupt" and "interrupted at step" in html(displays[-1])
    [message] = error["content"]["traceback"]
    assert message.startswith("Interrupted at step") and "loop.run() resumes" in message
    assert 0 < kernel.value("len(loop.history['valid/loss'])") < 100
    kernel.run("pause = 0")
    first, *_, last = kernel.run("loop.run();")
    assert "epoch 1/100" not in html(first) and "<table" in html(first) and "epoch 100/100" in html(last)
    assert kernel.value("dict(loop.history) == unbroken")
    assert "Nothing was trained" in "".join(message["content"]["text"] for message in kernel.run("loop.run();"))


def test_the_display_has_a_row_for_each_epoch_and_the_latest_image_matrix_and_text(kernel):
    kernel.run(
        "pause = 0; shown = [tp.Lambda(lambda _: torch.rand(3, 4, 4)) ** tp.Log('image', kind='image'),"
        "tp.Lambda(lambda _: torch.tensor([[tp.context().step + 500, 70701]] * 2)) ** tp.Log('matrix'),"
        "tp.Lambda(lambda _: f'<b>$step {tp.context().step}') ** tp.Log('text')]"
    )
    last = html(kernel.run("history = made(*shown).run()")[-1])
    assert all(f">{loss:.4g}<" in last for loss in kernel.value("history['valid/loss']"))
    assert ">train/lr<" in last and ">0.01<" in last and "The logged image" in last
    assert re.search(r">1</th><td[^>]*>508<", last)  # rows are numbered, as the classes of a confusion matrix
    assert ">70701<" in last and "&lt;b&gt;<span>$</span>step 8" in last and "As of" not in last


def test_without_matplotlib_there_is_the_table(kernel):
    kernel.run("pause = 0; kept = sys.modules.get('matplotlib'); sys.modules['matplotlib'] = None")
    try:
        messages = kernel.run("made().run();")
    finally:
        kernel.run("sys.modules['matplotlib'] = kept\nif kept is None: del sys.modules['matplotlib']")
    assert {message["msg_type"] for message in messages} == {"display_data", "update_display_data"}
    assert "<table" in html(messages[-1]) and "<img" not in html(messages[-1])


def test_a_failure_is_shown_and_progress_can_be_off(kernel):
    *displays, error = kernel.run("pause = 0; made(lambda _: 1 / 0).run()")
    assert "epoch 1/3" in html(displays[-1]) and "failed at step 0" in html(displays[-1])
    assert error["content"]["ename"] == "ZeroDivisionError"
    assert kernel.run("made(progress=False).run();") == []


def test_a_figure_shows_once_with_no_pyplot(kernel):
    pytest.importorskip("matplotlib")
    [result] = kernel.run("pause = 0; made(progress=False).run().plot()")
    assert "image/png" in result["content"]["data"]
