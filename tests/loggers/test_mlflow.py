"""The MLflow logger, with the real client on a local store."""

import json
import math
import os
import random
import signal
from pathlib import Path

import pytest
import torch

import torchpipe as tp
from tests.loggers.test_loggers import FLAT, HPARAMS, IMAGE, assert_is_the_sound, decoded, media
from tests.processes import run_script
from tests.runs import at_step, looped, run_until

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # it is read on import, and holds for child processes too
mlflow = pytest.importorskip("mlflow")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # where the store puts files
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder / 'mlflow.db'}")
        yield mlflow.MlflowClient()


@pytest.fixture
def experiment(client, request):
    return request.node.name


def runs(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def points(client, run, name):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))


def files(client, run):
    return Path(client.download_artifacts(run.info.run_id, ""))


def test_it_gets_parameters_metrics_media_and_files(client, experiment, tmp_path):
    before = random.getstate()
    logger = tp.loggers.MLflow(experiment=experiment, run_name="first", tags={"fold": 1})
    loop = looped(media, loggers=[logger], hparams=HPARAMS, run_dir=tmp_path)
    loop.run(2)
    history = loop.run(3)
    assert random.getstate() == before and mlflow.active_run() is None
    (run,) = runs(client, experiment)
    assert (run.info.run_name, run.info.status, run.data.tags["fold"]) == ("first", "FINISHED", "1")
    assert run.data.params == {name: str(value) for name, value in FLAT.items()}
    assert points(client, run, "valid/loss") == list(zip([3, 6, 9], history["valid/loss"]))
    assert points(client, run, "train/lr") == [(0, 0.01), (3, 0.01), (6, 0.01)]
    stored = files(client, run)
    assert (stored / "pipeline.txt").read_text().startswith("Loop")
    assert json.loads((stored / "run.json").read_text())["status"] == "finished"
    assert (stored / "text/train/note/step-00000003.txt").read_text() == "<b>fine</b>"
    assert torch.equal(decoded(next(stored.glob("images/*picture*.png")).read_bytes()), IMAGE)
    assert_is_the_sound((stored / "audio/train/sound/step-00000000.wav").read_bytes())


@pytest.mark.parametrize(
    ("ending", "status", "reason"),
    [
        ("finished", "FINISHED", "the planned end is reached"),
        ("stopped", "FINISHED", "enough"),
        ("interrupted", "KILLED", "interrupted at step 5"),
        ("diverged", "FAILED", "not finite"),
        ("failed", "FAILED", "failed at step 4: ZeroDivisionError"),
    ],
)
def test_it_hears_how_the_run_ended(client, experiment, ending, status, reason):
    run_until(ending, loggers=[tp.loggers.MLflow(experiment=experiment)])
    (run,) = runs(client, experiment)
    assert (run.info.status, run.data.tags["torchpipe.ending"]) == (status, reason)
    assert points(client, run, "valid/loss")[0][0] == 3


def test_a_process_that_resumes_after_sigkill_carries_the_same_run_on(client, experiment, tmp_path):
    script = f"""
import os, signal, torchpipe as tp
from tests.runs import at_step, looped
os.chdir({os.getcwd()!r})  # where the store puts files
kill = at_step(6, lambda: signal.raise_signal(signal.SIGKILL))
looped(kill, loggers=[tp.loggers.MLflow(experiment={experiment!r})], run_dir={str(tmp_path)!r}, hparams={HPARAMS}).run()
"""
    killed = run_script("-c", script)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert [run.info.status for run in runs(client, experiment)] == ["RUNNING"]
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "running"

    statuses = set()
    options = {"loggers": [tp.loggers.MLflow(experiment=experiment)], "run_dir": tp.RunDir(tmp_path, resume=True)}
    looped(lambda _: None, hparams=HPARAMS, **options).run()
    watch = at_step(9, lambda: statuses.update(run.info.status for run in runs(client, experiment)))
    history = looped(watch, epochs=4, hparams=HPARAMS, **options).run()
    (run,) = runs(client, experiment)
    assert (statuses, run.info.status) == ({"RUNNING"}, "FINISHED")
    assert points(client, run, "valid/loss") == list(zip([3, 6, 9, 12], history["valid/loss"]))


def test_each_new_loop_and_each_branch_has_a_run_of_its_own(client, experiment, tmp_path):
    loggers = [tp.loggers.MLflow(experiment=experiment)]
    for run_dir in (None, None, tmp_path / "trunk", tp.RunDir(tmp_path / "branch", start_from=tmp_path / "trunk")):
        looped(loggers=loggers, run_dir=run_dir).run(1)
    assert len(runs(client, experiment)) == 4


def test_a_changed_hyperparameter_becomes_a_tag(client, experiment):
    loop = looped(loggers=[tp.loggers.MLflow(experiment=experiment)], hparams={"lr": 0.1, "width": 8})
    loop.run(1)
    loop.hparams.update(lr=0.5, depth=2)
    loop.run(2)
    (run,) = runs(client, experiment)
    assert run.data.params == {"lr": "0.1", "width": "8", "depth": "2"}
    assert {key: value for key, value in run.data.tags.items() if "changed" in key} == {"changed/lr": "0.5"}


def test_any_name_and_any_number_arrive(client, experiment):
    names = ["mAP@0.5 (x)", "../../up", "a//b/", "精度", "x" * 300]

    def log(_):
        for name in names:
            tp.context().log(name, 1.0)
            tp.context().log(name, "text")
            tp.context().log(name[:50], IMAGE, kind="image")
        tp.context().log("huge", math.inf)

    with pytest.warns(tp.TorchpipeWarning, match="huge is inf") as warned:
        hparams = dict.fromkeys(names, "v" * 7000)
        looped(at_step(0, lambda: log(0)), loggers=[tp.loggers.MLflow(experiment=experiment)], hparams=hparams).run(1)
    assert [str(each.message) for each in warned if "MLflow" in str(each.message)] == []
    (run,) = runs(client, experiment)
    assert {"train/mAP_0.5 _x_", "train/_/_/up", "train/a/_/b/_", "train/精度", "train/huge"} < set(run.data.metrics)
    assert len(run.data.params) == len(list(files(client, run).glob("text/**/*.txt"))) == len(names)


@pytest.mark.parametrize("given", [lambda run: run, lambda run: run.info.run_id, lambda run: None])
def test_a_users_run_is_used_and_left_open(client, given):
    with mlflow.start_run() as run:
        history = looped(loggers=[tp.loggers.MLflow(given(run))]).run(1)
        assert client.get_run(run.info.run_id).info.status == "RUNNING"
    assert points(client, run, "valid/loss") == [(3, *history["valid/loss"])]


def test_mlflows_own_choice_of_experiment_holds(client, experiment, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", experiment)
    looped(loggers=[tp.loggers.MLflow()]).run(1)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # so that it is put back, like the next
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    mlflow.set_experiment("chosen in code")
    looped(loggers=[tp.loggers.MLflow()]).run(1)
    assert len(runs(client, experiment)) == len(runs(client, "chosen in code")) == 1


@pytest.mark.parametrize(("run", "options"), [("digits", {}), ("0" * 32, {"run_name": "a"}), (mlflow, {})])
def test_what_is_no_run_is_refused(run, options):
    with pytest.raises(tp.PipelineError, match="a run or the options"):
        tp.loggers.MLflow(run, **options)
