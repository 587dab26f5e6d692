"""Run folders and weights at a URL. As a script, this is one launch of the run on S3."""

import json
import os
import pickle
import shutil
import signal
import sys
import threading
import urllib.request
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, noisy_net, plain_net
from tests.processes import Script
from tests.state import scenario
from tests.storage.on_disk import Died, contents, dies_in, loop_at, names, scores, wait_for_uploads
from tests.storage.test_failing_disks import files_up_to
from torchpipe.storage import uploads


class Store:
    """A folder behind a ``file://`` URL, whose uploads can be watched and broken, and the machine that writes to it."""

    def __init__(self, tmp_path, monkeypatch):
        self.path = tmp_path / "store"
        self.url = f"file://{self.path}"
        self.before_upload = lambda source: None
        self._tmp_path, self._monkeypatch = tmp_path, monkeypatch
        real = LocalFileSystem.put_file

        def put_file(system, source, target, **options):
            self.before_upload(Path(source))
            real(system, source, target, **options)

        monkeypatch.setattr(LocalFileSystem, "put_file", put_file)
        monkeypatch.setattr(uploads, "FIRST_WAIT_SECONDS", 0.001)
        self.use_machine("first")

    def use_machine(self, name):
        wait_for_uploads()
        self._monkeypatch.setenv("XDG_CACHE_HOME", str(self._tmp_path / name))

    def refuse(self, pattern):
        def check(source):
            if pattern and source.match(pattern):
                raise ConnectionError("the store is down")

        self.before_upload = check


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield Store(tmp_path, monkeypatch)
    wait_for_uploads()
    assert names(tmp_path / "here") == []


def rows(folder):
    return [line for line in (folder / "metrics.csv").read_text().splitlines() if "per_second" not in line]


def test_a_run_moves_between_machines_with_its_logs_and_files(store, tmp_path):
    def launch(where, epochs):
        net, run_dir = noisy_net(), tp.RunDir(where)
        watch = scores(5, 4, 6, 3, 2, 7) ** tp.Save(net, run_dir / "best.pt", top=2)
        loop_at(where, watch, net=net, epochs=epochs, source=True).run()
        return net

    expected = launch(tmp_path / "local", 6)
    for machine, epochs in (("first", 2), ("second", 4), ("first", 6)):
        store.use_machine(machine)
        net = launch(store.url, epochs)
    assert_same_weights(net, expected)
    assert rows(store.path) == rows(tmp_path / "local")
    for pattern in ("*.pt", "checkpoints/*", "source/tests/*"):
        assert names(store.path, pattern) == names(tmp_path / "local", pattern)
    assert_same_weights(torch.load(store.path / "best-0004.pt"), torch.load(tmp_path / "local/best-0004.pt"))
    with pytest.raises(tp.CheckpointError, match=f"{store.url} already holds a run"):
        loop_at(store.url, resume=False).run()


def test_a_mirror_does_not_outlive_its_store_but_keeps_what_the_script_put_there(store):
    loop_at(store.url, source=True).run()
    shutil.rmtree(store.path)
    (tp.RunDir(store.url) / "config.yaml").write_text("mine")
    assert loop_at(store.url, epochs=1, resume=False, source=True).run().epochs("train/loss") == [0]
    assert names(store.path, "checkpoints/*") == ["000001-step-5.pt"] and len(names(store.path, "events*")) == 1
    assert (store.path / "config.yaml").read_text() == "mine"


def test_training_does_not_wait_for_an_upload_and_the_store_never_lacks_a_checkpoint(store):
    def hold(source):
        if source.name == "000002-step-10.pt":
            began.set()
            assert trained.wait(60)
            seen.append((source.exists(), names(store.path, "checkpoints/*.pt")))

    def pace(_):
        epoch = tp.context().epoch
        wait_for_uploads() if epoch == 1 else epoch == 2 and began.wait(60)
        if epoch == 5:
            trained.set()

    began, trained, seen = threading.Event(), threading.Event(), []
    store.before_upload = hold
    loop_at(store.url, pace, epochs=6, keep=1).run()
    assert seen == [(True, ["000001-step-5.pt"])]
    assert names(store.path, "checkpoints/*") == ["000006-step-30.pt"]


