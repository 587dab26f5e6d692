"""``python -m benchmarks.gpu``, on the CPU and without the packages that a bare GPU machine lacks."""

import os
import re
import subprocess
import zipfile

import pytest
import torch
import torch._inductor

from benchmarks import gpu, gpu_goals, gpu_parts, gpu_speed, loops
from benchmarks.gpu import Outcome, Part
from benchmarks.gpu_models import MODELS
from tests.processes import has_ended, until

ABSENT = """
accelerate cloudpickle datasets ignite IPython lightning matplotlib mlflow moto nbclient nbformat onnx onnxruntime
onnxscript opacus pandas peft psutil pycocotools pytorch_optimizer s3fs schedulefree scipy sklearn tensorboard timm
torch_utils torchmetrics wandb
"""


# The others run in this process below, or are all skipped here. That saves starting torch and its compiler for each.
IN_NEW_PROCESSES = ["card", "demo", "resume", "one-rank", "tests/eager"]


@pytest.mark.timeout(600)
def test_the_command_passes_on_a_bare_machine(tmp_path, monkeypatch, capsys):
    with zipfile.ZipFile(tmp_path / "bare.whl", "w") as wheel:
        wheel.writestr("sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    options = ["--device=cpu", "--small", "--seconds=2400", f"--wheels={tmp_path}", f"--logs={tmp_path}"]
    status = gpu.main([*options, "--only", *IN_NEW_PROCESSES])
    table = capsys.readouterr().out
    assert status == 0, table
    assert re.findall(r"^(\S+) +ok ", table, re.MULTILINE) == IN_NEW_PROCESSES
    assert "no GPU" in table and "of spirals" in table and "bit for bit" in table and "over gloo" in table
    assert int(re.search(r"(\d+) skipped", table)[1]) >= 10


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name, row", [("readme", r"loss 0\.[01]"), ("feeds", r"over DataLoader: tensors \d")])
def test_the_other_parts_give_their_figures(name, row, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    part = gpu.parts("cpu", True)[name]
    gpu_parts.main(part.command[2:])
    assert re.match(row, re.findall(part.figures, capsys.readouterr().out, re.MULTILINE)[-1])


def test_a_model_is_timed_under_each_loop_and_judged(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: torch.no_grad()(graph.forward))
    for loop, stand_in in [
        (gpu_goals.RECORDED_COMPILED, lambda *_, **__: 1 / 0),
        (gpu_goals.REDUCE_OVERHEAD, loops.by_hand),
    ]:
        monkeypatch.setitem(gpu_speed.LOOPS, loop, stand_in)
    gpu_speed.main(gpu.parts("cpu", True)["speed/MLP"].command[2:])
    output = capsys.readouterr().out
    figures = gpu_goals.figures_in(output)
    assert len(figures) == 4 and "recorded, Inductor fails: ZeroDivisionError" in output
    assert len({figure.loss for figure in figures.values()}) == 1
    gpu.log_of("speed/MLP", tmp_path).write_text(output)
    gpu.judge(tmp_path)
    assert capsys.readouterr().out.count("on 1 models of 11") == 3


def test_the_goals_are_judged_against_the_best_recorded_loop_and_met_only_on_all_models():
    def output(*milliseconds, memory=100):
        peaks = dict.fromkeys(gpu_goals.COLUMNS, 100) | {gpu_goals.OURS: memory}
        return "".join(f"= {gpu_goals.Figure(*row, peaks[row[0]], 0, 0, 0)}\n" for row in zip(peaks, milliseconds))

    outputs = {"a": output(4, 1, 0.1, 2, 0.9), "b": output(25, 1, 3, 0.7, memory=110)}
    assert list(gpu_goals.report(outputs))[-3:] == [
        "Mean speed over the plain loop: 10.00x, goal 8x, on 2 models of 2: met",
        "Least speed over the best recorded loop, b: 0.70x, goal 0.8x, on 2 models of 2: MISSED",
        "Most memory over the plain loop's, b: 1.10x, goal 1.1x, on 2 models of 2: met",
    ]
    assert list(gpu_goals.report(outputs | {"c": ""}))[-1].endswith("on 2 models of 3: met so far")


@pytest.mark.parametrize("rival", [loops.plain, loops.by_hand, loops.recorded])
def test_each_rival_does_the_whole_update_that_torchpipe_does(rival):
    def passes(loop):
        torch.manual_seed(0)
        workload = MODELS["Tabular"](True)
        one_pass = loop(workload)
        return one_pass(), one_pass(), workload.model[-1].weight

    torch.testing.assert_close(passes(rival), passes(lambda workload: loops.torchpipe(workload, compile=False)))


def test_it_goes_on_after_a_failure_or_a_hang_and_leaves_no_process(tmp_path, capsys, monkeypatch):
    class Impatient(subprocess.Popen):
        def wait(self, timeout=None):
            """The time of the part that hangs is over as soon as it has started its worker."""
            if timeout == 120 and hang in self.args:
                until(lambda: gpu.log_of("hangs", tmp_path).read_text().endswith("\n"))
                timeout = 0
            return super().wait(timeout)

    monkeypatch.setattr(subprocess, "Popen", Impatient)
    hang = "import subprocess, time; print('=', subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
    chosen = {
        "fails": Part(["-c", "raise ValueError('the cause')"]),
        "hangs": Part(["-c", hang]),
        "passes": Part(["-c", "print('noise'); print('= a figure')"]),
    }
    assert not gpu.tabulate(gpu.run_all(chosen, 120, tmp_path, os.environ))
    fails, hangs, passes = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"fails +FAILED .* s  ValueError: the cause", fails)
    assert re.fullmatch(r"passes +ok .* s  a figure", passes)
    worker = int(re.fullmatch(r"hangs +TIMED OUT .* s  (\d+)", hangs)[1])
    until(lambda: has_ended(worker))


def test_without_a_card_nothing_passes_for_a_run_on_one(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"sees no GPU here\. --device cpu"):
        gpu_parts.main(["card", "cuda"])
    assert not gpu.tabulate([("card", Outcome("FAILED", 1, [])), ("readme", Outcome("ok", 1, []))])
    assert "readme" not in capsys.readouterr().out
