"""One run on each kind of store, and uploads that are cut off. The servers are the tests' own, on loopback."""

import asyncio
import contextlib
import functools
import http.server
import os
import shutil
import threading
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import torchpipe as tp
from tests.helpers import assert_same_weights, plain_net
from tests.storage.on_disk import Died, loop_at, names, scores, wait_for_uploads
from tests.storage.test_remote import S3, Store
from torchpipe.storage.remote import RemoteFolder


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield Store(tmp_path, monkeypatch)
    wait_for_uploads()


@contextlib.contextmanager
def in_memory(store, monkeypatch):
    yield (url := f"memory://{uuid.uuid4().hex}"), None
    fsspec.filesystem("memory").rm(url, recursive=True)


@contextlib.contextmanager
def on_disk(store, monkeypatch, cache=""):
    yield cache + store.url, None


@contextlib.contextmanager
def without_replacing(store, monkeypatch, raises):
    """SMB's rename raises if its target exists, and WebHDFS's does nothing."""

    def mv(system, source, target):
        if not os.path.exists(target):
            os.rename(source, target)
        elif raises:
            raise FileExistsError(target)

    monkeypatch.setattr(LocalFileSystem, "mv", mv)
    yield store.url, None


@contextlib.contextmanager
def on_s3(store, monkeypatch):
    s3 = S3()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3.endpoint, "key": "testing", "secret": "testing"})
    threading.Thread(target=s3.server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        s3.request("PUT", "stores")
        yield "s3://stores", None
    finally:
        s3.server.shutdown()


@contextlib.contextmanager
def on_sftp(store, monkeypatch):
    import asyncssh

    class Door(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == secret

    async def listen():
        files = functools.partial(asyncssh.SFTPServer, chroot=os.fsencode(store.path))
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Door, server_host_keys=keys, sftp_factory=files)

    async def drop():
        while connections:
            connections[-1].close()
            await connections.pop().wait_closed()

    def call(function):
        return asyncio.run_coroutine_threadsafe(function(), events).result(60)

    store.path.mkdir()
    connections, secret, events = [], uuid.uuid4().hex, asyncio.new_event_loop()
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"allow_agent": False, "look_for_keys": False})
    thread = threading.Thread(target=events.run_forever, daemon=True)
    thread.start()
    server = call(listen)
    try:
        yield f"sftp://tester:{secret}@127.0.0.1:{server.get_port()}", lambda: call(drop)
    finally:
        events.call_soon_threadsafe(server.close)
        call(drop)
        events.call_soon_threadsafe(events.stop)
        thread.join()
        events.close()


STORES = {
    "memory": in_memory,
    "file": on_disk,
    "s3": on_s3,
    "sftp": on_sftp,
    "like smb": functools.partial(without_replacing, raises=True),
    "like webhdfs": functools.partial(without_replacing, raises=False),
    "cached": functools.partial(on_disk, cache="filecache::"),
}


def launch(where, epochs, *more):
    net = plain_net()
    save = scores(5, 4, 3) ** tp.Save(net, f"{where}/best.pt", top=2)
    loop_at(where, save, *more, net=net, epochs=epochs, keep=1).run()
    return net


def results(where):
    files = [name for name in RemoteFolder(where).names() if not name.startswith(("events", ".lock", ".writer"))]
    tp.models.load_weights(best := plain_net(1), f"{where}/best.pt")
    weights = [[each.tolist() for each in net.parameters()] for net in (best, tp.load_checkpoint(where, plain_net(1)))]
    return files, weights, dict(tp.History.load(where))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    launch(folder := tmp_path_factory.mktemp("local"), 3)
    return results(f"file://{folder}")


@pytest.mark.parametrize("kind", STORES)
def test_a_run_resumes_on_another_machine_and_leaves_what_a_local_run_does(kind, store, local, monkeypatch):
    with STORES[kind](store, monkeypatch) as (root, drop_connections):
        launch(url := f"{root}/run", 2)
        store.use_machine("second")
        launch(url, 3, lambda _: drop_connections and drop_connections())
        assert results(url) == local
        with pytest.raises(tp.CheckpointError, match="already holds a run"):
            loop_at(url, resume=False).run()


