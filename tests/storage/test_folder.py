"""Checkpoint files and the run folder."""

import collections
import csv
import json
import math
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchpipe as tp
from tests.helpers import ROOT, Spy, assert_same_weights, batches, learn, noisy_net, plain_net, report, run, sgd, step
from tests.state.scenario import at_calls
from torchpipe.storage import checkpoint_files, source_code
from torchpipe.utils.state_dicts import decode, encode


def loop_in(folder, net=None, *, resume=True, optimizer=None, side=None, accumulate=1, epochs=2):
    net = net or plain_net()
    opt = (optimizer or torch.optim.Adam)(net.parameters(), 0.01)
    chain = step() ** tp.Split(learn(opt, accumulate=accumulate), report() if side is None else side)
    return tp.Loop(
        tp.Epoch(chain, net, batches()), epochs=epochs, run_dir=tp.RunDir(folder, resume=resume), progress=False
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(tmp_path):
    loop_in(tmp_path).run()
    return tmp_path


def newest(folder):
    return max(folder.glob("checkpoints/*.pt"))


def test_a_checkpoint_is_one_file_that_the_safe_loader_opens(finished):
    assert [path.name for path in sorted(finished.glob("checkpoints/*"))] == ["000001-step-5.pt", "000002-step-10.pt"]
    state = torch.load(newest(finished), weights_only=True)
    assert (state["format"], state["version"]) == ("torchpipe-checkpoint", 3)
    plain_net().load_state_dict(state["objects"]["train/module"]["weights"])


def test_any_flipped_bit_is_noticed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    loop_in(folder).run()
    path = newest(folder)
    sound = path.read_bytes()

    def flip(index, bit):
        damaged = bytearray(sound)
        damaged[index] ^= 1 << bit
        path.write_bytes(damaged)
        with pytest.raises(checkpoint_files.DamagedFile):
            checkpoint_files.read(path)

    for index in [*range(0, len(sound), 97), *range(-60, 0)]:
        flip(index, index % 8)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9000] + bytes([b[-9000] ^ 4]) + b[-8999:], lambda b: b[:500], lambda b: b""]
)
def test_a_damaged_newest_checkpoint_falls_back(finished, damage):
    expected = tp.load_checkpoint(finished, plain_net(1))
    newest(finished).write_bytes(damage(newest(finished).read_bytes()))
    net = plain_net(2)
    with pytest.warns(tp.TorchpipeWarning, match="000002-step-10.pt is damaged.*000001-step-5.pt"):
        loop_in(finished, net).run()
    assert_same_weights(net, expected)
    assert (finished / "metrics.csv").read_text().count("train/loss") == 2
    assert len(list(finished.glob("checkpoints/*.pt"))) == 2


def test_if_no_checkpoint_is_good_nothing_is_deleted(finished):
    for path in finished.glob("checkpoints/*"):
        path.write_bytes(b"rubbish")
    before = contents(finished)
    with pytest.raises(tp.CheckpointError, match="Every checkpoint"):
        loop_in(finished).run()
    assert contents(finished) == before


def test_a_full_disk_keeps_the_old_checkpoints_and_the_run_can_carry_on(finished):
    before, net = contents(finished / "checkpoints"), plain_net()
    loop = loop_in(finished, net, epochs=3)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (newest(finished).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(tp.CheckpointError, match="disk space"):
            loop.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert contents(finished / "checkpoints") == before
    loop.run()
    assert newest(finished).name == "000003-step-15.pt"
    assert_same_weights(tp.load_checkpoint(finished, plain_net(1)), net)


DIFFERENCES = {
    r"different model.*0.weight has shape \(9, 6\), and \(8, 6\)": {
        "net": nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    },
    "different model.*2.weight is only in the checkpoint": {"net": noisy_net()},
    "train/optimizer is SGD here, and Adam": {"optimizer": torch.optim.SGD},
    r"different chain.*accumulate=1.*accumulate=2": {"accumulate": 2},
    "different chain.*only this Loop has train/Spy": {"side": Spy() ** report()},
    "different chain.*Mean.*Max": {"side": tp.Select(0) ** tp.Max() ** tp.Log("loss")},
}


@pytest.mark.parametrize("message", DIFFERENCES)
def test_a_different_run_is_refused_before_anything_changes(finished, message):
    options = {"net": plain_net(3), **DIFFERENCES[message]}
    weights, files = {key: value.clone() for key, value in options["net"].state_dict().items()}, contents(finished)
    with pytest.raises(tp.CheckpointError, match=message):
        loop_in(finished, **options).run()
    assert_same_weights(options["net"], weights)
    assert contents(finished) == files


def test_a_changed_total_is_refused_before_anything_changes(tmp_path):
    def loop(net, epochs):
        opt = sgd(net)
        chain = (
            step() ** learn(opt) ** tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total))
        )
        return tp.Loop(tp.Epoch(chain, net, batches()), epochs=epochs, run_dir=tp.RunDir(tmp_path, resume=True))

    loop(plain_net(), 1).run()
    with pytest.raises(tp.PipelineError, match="made for 5 steps"):
        loop(net := plain_net(1), 2).run()
    assert_same_weights(net, plain_net(1))


