"""The MLflow logger with the real client, on a server that goes down. The server is a mock on loopback."""

import http.server
import json
import os
import random
import threading
import types
import urllib.parse

import pytest

import torchpipe as tp
from tests.loggers.test_mlflow import mlflow
from tests.runs import at_step, looped, run_until
from tests.storage.on_disk import wait_for_uploads
from torchpipe.loggers import outbox
from torchpipe.storage import uploads

pytestmark = pytest.mark.filterwarnings("ignore:An upload to MLflow")


class Tracker(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        state = self.server.state
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        assert state.answers.wait(60)
        code = 503 if state.is_down else 400 if body.get("params") else 200
        state.failures += code == 503
        if code == 200:
            state.metrics += body.get("metrics", [])
            state.status = body.get("status", state.status)
        keys = urllib.parse.parse_qs(self.path.partition("?")[2]).get("metric_key", ())
        run = {"info": {"run_id": "a" * 32, "experiment_id": "0", "artifact_uri": state.artifacts}}
        reply = json.dumps({"run": run, "metrics": [each for each in state.metrics if each["key"] in keys]}).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    state = types.SimpleNamespace(is_down=False, failures=0, metrics=[], status=None, answers=threading.Event())
    state.answers.set()
    state.artifacts = (tmp_path / "artifacts").as_uri()
    state.steps = lambda: [int(each["step"]) for each in state.metrics if each["key"] == "valid/loss"]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setattr("urllib3.util.retry.Retry._sleep_backoff", lambda retry: retry.get_backoff_time())
    monkeypatch.setattr(uploads, "FIRST_WAIT_SECONDS", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tracker) as running:
        running.state = state
        state.logger = lambda: tp.loggers.MLflow(tracking_uri=f"http://127.0.0.1:{running.server_port}")
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        state.answers.set()
        wait_for_uploads()
        running.shutdown()


def test_training_and_checkpoints_go_on_while_the_server_hangs(server, tmp_path):
    hang, answer = at_step(0, server.answers.clear), at_step(8, server.answers.set)
    looped(hang, answer, loggers=[server.logger()], run_dir=tmp_path / "run").run()
    assert (server.steps(), server.status) == ([3, 6, 9], "FINISHED")


def test_a_signal_ends_the_run_while_the_server_hangs(server, monkeypatch):
    monkeypatch.setattr(outbox, "URGENT_SECONDS", 0.01)
    hang = lambda name, value, step: server.answers.clear()  # noqa: E731
    with pytest.warns(tp.TorchpipeWarning, match="has not got the last values"):
        run_until("interrupted", loggers=[server.logger(), hang])


@pytest.mark.parametrize("restarts", [False, True])
def test_what_an_outage_kept_back_is_sent_later_and_once(restarts, server, tmp_path):
    def go_down():
        wait_for_uploads()
        server.is_down = True

    before, variables = random.getstate(), dict(os.environ)
    loop = looped(at_step(4, go_down), loggers=[server.logger()], run_dir=tmp_path / "run")
    with pytest.warns(tp.TorchpipeWarning, match="has not got the last values"):
        loop.run()
    assert server.steps() == [3] and server.failures > 2
    assert random.getstate() == before and dict(os.environ) == variables
    server.is_down = False
    if restarts:
        loop = looped(lambda _: None, loggers=[server.logger()], run_dir=tp.RunDir(tmp_path / "run", resume=True))
    history = loop.run()
    assert [each["value"] for each in server.metrics if each["key"] == "valid/loss"] == history["valid/loss"]
    assert (server.steps(), server.status) == ([3, 6, 9], "FINISHED")


def test_a_call_that_the_server_refuses_blocks_no_other(server):
    with pytest.warns(tp.TorchpipeWarning, match="MLflow failed"):
        looped(loggers=[server.logger()], hparams={"lr": 1}).run()
    assert server.steps() == [3, 6, 9]


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return mlflow.MlflowClient()


def test_a_name_that_is_the_folder_of_another_keeps_its_key_in_a_file_store(file_store):
    def log(_):
        for value, name in enumerate(("a", "a/b", "a/b/c", "d/e", "d")):
            tp.context().log(name, value)

    loop = looped(log, loggers=[tp.loggers.MLflow()])
    loop.run(1)
    loop.run(2)
    (run,) = file_store.search_runs(["0"])
    found = {key: value for key, value in run.data.metrics.items() if key.startswith(("train/a", "train/d"))}
    assert found == {"train/a": 0, "train/a.b": 1, "train/a.b.c": 2, "train/d/e": 3, "train/d_": 4}


def test_the_run_that_the_environment_names_is_used_and_ended(file_store, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", file_store.create_run("0").info.run_id)
    history = looped(loggers=[tp.loggers.MLflow(tags={"fold": 2})]).run(1)
    (run,) = file_store.search_runs(["0"])
    assert [run.data.metrics["valid/loss"]] == history["valid/loss"]
    assert (run.info.status, run.data.tags["fold"]) == ("FINISHED", "2")


def test_on_databricks_the_notebooks_experiment_is_the_default(file_store, monkeypatch):
    monkeypatch.setattr(mlflow.MlflowClient, "tracking_uri", "databricks")  # the store stays the local one
    with pytest.raises(tp.PipelineError, match=r"no default experiment.*experiment="):
        looped(loggers=[tp.loggers.MLflow()]).run(1)
    notebook = file_store.create_experiment("notebook")
    monkeypatch.setattr("mlflow.tracking.default_experiment.registry.get_experiment_id", lambda: notebook)
    looped(loggers=[tp.loggers.MLflow()]).run(1)
    assert len(file_store.search_runs([notebook])) == 1
