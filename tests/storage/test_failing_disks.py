"""A disk that is full or read-only for a while, and ``run()`` again."""

import contextlib
import errno
import resource
from pathlib import Path

import pytest
import torch

import torchpipe as tp
from tests.helpers import assert_same_weights, plain_net
from tests.loggers.test_loggers import scalars
from tests.runs import at_step
from tests.storage.on_disk import loop_at, names
from torchpipe.storage import files


@pytest.mark.filterwarnings("ignore:The logger")
@pytest.mark.parametrize("room", [0, 7])
def test_the_logs_are_whole_after_a_full_disk(room, tmp_path, capsys):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "metrics.csv").stat().st_size + room, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    loop = loop_at(tmp_path, side=at_step(7, fill), epochs=3)
    try:
        with pytest.raises(tp.CheckpointError, match="disk space"):
            loop.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    history = loop.run()
    assert dict(tp.History.load(tmp_path)) == dict(history) and not capsys.readouterr().err
    assert scalars(tmp_path, "train/loss") == list(zip([5, 10, 15], history["train/loss"]))


@contextlib.contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_is_full_at_the_start_is_named_and_costs_no_file(tmp_path):
    net = plain_net()
    net.register_buffer("large", torch.zeros(100_000))
    expected = {key: value.clone() for key, value in net.state_dict().items()}
    loop = loop_at(tmp_path, net=net, resume=False)
    with files_up_to(200_000), pytest.raises(OSError, match="File too large"):
        loop.run()
    loop.run()
    assert_same_weights(torch.load(tmp_path / "initial_weights.pt", weights_only=True)["train/module"], expected)


def read_only(*_):
    raise OSError(errno.EROFS, "Read-only file system")


def test_old_checkpoints_that_cannot_be_deleted_go_later(tmp_path, monkeypatch):
    loop = loop_at(tmp_path, keep=1)
    with monkeypatch.context() as patch, pytest.warns(tp.TorchpipeWarning, match="could not be deleted.*Read-only"):
        patch.setattr(Path, "rename", read_only)
        loop.run()
    loop.run(3)
    assert names(tmp_path, "checkpoints/*") == ["000003-step-15.pt"]


def test_a_checkpoint_whose_folder_could_not_be_synced_is_not_taken_for_another_runs(tmp_path, monkeypatch):
    loop = loop_at(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(tp.CheckpointError, match="Read-only"):
        patch.setattr(files, "sync", lambda path: path.name == "checkpoints" and read_only())
        loop.run()
    assert len(loop.run()["train/loss"]) == 2


def test_a_log_that_was_deleted_does_not_come_back_as_its_last_rows(tmp_path):
    loop_at(tmp_path, side=at_step(7, (tmp_path / "metrics.csv").unlink)).run()
    assert not (tmp_path / "metrics.csv").exists()


@pytest.mark.parametrize("numbers", [f"0,{2**63}", f"{-(10**30)},0"])
def test_an_impossible_step_in_metrics_csv_names_its_line(numbers, tmp_path):
    (tmp_path / "metrics.csv").write_text(f"name,epoch,step,value\nloss,0,0,1\nloss,{numbers},1\n")
    with pytest.raises(tp.CheckpointError, match="line 3"):
        tp.History.load(tmp_path)