def test_a_failed_upload_is_tried_again_and_reported_once(store):
    def fail_thrice(source):
        if source.name == "metrics.csv" and len(failures) < 3:
            failures.append(source)
            raise ConnectionError("the store is down")

    failures = []
    store.before_upload = fail_thrice
    with pytest.warns(tp.TorchpipeWarning, match="failed, and is tried again.*the store is down") as caught:
        loop_at(store.url, wait_for_uploads).run()
    assert len(caught) == 1 and names(store.path, "checkpoints/*") == ["000001-step-5.pt", "000002-step-10.pt"]


@pytest.mark.filterwarnings("ignore:An upload to")
@pytest.mark.parametrize("relaunches", [False, True])
def test_a_store_that_stays_down_is_an_error_that_loses_nothing(store, relaunches):
    store.refuse("*-step-*.pt")
    loop = loop_at(store.url, net=(net := plain_net()))
    with pytest.raises(tp.CheckpointError, match=r"the store is down.*kept in .*first.*run\(\) again"):
        loop.run()
    assert names(store.path, "checkpoints/*") == []
    store.refuse(None)
    (loop_at(store.url, side=pytest.fail) if relaunches else loop).run()
    assert_same_weights(tp.load_checkpoint(store.url, plain_net(1)), net)


def test_half_an_upload_does_not_count(store, monkeypatch):
    def cut(system, source, target, real=LocalFileSystem.put_file):
        real(system, source, target)
        if source.endswith("step-10.pt"):
            os.truncate(target, 100)
            shutil.copytree(store.path, store.path.with_name("at the kill"))

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "put_file", cut)
        loop_at(store.url, wait_for_uploads).run()
    folder = store.path.with_name("at the kill")
    loop_at(f"file://{folder}").run()
    assert "resumed from 000001" in (folder / "log.txt").read_text() and rows(folder) == rows(store.path)
    assert names(folder, "checkpoints/*") == ["000001-step-5.pt", "000002-step-10.pt"]


def test_a_damaged_checkpoint_in_the_store_falls_back(store):
    loop_at(store.url, wait_for_uploads, net=(expected := plain_net())).run()
    os.truncate(store.path / "checkpoints/000002-step-10.pt", 100)
    store.use_machine("second")
    with pytest.warns(tp.TorchpipeWarning, match="is damaged"):
        loop_at(store.url, wait_for_uploads, net=(net := plain_net())).run()
    assert_same_weights(net, expected)
    assert names(store.path, "checkpoints/*") == ["000001-step-5.pt", "000002-step-10.pt.damaged", "000003-step-10.pt"]


def test_a_store_that_cannot_be_listed_or_written_is_an_error_before_training(store, monkeypatch):
    store.refuse("*")
    with pytest.raises(tp.CheckpointError, match=r"could not be reached.*the store is down"):
        loop_at(store.url, side=pytest.fail).run()
    store.refuse(None)
    monkeypatch.setattr(LocalFileSystem, "ls", lambda *_, **__: os.read(-1, 1))
    with pytest.raises(tp.CheckpointError, match="could not be reached"):
        loop_at(store.url, side=pytest.fail).run()


def test_a_run_stops_uploading_once_another_has_taken_over(store):
    def take_over(_):
        if tp.context().epoch == 1:
            store.use_machine("second")
            loop_at(store.url, epochs=3).run()
            theirs.update(contents(store.path))
        wait_for_uploads()

    theirs = {}
    with pytest.raises(tp.CheckpointError, match="Another run has begun to write"):
        loop_at(store.url, take_over, epochs=5).run()
    assert contents(store.path) == theirs


def test_checkpoints_at_a_url_are_read_like_any(store, tmp_path):
    loop = loop_at(None, net=(net := plain_net()))
    loop.run_dir = tp.RunDir.new(store.url)
    loop.run()
    url = str(loop.run_dir)
    assert url.startswith(f"{store.url}/2") and repr(pickle.loads(pickle.dumps(loop.run_dir))) == f"RunDir({url!r})"
    store.use_machine("second")
    for source in (loop.run_dir, url, Path(url), f"{url}/checkpoints/", f"{url}/checkpoints/000002-step-10.pt"):
        assert_same_weights(tp.load_checkpoint(source, plain_net(1)), net)
    assert loop_at(tmp_path / "branch", start_from=url, side=pytest.fail).run().steps("train/loss") == [5, 10]
    with pytest.raises(tp.CheckpointError, match="holds no checkpoint"):
        tp.load_checkpoint(f"{store.url}/gone", net)