def test_a_newer_format_is_refused_and_not_passed_over(finished):
    torch.save({**torch.load(newest(finished)), "version": 4}, newest(finished))
    with pytest.raises(tp.CheckpointError, match="version 4, which is newer"):
        loop_in(finished).run()


@pytest.mark.parametrize(
    "side",
    [
        tp.Pipeline(),
        report() ** tp.Select(0) ** tp.Log("now"),
        tp.Split(tp.Select(0) ** tp.Split(tp.Every(2, tp.Log("some")), tp.Max() ** tp.Log("most")), report()),
    ],
)
def test_logs_may_come_and_go(finished, side):
    history = loop_in(finished, net := plain_net(1), side=side, epochs=3).run()
    loop_in(finished / "unbroken", expected := plain_net(), epochs=3).run()
    assert_same_weights(net, expected)
    assert history.epochs("train/loss")[:2] == [0, 1]


def test_a_folder_that_holds_a_run_is_left_alone(finished):
    before = contents(finished)
    with pytest.raises(tp.PipelineError, match=r"resume=True.*RunDir\.new"):
        loop_in(finished, resume=False).run()
    assert contents(finished) == before
    assert tp.RunDir.new(finished).path != tp.RunDir.new(finished).path


def test_the_disk_is_read_at_the_first_run_only(tmp_path):
    loop = loop_in(tmp_path)
    loop.run()
    shutil.rmtree(tmp_path / "checkpoints")
    assert loop.run(3).epochs("train/loss") == [0, 1, 2]
    loop_in(tmp_path, epochs=4).run()
    with pytest.raises(tp.CheckpointError, match="Another run has written"):
        loop.run(5)


def test_two_runs_cannot_write_one_folder_and_a_dead_one_does_not_block(tmp_path):
    def intrude():
        with pytest.raises(tp.CheckpointError, match="Another run is writing"):
            loop_in(tmp_path).run()

    hold = "import fcntl, sys; fcntl.flock(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    hold += "; print(flush=True); input()"
    command = [sys.executable, "-c", hold, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        intrude()
        other.kill()

    def intrude_from_both():
        intrude()
        outcomes.append(subprocess.run(command, capture_output=True, input=b"\n").returncode)

    outcomes = []
    loop_in(tmp_path, side=at_calls({2}, intrude_from_both)).run()
    assert outcomes == [1]


def test_state_that_cannot_be_stored_fails_at_the_start_and_names_its_owner(tmp_path):
    class Hoarder(Spy):
        def state_dict(self):
            return {"fine": 1, "not": object()}

        def load_state_dict(self, state):
            pass

    with pytest.raises(tp.CheckpointError, match=r"train/Hoarder.*builtins\.object"):
        loop_in(tmp_path / "run", side=(hoarder := Hoarder())).run()
    assert not hoarder.seen and not (tmp_path / "run").exists()


atoms = st.none() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text() | st.binary()
rare = st.sampled_from(
    [
        Path("a b"),
        range(1, 9, 2),
        np.float32(0.1),
        frozenset({1}),
        {2},
        collections.deque([1], 3),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        torch.float16,
    ]
)


@given(st.recursive(atoms | rare, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner)))
def test_state_comes_back_from_the_safe_loader_as_it_was(tmp_path_factory, value):
    path, array = tmp_path_factory.getbasetemp() / "state.pt", np.arange(6, dtype=">i2").reshape(2, 3).T
    torch.save(encode([value, array, np.float64(0.5)], "a test"), path)
    loaded = decode(torch.load(path, weights_only=True))
    assert repr(loaded) == repr([value, array, 0.5])


def test_weight_keys_carry_no_wrappers(tmp_path):
    def net(wrap):
        torch.manual_seed(0)
        return wrap(nn.Sequential(collections.OrderedDict(module=nn.Linear(6, 4), head=wrap(nn.Linear(4, 3)))))

    def wrap(module):
        return nn.DataParallel(torch.compile(module, backend="eager"))

    loop_in(tmp_path, wrapped := net(wrap), epochs=1).run()
    weights = torch.load(newest(tmp_path))["objects"]["train/module"]["weights"]
    assert list(weights) == ["module.weight", "module.bias", "head.weight", "head.bias"]
    plain, spy = net(lambda module: module), []
    loop_in(tmp_path, plain, side=tp.Split(report(), spy.append)).run()
    assert len(spy) == 5  # the second epoch only
    tp.load_checkpoint(tmp_path, wrapped)
    assert all(map(torch.equal, wrapped.parameters(), plain.parameters()))


