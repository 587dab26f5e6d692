"""``python -m benchmarks.gpu``, on the CPU and without the packages that a bare GPU machine lacks."""

import contextlib
import os
import re
import time
import zipfile

import psutil
import pytest
import torch
import torch._inductor

from benchmarks import gpu, gpu_parts, training
from benchmarks.gpu import Outcome, Part

ABSENT = """
accelerate cloudpickle datasets ignite IPython lightning matplotlib mlflow moto nbclient nbformat onnx onnxruntime
onnxscript opacus pandas peft psutil pycocotools pytorch_optimizer s3fs schedulefree scipy sklearn tensorboard timm
torch_utils torchmetrics wandb
"""


# These run in this process below, which saves starting torch and its compiler for each.
IN_PROCESS = ("readme", "feeds", "training")


@pytest.mark.timeout(600)
def test_the_command_passes_on_a_bare_machine(tmp_path, monkeypatch, capsys):
    with zipfile.ZipFile(tmp_path / "bare.whl", "w") as wheel:
        wheel.writestr("sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    names = [name for name in gpu.parts("cpu", True) if name not in IN_PROCESS]
    options = ["--device=cpu", "--small", "--seconds=2400", f"--wheels={tmp_path}", f"--logs={tmp_path}"]
    status = gpu.main([*options, "--only", *names])
    table = capsys.readouterr().out
    assert status == 0, table
    assert re.findall(r"^(\S+) +ok ", table, re.MULTILINE) == names
    assert "no GPU" in table and "of spirals" in table and "bit for bit" in table and "over gloo" in table
    assert int(re.search(r"(\d+) skipped", table)[1]) >= 30


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "name, row", list(zip(IN_PROCESS, [r"loss 0\.[01]", r"over DataLoader: tensors \d", r"MLP: .* compiled \d"]))
)
def test_the_other_parts_give_their_figures(name, row, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: torch.no_grad()(graph.forward))
    monkeypatch.setitem(training.CONTENDERS, training.GRAPHED, training.CONTENDERS[training.TUNED])
    part = gpu.parts("cpu", True)[name]
    gpu_parts.main(part.command[2:])
    assert re.match(row, re.findall(part.figures, capsys.readouterr().out, re.MULTILINE)[-1])


def test_it_goes_on_after_a_failure_or_a_hang_and_leaves_no_process(tmp_path, capsys):
    hang = "import subprocess, time; print('=', subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
    chosen = {
        "fails": Part(1, ["-c", "raise ValueError('the cause')"]),
        "hangs": Part(1, ["-c", hang]),
        "passes": Part(1, ["-c", "print('noise'); print('= a figure')"]),
    }
    assert not gpu.tabulate(gpu.run_all(chosen, 6, tmp_path, os.environ))
    fails, hangs, passes = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"fails +FAILED .* s  ValueError: the cause", fails)
    assert re.fullmatch(r"passes +ok .* s  a figure", passes)
    worker = int(re.fullmatch(r"hangs +TIMED OUT .* s  (\d+)", hangs)[1])
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while psutil.Process(worker).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_without_a_card_nothing_passes_for_a_run_on_one(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"sees no GPU here\. --device cpu"):
        gpu_parts.main(["card", "cuda"])
    assert not gpu.tabulate([("card", Outcome("FAILED", 1, [])), ("readme", Outcome("ok", 1, []))])
    assert "readme" not in capsys.readouterr().out