def saving(store, values, *after, run_dir=None):
    net = plain_net()
    return loop_at(
        run_dir, scores(*values) ** tp.Save(net, f"{store.url}/best.pt", top=2), *after, net=net, epochs=len(values)
    )


def test_save_to_a_url_carries_on_from_another_machine_and_spares_an_earlier_run(store, tmp_path):
    tp.models.save_weights(plain_net(7), f"{store.url}/best.pt")
    saving(store, (5, 4), run_dir=tmp_path / "run").run()
    store.use_machine("second")
    saving(store, (5, 4, 3), run_dir=tmp_path / "run").run()
    assert names(store.path) == ["best-0002.pt", "best.pt", "earlier-1-best.pt"]
    assert_same_weights(torch.load(store.path / "earlier-1-best.pt"), plain_net(7))
    tp.models.load_weights(net := plain_net(1), f"{store.url}/best.pt")
    assert_same_weights(net, tp.load_checkpoint(tmp_path / "run", plain_net()))
    tp.Save(net, f"{store.url}/best.pt", "min")(1.0)
    assert names(store.path) == ["best.pt", "earlier-1-best.pt", "earlier-2-best-0002.pt", "earlier-2-best.pt"]


@pytest.mark.filterwarnings("ignore:An upload to")
def test_a_best_file_that_a_killed_launch_had_not_sent_is_sent_by_the_next(store, tmp_path):
    saving(store, (5,), dies_in(None), run_dir=tmp_path / "run").run()
    store.refuse("best.pt")
    with pytest.raises(Died):
        saving(store, (5, 4, 9), dies_in(2), run_dir=tmp_path / "run").run()
    wait_for_uploads()
    store.refuse(None)
    saving(store, (5, 4), dies_in(None), run_dir=tmp_path / "run").run()
    assert_same_weights(torch.load(store.path / "best.pt"), tp.load_checkpoint(tmp_path / "run", plain_net()))
    assert names(store.path) == ["best-0001.pt", "best.pt"]


def test_a_stale_mirror_does_not_overwrite_a_newer_best_file(store, tmp_path):
    saving(store, (5,), run_dir=tmp_path / "run").run()
    store.use_machine("second")
    saving(store, (5, 4), run_dir=tmp_path / "run").run()
    newer = contents(store.path)
    store.use_machine("first")
    saving(store, (5, 4), run_dir=tmp_path / "run").run()
    assert contents(store.path) == newer


def test_a_resumed_save_sets_aside_a_file_that_replaced_its_own_at_the_url(store, tmp_path):
    saving(store, (5,), run_dir=tmp_path / "run").run()
    own = (store.path / "best.pt").read_bytes()
    tp.models.save_weights(plain_net(7), f"{store.url}/best.pt")
    saving(store, (5,), run_dir=tmp_path / "run").run()
    assert (store.path / "best.pt").read_bytes() == own
    (earlier,) = store.path.glob("earlier-*")
    assert_same_weights(torch.load(earlier), plain_net(7))


def test_fit_takes_a_url(store):
    net, url = plain_net(), "memory://bucket/fitted"
    options = {"optimizer": torch.optim.Adam(net.parameters()), "criterion": torch.nn.CrossEntropyLoss()}
    tp.fit(net, batches(), batches(), **options, epochs=2, patience=2, run_dir=url, progress=False)
    tp.models.load_weights(best := plain_net(1), f"{url}/best.pt")
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert_same_weights(best, net)


def test_ranks_with_a_sharded_model_resume_from_a_store(store, tmp_path):
    def launch(where, epochs):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        net = fully_shard(plain_net(), mesh=init_device_mesh("cpu", (2,)))
        (loop := loop_at(where, net=net, epochs=epochs, keep=1)).run()
        return loop

    def both():
        loop = launch(tmp_path / "local", 2)
        with files_up_to(5000), pytest.raises(tp.CheckpointError, match=r"could not be written.*disk space"):
            loop.run(3)
        assert names(tmp_path / "local", "checkpoints/*") == ["000002-step-6.pt", "000002-step-6.shards"]
        loop.run(3)
        launch(store.url, 2)
        store.use_machine("second")
        launch(store.url, 3)

    tp.distributed.launch(both, 2)
    assert names(store.path, "checkpoints/*.pt") == ["000003-step-9.pt"]
    assert {path.parent.name for path in store.path.glob("checkpoints/*/*")} == {"000003-step-9.shards"}
    assert_same_weights(*(tp.load_checkpoint(where, plain_net(1)) for where in (store.url, tmp_path / "local")))