def test_a_machine_that_is_lost_between_two_renames_loses_no_file(store, tmp_path, monkeypatch):
    def noting(method):
        def call(system, *paths):
            method(system, *paths)
            is_first_log = paths[-1].endswith("metrics.csv") and not copies
            if is_first_log or paths[-1].endswith((".replaced-metrics.csv", ".replaced-best.pt")):
                copies.append(shutil.copytree(store.path, tmp_path / f"lost {len(copies)}"))

        return call

    copies = []
    with STORES["like smb"](store, monkeypatch), monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "mv", noting(LocalFileSystem.mv))
        launch(store.url, 2, wait_for_uploads)
    assert len(copies) >= 3
    for copy in copies:
        launch(f"file://{copy}", 2)
        assert results(f"file://{copy}")[1:] == results(store.url)[1:]
        assert names(copy, "*best*") == ["best-0001.pt", "best.pt"] and not names(copy, "earlier-*")


def test_an_upload_sends_the_best_files_of_one_moment(store):
    def while_uploading(source):
        if source.name == "best-0001.pt":
            is_sending.set()
            assert has_saved.wait(60)
        if source.name == "000002-step-10.pt":
            sent.extend(torch.load(store.path / name) for name in ("best-0001.pt", "best.pt"))

    def pace(_):
        epoch = tp.context().epoch
        weights.append(torch.load(tp.RunDir(store.url) / "best.pt"))
        has_saved.set() if epoch == 2 else wait_for_uploads()

    def await_upload(_):
        """The first upload must not take the second epoch's files along."""
        if tp.context().epoch == 2:
            assert is_sending.wait(60)
        else:
            wait_for_uploads()

    is_sending, has_saved, sent, weights = threading.Event(), threading.Event(), [], []
    store.before_upload = while_uploading
    save = scores(5, 4, 3) ** tp.Save(net := plain_net(), f"{store.url}/best.pt", top=2)
    loop_at(store.url, await_upload, save, pace, net=net, epochs=3, keep=1).run()
    torch.testing.assert_close(sent, weights[:2], rtol=0, atol=0)
    assert names(store.path, "best*") == ["best-0002.pt", "best.pt"]


def test_a_best_file_that_a_lost_machine_had_yet_to_delete_goes_on_resume(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RemoteFolder, "delete", lambda *_: None)
        launch(store.url, 3, wait_for_uploads)
    shutil.copy(store.path / "best-0001.pt", store.path / "best-2024.pt")  # the user's own copy
    store.use_machine("second")
    launch(store.url, 3)
    assert names(store.path, "best*") == ["best-0002.pt", "best-2024.pt", "best.pt"]


def test_only_a_run_that_never_had_a_checkpoint_takes_its_best_file_over(tmp_path):
    def die(_):
        raise Died

    with pytest.raises(Died):
        launch(tmp_path, 1, die)
    launch(tmp_path, 1)
    assert names(tmp_path, "*best*") == ["best.pt"]
    shutil.rmtree(tmp_path / "checkpoints")
    launch(tmp_path, 1)
    assert names(tmp_path, "*best*") == ["best.pt", "earlier-1-best.pt"]


def test_weights_and_checkpoints_load_from_signed_urls(store, tmp_path):
    class Signed(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith(f".pt{query}") else self.send_error(403)

        def log_message(self, *_):
            pass

    net, query = launch(tmp_path, 1), f"?Expires=1&Signature={'a/b' * 200}"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Signed, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            root = f"http://127.0.0.1:{server.server_port}"
            tp.models.load_weights(best := plain_net(1), f"{root}/best.pt{query}")
            latest = tp.load_checkpoint(f"{root}/checkpoints/000001-step-5.pt{query}", plain_net(1))
        finally:
            server.shutdown()
    assert_same_weights(best, net)
    assert_same_weights(latest, net)
