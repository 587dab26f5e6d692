"""Other people's files, odd mounts and passing errors: none costs a run anything."""

import csv
import errno
import fcntl
import json
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, plain_net
from tests.storage.on_disk import Died, contents, dies_in, loop_at, names
from torchpipe.distributed import ranks
from torchpipe.storage import checkpoint_files
from torchpipe.storage import files as disk


def manifest_of(folder):
    return json.loads((folder / "run.json").read_bytes(), parse_constant=pytest.fail)


@pytest.mark.parametrize("name", ["initial_weights.pt", "parameters.csv", "pipeline.txt"])
def test_a_users_file_stays_where_it_is_through_every_launch(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(Died):
        loop_at(tmp_path, dies_in(0)).run()
    loop_at(tmp_path).run()
    loop_at(tmp_path, epochs=3).run()
    assert (tmp_path / name).read_text() == "mine" and names(tmp_path, "torchpipe-*") == [f"torchpipe-{name}"]


def test_so_does_a_users_folder_named_source(tmp_path):
    (tmp_path / "source").mkdir()
    loop_at(tmp_path, source=[__file__]).run()
    assert names(tmp_path / "source") == [] and names(tmp_path / "torchpipe-source", "*.py") == ["test_files.py"]


@pytest.mark.parametrize(("name", "text"), [("run.json", '{"version": 7}'), ("metrics.csv", "my,table\n")])
def test_a_users_file_whose_name_the_run_needs_is_set_aside(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.warns(tp.TorchpipeWarning, match=f"now earlier-1-{name}"):
        loop_at(tmp_path).run()
    assert (tmp_path / f"earlier-1-{name}").read_text() == text
    assert (tmp_path / "metrics.csv").read_text().startswith("name,")


def test_stray_copies_neither_block_a_resume_nor_are_touched(tmp_path):
    loop_at(tmp_path, epochs=1).run()
    checkpoint, (events,) = tmp_path / "checkpoints/000001-step-5.pt", tmp_path.glob("events.*")
    copies = ("000001_best-step-5.pt", "1-step-5.pt", "000009-step-5.pt.bak", "000009-step-5 (1).pt", ".partial-notes")
    for name in copies:
        shutil.copy(checkpoint, checkpoint.with_name(name))
    (tmp_path / "checkpoints/2024.shards").mkdir()
    shutil.copy(events, f"{events}.bak")
    strays = {path: content for path, content in contents(tmp_path).items() if path.name in copies}
    loop = loop_at(tmp_path, epochs=4)
    loop.run()
    loop.run(5)
    assert strays.items() <= contents(tmp_path).items()
    assert (tmp_path / "checkpoints/2024.shards").exists() and Path(f"{events}.bak").read_bytes() == events.read_bytes()
    assert names(tmp_path / "checkpoints", "00000?-step-??.pt") == ["000004-step-20.pt", "000005-step-25.pt"]


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\xfe\x00", b"[" * 100_000, b"3", b'{"format": "torchpipe-run", "version": 1e999}'],
    ids=["empty", "binary", "deep", "number", "infinite"],
)
def test_a_damaged_manifest_is_set_aside_and_the_initial_weights_stay(tmp_path, content):
    loop_at(tmp_path, epochs=1).run()
    (tmp_path / "run.json").write_bytes(content)
    with pytest.warns(tp.TorchpipeWarning, match="run.json could not be understood"):
        assert loop_at(tmp_path).run().epochs("train/loss") == [0, 1]
    assert manifest_of(tmp_path)["version"] == 3 and (tmp_path / "earlier-1-run.json").read_bytes() == content
    assert_same_weights(torch.load(tmp_path / "initial_weights.pt")["train/module"], plain_net())


def test_a_newer_layout_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": "torchpipe-run", "version": 4, "files": {}}')
    with pytest.raises(tp.CheckpointError, match="layout version 4"):
        loop_at(tmp_path).run()


def test_copied_checkpoints_are_not_passed_off_as_initial_weights(tmp_path):
    loop_at(tmp_path / "a").run()
    shutil.copytree(tmp_path / "a/checkpoints", tmp_path / "b/checkpoints")
    loop_at(tmp_path / "b", epochs=3).run()
    assert manifest_of(tmp_path / "b")["files"] == ["pipeline.txt", "parameters.csv"]
    assert not (tmp_path / "b/initial_weights.pt").exists()


def test_the_manifest_is_strict_json_and_odd_names_are_escaped(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    hparams = {"clip": math.inf, "gap": math.nan, odd: odd}
    note = tp.Lambda(lambda _: odd) ** tp.Log(odd)
    loop_at(tmp_path / odd, note, epochs=1, hparams=hparams, name=odd).run()
    history = loop_at(tmp_path / odd, note, hparams=hparams, name=odd).run()
    history.to_csv(tmp_path / "all.csv")
    assert manifest_of(tmp_path / odd)["hparams"] == {"clip": "inf", "gap": "nan", r"caf\udce9": r"caf\udce9"}
    for table in (tmp_path / odd / "metrics.csv", tmp_path / "all.csv"):
        assert table.read_text("utf-8").count(r"caf\udce9/loss") == 2
    assert "epoch 2 is over" in (tmp_path / odd / "log.txt").read_text("utf-8")


def test_a_half_row_is_dropped_from_the_folders_table_and_ended_in_a_users(tmp_path):
    def launch(epochs):
        train = loop_at(None).stages[0]
        loggers = [tp.loggers.CSV(tmp_path / "mine.csv")]
        tp.Loop(train, epochs=epochs, run_dir=tp.RunDir(tmp_path, resume=True), loggers=loggers, progress=False).run()

    def widths(name):
        with (tmp_path / name).open() as file:
            return {len(row) for row in csv.reader(file)}

    launch(1)
    for name in ("metrics.csv", "mine.csv"):
        os.truncate(tmp_path / name, (tmp_path / name).read_bytes().rindex(b","))
    launch(2)
    assert (widths("metrics.csv"), widths("mine.csv")) == ({4}, {3, 4})


def test_a_live_tensorboard_gets_past_a_launch_that_left_no_checkpoint(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    live = EventAccumulator(str(tmp_path), {"tensors": 0})
    loop_at(tmp_path).run()
    with pytest.raises(Died):
        loop_at(tmp_path, dies_in(2), epochs=5).run()
    live.Reload()
    loop_at(tmp_path, epochs=5).run()
    for board in (live, EventAccumulator(str(tmp_path), {"tensors": 0})):
        assert [event.step for event in board.Reload().Tensors("train/loss")] == [5, 10, 15, 20, 25]


def is_locked(folder):
    probe = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return subprocess.run([sys.executable, "-c", probe, folder / ".lock"], capture_output=True).returncode != 0


def test_the_lock_outlasts_a_backup_made_by_the_run_itself(tmp_path):
    def back_up(_):
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        seen.append(is_locked(tmp_path / "run"))

    seen = []
    loop_at(tmp_path / "run", back_up, epochs=1).run()
    assert seen == [True] and not is_locked(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_a_killed_runs_lock(tmp_path):
    reader, writer = os.pipe()

    def fork_and_die(_):
        has_started, start = os.pipe()
        if os.fork() == 0:
            os.write(start, b".")  # the handlers of a fork have run
            os.close(writer)
            os.read(reader, 1)  # until the test is over
            os._exit(0)
        os.read(has_started, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    if (launch := os.fork()) == 0:
        try:
            tp.Loop(tp.Epoch(fork_and_die, nn.Identity(), [0]), run_dir=tmp_path, progress=False).run(1)
        finally:
            os._exit(1)
    try:
        assert os.waitpid(launch, 0)[1] == signal.SIGKILL
        assert not is_locked(tmp_path)
    finally:
        os.close(writer)
        os.close(reader)


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_mount_without_locks_works_and_warns(tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with pytest.warns(tp.TorchpipeWarning, match="without locks"):
        assert len(loop_at(tmp_path).run()["train/loss"]) == 2


def test_a_mount_that_syncs_no_folder_works_and_warns_but_a_failed_sync_is_an_error(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(number)()

    monkeypatch.setattr(os, "fsync", fsync)
    number = errno.EINVAL
    with pytest.warns(tp.TorchpipeWarning, match="cannot sync a folder"):
        loop_at(tmp_path).run()
    number = errno.EIO
    with pytest.raises(tp.CheckpointError, match="Input/output"):
        loop_at(tmp_path, epochs=3).run()


def test_a_file_is_synced_in_binary_mode(monkeypatch):
    binary, flags, real = 1 << 30, [], os.open
    monkeypatch.setattr(os, "O_BINARY", binary, raising=False)
    monkeypatch.setattr(os, "open", lambda path, given: (flags.append(given), real(path, given & ~binary))[1])
    disk.sync(Path(__file__))
    assert flags[0] & binary


def out_of_memory(*args, **kwargs):
    torch.empty(1 << 60, dtype=torch.uint8)


PASSING = {
    "read": (checkpoint_files, "crc32", failing(errno.EIO), tp.CheckpointError, "could not be read.*may be temporary"),
    "stale": (torch, "load", failing(errno.ESTALE), tp.CheckpointError, "could not be read.*may be temporary"),
    "listing": (os, "listdir", failing(errno.EIO), OSError, "Input/output"),
    "python's memory": (checkpoint_files, "crc32", lambda *_: bytes(1 << 60), MemoryError, None),
    "torch's memory": (torch, "load", out_of_memory, RuntimeError, "allocate"),
}


@pytest.mark.parametrize("kind", PASSING)
def test_a_passing_error_is_not_damage(tmp_path, monkeypatch, kind):
    owner, name, replacement, error, message = PASSING[kind]
    loop_at(tmp_path).run()
    before, loop = contents(tmp_path), loop_at(tmp_path, epochs=3)
    with monkeypatch.context() as patch, pytest.raises(error, match=message):
        patch.setattr(owner, name, replacement)
        loop.run()
    assert contents(tmp_path) == before
    assert loop.run().steps("train/loss") == [5, 10, 15]


@pytest.mark.parametrize(("replacement", "error"), [(failing(errno.EIO), OSError), (out_of_memory, RuntimeError)])
def test_nor_is_it_in_a_weights_file(tmp_path, monkeypatch, replacement, error):
    path = tp.models.save_weights(plain_net(), tmp_path / "weights.pt")
    monkeypatch.setattr(torch, "load", replacement)
    with pytest.raises(error):
        tp.models.load_weights(plain_net(), path)


def test_paths_expand_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    net = plain_net()
    train = loop_at(None, net=net).stages[0] ** tp.Save(net, "~/last.pt", None)
    loggers = [tp.loggers.CSV("~/table.csv"), tp.loggers.TensorBoard("~/board")]
    tp.Loop(train, epochs=1, run_dir="~/run", loggers=loggers, progress=False).run().to_csv("~/all.csv")
    tp.load_checkpoint("~/run", net)
    tp.models.load_weights(net, "~/last.pt")
    assert tp.models.save_weights(net, "~/weights.pt").exists()
    assert names(tmp_path) == ["home"]
    assert names(tmp_path / "home") == ["all.csv", "board", "last.pt", "run", "table.csv", "weights.pt"]


def peak_growth(action):
    """In bytes, as the kernel counts it."""

    def status(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    action()
    return status("VmHWM:") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_writing_needs_next_to_no_memory_and_each_rank_resumes_with_one_copy(tmp_path):
    size = 64 << 20

    def loop():
        net = plain_net()
        net.register_buffer("table", torch.ones(size // 4))
        return loop_at(tmp_path, net=net, epochs=1)

    def resume():
        resumed = loop()
        resumed.state_dict()  # the ranks meet
        return max(ranks.gather(peak_growth(resumed.run)))

    first = loop()
    first.run()
    assert peak_growth(lambda: first.run(2)) < 0.1 * size
    assert tp.distributed.launch(resume, 2) < 1.2 * size
    shutil.rmtree(tmp_path)


def test_ranks_get_rank_0s_tensors_with_their_ties_and_layouts():
    def state():
        large = torch.arange(6000.0).reshape(60, 100)
        views = {"tied": large.detach(), "turned": large.T, "part": large[7:, ::3], "half": large.bfloat16()}
        return {"large": large, **views, "small": torch.ones(2), "sparse": large.to_sparse(), "none": torch.ones(0)}

    def receive():
        got = ranks.share_tensors(state() if tp.distributed.rank() == 0 else None)
        torch.testing.assert_close(got, state(), rtol=0, atol=0, check_stride=True)
        assert got["tied"].data_ptr() == got["large"].data_ptr()

    tp.distributed.launch(receive, 2)