def test_a_url_that_cannot_be_used_names_the_repair(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for use in (tp.RunDir, lambda url: tp.Save(plain_net(), url), lambda url: tp.load_checkpoint(url, plain_net())):
        with pytest.raises(ModuleNotFoundError, match="needs the package gcsfs"):
            use("gs://bucket/run")
        with pytest.raises(tp.PipelineError, match="no URL that starts with s4://"):
            use("s4://bucket/run")
    for logger in (tp.loggers.CSV, tp.loggers.TensorBoard):
        with pytest.raises(tp.PipelineError, match=r"is a URL.*run_dir"):
            logger("memory://bucket/log")
    with pytest.raises(tp.PipelineError, match="Give a local path"):
        loop_at(None).history.to_csv("memory://bucket/all.csv")
    with pytest.raises(tp.PipelineError, match="need a file name"):
        tp.Save(plain_net(), "memory://bucket")


class S3:
    """moto's server on loopback. It can kill a launch when half of a checkpoint has arrived."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self.victim = self.launch = None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def _answer(self, request, start_response):
        if request["REQUEST_METHOD"] == "PUT" and self.victim and self.victim in request["PATH_INFO"]:
            request["wsgi.input"].read(10_000)
            self.launch.kill()
            start_response("400 Bad Request", [])
            return []
        return self._moto(request, start_response)

    def run(self, machine):
        environment = {name: None for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))}
        environment |= {
            "AWS_ENDPOINT_URL": self.endpoint,
            "FSSPEC_S3": json.dumps({"endpoint_url": self.endpoint}),
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
            "NO_PROXY": "127.0.0.1",
            "XDG_CACHE_HOME": str(machine),
        }
        with Script("-m", __name__, **environment) as self.launch:
            self.launch.wait()
        print(self.launch.stderr)
        return self.launch.returncode

    def request(self, method, path):
        request = urllib.request.Request(f"{self.endpoint}/{path}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.read().decode()


def test_a_run_killed_during_an_upload_to_s3_resumes_bit_for_bit_from_an_empty_disk(tmp_path):
    s3 = S3()
    threading.Thread(target=s3.server.serve_forever, daemon=True).start()
    try:
        s3.request("PUT", "bucket")
        s3.victim = "checkpoints/000004"
        assert s3.run(tmp_path / "first") == -signal.SIGKILL
        listing = s3.request("GET", "bucket")
        assert "checkpoints/000003" in listing and "checkpoints/000004" not in listing
        s3.victim = None
        assert s3.run(tmp_path / "second") == 0
        assert s3.request("GET", "bucket").count("checkpoints/") == 2
    finally:
        s3.server.shutdown()
    mirror = tmp_path / "second/torchpipe/mirrors/s3/bucket/run"
    loop, modules = scenario.build(run_dir=tmp_path / "unbroken")
    history = loop.run()
    weights, values = torch.load(mirror / "result.pt")
    assert_same_weights(weights, modules)
    assert values == dict(history) and rows(mirror) == rows(tmp_path / "unbroken")
    assert "resumed from 000003" in (mirror / "log.txt").read_text()


if __name__ == "__main__":
    fsspec.config.conf.clear()  # it may have read its variables before this script was forked
    fsspec.config.set_conf_env(fsspec.config.conf)
    run_dir = tp.RunDir("s3://bucket/run", resume=True, every=2, source=False)
    # This run is faster than any upload, which would pass over most of its checkpoints.
    loop, modules = scenario.build(lambda _: tp.context().step < 7 and wait_for_uploads(), run_dir=run_dir)
    history = loop.run()
    torch.save((modules.state_dict(), dict(history)), run_dir / "result.pt")
    tp.load_checkpoint(run_dir, noisy_net(), name="train/module")