def test_load_checkpoint_chooses_among_modules(tmp_path):
    nets = {"a": plain_net(0), "b": plain_net(1), "c": noisy_net()}
    ema = tp.EMA(nets["c"], 0.5)
    chain = tp.Step(forward=lambda nets, batch: nets["c"](batch[0]).square().mean()) ** learn(sgd(nets["c"]))[1:] ** ema
    run(tp.Epoch(chain, nets, batches()), run_dir=tmp_path)
    assert_same_weights(tp.load_checkpoint(tmp_path, noisy_net(5)), nets["c"])
    assert_same_weights(tp.load_checkpoint(newest(tmp_path), noisy_net(5), name="train/ema"), ema.module)
    assert_same_weights(tp.load_checkpoint(tmp_path, plain_net(5), name="train/module/b"), nets["b"])
    with pytest.raises(tp.CheckpointError, match="name=: 'train/module/a', 'train/module/b'"):
        tp.load_checkpoint(tmp_path, plain_net())
    with pytest.raises(tp.CheckpointError, match="No module in this checkpoint fits"):
        tp.load_checkpoint(tmp_path, nn.Linear(1, 1))


def test_stop_on_nan_writes_no_checkpoint(tmp_path):
    spoil = tp.Lambda(lambda _: math.nan if tp.context().step == 7 else 0.0) ** tp.StopOnNan()
    assert "StopOnNan" in loop_in(tmp_path, side=spoil).run().stop_reason
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["000001-step-5.pt"]


def test_the_folder_records_how_to_repeat_the_run(finished):
    assert "Optimize(Adam" in (finished / "pipeline.txt").read_text()
    assert json.loads((finished / "run.json").read_text())["packages"]["torch"] == torch.__version__
    with (finished / "parameters.csv").open() as file:
        assert next(csv.DictReader(file)) == {
            "module": "train/module",
            "name": "0.weight",
            "shape": "(8, 6)",
            "count": "48",
        }
    assert_same_weights(torch.load(finished / "initial_weights.pt", weights_only=True)["train/module"], plain_net())
    assert "epoch 2 is over, at step 10: train/loss=" in (finished / "log.txt").read_text()
    copied = {path.relative_to(finished / "source") for path in finished.glob("source/**/*.py")}
    assert Path("tests/helpers.py") in copied
    assert not {path.parts[0] for path in copied} & {"torch", "torchpipe", "json", "pytest", "_pytest"}


def test_the_text_log_and_the_source_copy_are_capped(tmp_path, monkeypatch):
    monkeypatch.setattr("torchpipe.storage.log_files.TEXT_LOG_BYTES", 200)
    cap = Path(__file__).stat().st_size + (ROOT / "tests/helpers.py").stat().st_size // 2  # for either, but not both
    monkeypatch.setattr(source_code, "MAX_TOTAL_BYTES", cap)
    loop_in(tmp_path, epochs=12).run()
    assert [path.stat().st_size <= 200 for path in tmp_path.glob("log.txt*")] == [True] * 3
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("source/**/*.py")) <= cap
    run(tp.Epoch(step(), plain_net(), batches()), run_dir=tp.RunDir(tmp_path / "bare", source=False))
    assert not (tmp_path / "bare" / "source").exists()


def test_a_tensor_subclass_is_stored_as_a_plain_tensor(tmp_path):
    class Boxes(torch.Tensor):
        pass

    torch.save(encode(torch.ones(2).as_subclass(Boxes), "a test"), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True).tolist() == [1, 1]


def test_starting_afresh_keeps_the_earlier_logs(finished):
    before = (finished / "metrics.csv").read_bytes()
    shutil.rmtree(finished / "checkpoints")
    loop_in(finished, epochs=1).run()
    assert (finished / "metrics.csv").read_text().count("train/loss") == 1
    with zipfile.ZipFile(next(finished.glob("abandoned-*.zip"))) as archive:
        assert archive.read("metrics.csv") == before


@pytest.mark.parametrize(("options", "steps"), [({}, [3, 5]), ({"every": None}, [5])])
def test_a_long_epoch_is_checkpointed_every_ten_minutes(tmp_path, monkeypatch, options, steps):
    def four_minutes_pass(_):
        monkeypatch.setattr(time, "monotonic", lambda earlier=time.monotonic: earlier() + 240)

    run_dir = tp.RunDir.new(tmp_path, keep=9, source=False, **options)
    run(tp.Epoch(step() ** learn(sgd(net := plain_net())) ** four_minutes_pass, net, batches()), run_dir=run_dir)
    assert [torch.load(path)["position"]["step"] for path in sorted(run_dir.path.glob("checkpoints/*"))] == steps
    assert tp.RunDir(tmp_path, **options).every == run_dir.every == pickle.loads(pickle.dumps(run_dir)).every
