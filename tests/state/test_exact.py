"""A run that is stopped anywhere ends with the same bits as one that is not."""

import csv
import functools
import json
import os
import signal
import tempfile
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torchmetrics
from hypothesis import example, given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

import torchpipe as tp
from tests.helpers import Spy, assert_same_weights, batches, learn, loader, noisy_net, run, sgd, step
from tests.processes import run_script
from tests.state.scenario import Augmented, at_calls, build

pytestmark = pytest.mark.filterwarnings("ignore:The first value of EarlyStop")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise ConnectionError


def charts(folder):
    """Every point in ``metrics.csv`` and in TensorBoard. Throughput is a time, so only its steps count."""
    with open(Path(folder, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    table, board = {}, {}
    for name in {row["name"] for row in rows} | set(events.Tags()["scalars"]):
        timed = name.endswith("per_second")
        table[name] = [(int(r["step"]), r["epoch"], timed or r["value"]) for r in rows if r["name"] == name]
        board[name] = [(event.step, timed or event.value) for event in events.Scalars(name)]
        assert [point[0] for point in table[name]] == sorted(point[0] for point in board[name])
    return table, board


@functools.cache
def unbroken(**options):
    with tempfile.TemporaryDirectory() as folder:
        loop, modules = build(run_dir=folder, **options)
        history = loop.run()
        assert history.stop_reason and len(history["valid/loss"]) == 3
        return modules.state_dict(), dict(history), history.stop_reason, charts(folder)


def assert_as_unbroken(weights, history, stop_reason, folder=None, **options):
    expected = unbroken(**dict(sorted(options.items())))  # the cache tells one order from another
    assert_same_weights(weights, expected[0])
    assert (dict(history), stop_reason) == expected[1:3]
    assert folder is None or charts(folder) == expected[3]


settings = st.fixed_dictionaries(
    {
        "data": st.sampled_from(["tensors", "feed", "loader"]),
        "accumulate": st.sampled_from([1, 2]),
        "batches": st.sampled_from([None, 3]),
    }
)


@example({"data": "feed", "accumulate": 1, "batches": None}, [(6, ctrl_c), (2, crash)])  # both in one evaluation
@given(settings, st.lists(st.tuples(st.integers(1, 12), st.sampled_from([ctrl_c, crash])), min_size=1, max_size=3))
def test_a_new_loop_carries_on_from_the_folder(options, breaks):
    with tempfile.TemporaryDirectory() as folder:
        for at, act in [*breaks, (0, None)]:
            # Once there is a checkpoint, another seed shows that nothing depends on how the objects began.
            seed = len(list(Path(folder).glob("checkpoints/*.pt")))
            run_dir = tp.RunDir(folder, resume=True, every=2)
            loop, modules = build(at_calls({at}, act), seed=seed, run_dir=run_dir, **options)
            try:
                history = loop.run()
            except (KeyboardInterrupt, ConnectionError):
                continue
        assert_as_unbroken(modules, history, history.stop_reason, folder, **options)


@given(settings, st.sets(st.integers(1, 18), min_size=1, max_size=5), st.booleans())
def test_the_same_loop_or_its_state_dict_carries_on_after_ctrl_c(options, stops, through_state_dict):
    probe = at_calls(stops, ctrl_c)
    loop, modules = build(probe, **options)
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            loop.run()
        torch.rand(1)  # as a look at the model in a notebook might
        if through_state_dict:
            state = loop.state_dict()
            loop, modules = build(probe, seed=5, **options)
            loop.load_state_dict(state)
    history = loop.run()
    assert_as_unbroken(modules, history, history.stop_reason, **options)


def launch(folder, **options):
    return run_script("-m", "tests.state.scenario", folder, json.dumps(options))


@pytest.mark.parametrize("data", ["loader", "feed"])
def test_real_processes_and_signals(tmp_path, data):
    options = {"data": data, "workers": 2}
    terminated = launch(tmp_path, name="SIGTERM", at=3, group=True, **options)
    assert (terminated.returncode, terminated.stdout) == (143, "earlier handler\n"), terminated.stderr
    assert max(tmp_path.glob("checkpoints/*.pt")).name.endswith("step-3.pt")
    # Each relaunch has another seed, so that only the checkpoints can lead to the unbroken result.
    interrupted = launch(tmp_path, name="SIGINT", at=3, group=True, seed=1, **options)  # in validation
    # Python 3.11 ends by the signal only if no exit handler imports anything, and one of torch's may.
    assert interrupted.returncode in (1, -signal.SIGINT) and "KeyboardInterrupt\nInterrupted at" in interrupted.stderr
    kill = {"at": 6} if data == "feed" else {"in_write": 3}
    assert launch(tmp_path, name="SIGKILL", group=True, seed=2, **kill, **options).returncode == -signal.SIGKILL
    if "in_write" in kill:
        assert list(tmp_path.glob("checkpoints/.partial*"))
    loop, modules = build(seed=3, run_dir=tp.RunDir(tmp_path, resume=True), **options)
    history = loop.run()
    assert_as_unbroken(modules, history, history.stop_reason, tmp_path, **options)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


def test_a_second_ctrl_c_aborts_at_once(tmp_path):
    reached = []
    loop, _ = build(at_calls({1}, lambda: (ctrl_c(), reached.append(1), ctrl_c(), reached.append(2))), run_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        loop.run()
    assert reached == [1] and not list(tmp_path.glob("checkpoints/*"))
    with pytest.warns(tp.TorchpipeWarning, match="was interrupted"):
        loop.run()


def test_earlier_handlers_are_chained_after_the_checkpoint_and_restored(tmp_path):
    def handler(number, frame):
        seen.append((number, len(list(tmp_path.glob("checkpoints/*.pt")))))

    seen, earlier = [], signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit) as caught:
            build(at_calls({1}, lambda: os.kill(os.getpid(), signal.SIGTERM)), run_dir=tmp_path)[0].run()
        assert (caught.value.code, seen) == (143, [(signal.SIGTERM, 1)])
        assert signal.getsignal(signal.SIGTERM) is handler
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_loop_runs_outside_the_main_thread(tmp_path):
    loop, modules = build(run_dir=tmp_path)
    thread = threading.Thread(target=loop.run)
    thread.start(), thread.join()
    assert_as_unbroken(modules, loop.history, loop.history.stop_reason, tmp_path)


def interrupted_and_resumed(make, at):
    """What ``make(probe)`` gives after an unbroken run, and after one that a new Loop took over at batch ``at``."""
    whole, rest = [], []
    straight = make(lambda _: whole.append(tp.context().step))
    straight[0].run()
    first = make(at_calls({at}, ctrl_c))[0]
    with pytest.raises(KeyboardInterrupt):
        first.run()
    state, second = first.state_dict(), make(lambda _: rest.append(tp.context().step))
    second[0].load_state_dict(state)
    second[0].run()
    assert rest == whole[at:]  # a Loop that started afresh would give the same results
    assert dict(second[0].history) == dict(straight[0].history)
    return straight[1], second[1]


def test_objects_that_nobody_registered():
    class Noise(tp.Operation):
        def __init__(self):
            self.generator, self.extra = torch.Generator().manual_seed(0), nn.Linear(6, 6)

        def forward(self, batch):
            return self.extra(batch[0]) + torch.randn(6, generator=self.generator) * loose, batch[1]

    def make(probe):
        nonlocal loose
        net, noise, loose = noisy_net(), Noise(), torch.ones((), requires_grad=True)
        opt = torch.optim.Adam([*net.parameters(), *noise.extra.parameters(), loose])
        auc = tp.Select(1, 2) ** tp.Metric(torchmetrics.AUROC("multiclass", num_classes=3)) ** tp.Log("auc")
        decay = tp.Schedule(torch.optim.lr_scheduler.MultiStepLR(opt, [2]))
        chain = noise ** step(precision="fp16") ** tp.Split(learn(opt, accumulate=2), auc, probe)
        return tp.Loop(tp.Epoch(chain, net, loader(shuffle=True)) ** decay, epochs=3, progress=False), net

    loose = None
    assert_same_weights(*interrupted_and_resumed(make, 10))


def test_lbfgs():
    def make(probe):
        net = noisy_net()
        chain = step() ** learn(torch.optim.LBFGS(net.parameters(), 0.05, max_iter=3)) ** probe
        return tp.Loop(tp.Epoch(chain, net, batches()), epochs=2, progress=False), net

    assert_same_weights(*interrupted_and_resumed(make, 3))


def test_a_state_dict_is_a_copy_that_rewinds_its_own_loop():
    net = noisy_net()
    loop = tp.Loop(tp.Epoch(step() ** learn(sgd(net, momentum=0.9)), net, loader(shuffle=True)), progress=False)
    loop.run(1)
    state, ends = loop.state_dict(), []
    for _ in range(3):
        loop.run(2)
        ends.append(net[0].weight.detach().clone())
        loop.load_state_dict(state)
    assert torch.equal(ends[0], ends[1]) and torch.equal(ends[0], ends[2])
    assert not torch.equal(ends[0], net[0].weight)


def test_extending_a_finished_run_does_only_the_new_epochs(tmp_path):
    for epochs, expected in ((2, [0, 1]), (2, []), (4, [2, 3])):
        spy = Spy(lambda _: tp.context().epoch)
        run(tp.Epoch(spy, nn.Identity(), [0]), epochs=epochs, run_dir=tp.RunDir(tmp_path, resume=True))
        assert spy.seen == expected


def test_a_timer_checkpoints_within_a_pass(tmp_path):
    net = noisy_net()
    run(tp.Epoch(step() ** learn(sgd(net)), net, batches(3)), run_dir=tp.RunDir(tmp_path, every=timedelta(0), keep=99))
    assert {path.stem.rpartition("-")[2] for path in tmp_path.glob("checkpoints/*")} >= {"1", "2", "3"}


def test_persistent_workers_warn_and_name_feed():
    def make(probe):
        data = DataLoader(Augmented(12), 4, num_workers=1, persistent_workers=True)
        return tp.Loop(tp.Epoch(probe, nn.Identity(), data, train=True), epochs=2, progress=False), None

    with pytest.warns(tp.TorchpipeWarning, match="Feed"):
        interrupted_and_resumed(make, 4)


def test_state_inside_a_step_a_helper_operator_and_a_bound_method():
    class Counter(tp.Operation):
        calls = 0

        def forward(self, *_):
            self.calls += 1
            return self.calls

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    class CountingStep(Counter, tp.Step):
        pass

    class Outer(tp.Operation):
        def __init__(self):
            self.helper = Counter()

        def forward(self, data):
            return self.helper(data)

    def make(probe):
        counts = [op ** tp.Log(str(n)) for n, op in enumerate((CountingStep(), Outer(), Counter().forward))]
        return tp.Loop(tp.Epoch(tp.Split(*counts, probe), nn.Identity(), [0] * 4), epochs=1, progress=False), None

    interrupted_and_resumed(make, 2)


def test_a_pass_that_is_now_shorter_than_its_position_ends():
    def loop(batches, probe):
        return tp.Loop(tp.Epoch(probe, nn.Identity(), [0], train=True, batches=batches), epochs=2, progress=False)

    first, second = loop(9, Spy(at_calls({7}, ctrl_c))), loop(3, spy := Spy())
    with pytest.raises(KeyboardInterrupt):
        first.run()
    with pytest.warns(tp.TorchpipeWarning, match=r"batches=3 \(was 9\)"):
        second.load_state_dict(first.state_dict(), allow_changes=True)
    second.run()
    assert len(spy.seen) == 3
