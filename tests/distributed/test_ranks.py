"""Real processes on 127.0.0.1, against one process."""

import contextlib
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import sklearn.metrics  # noqa: F401
import torch
import torchmetrics  # noqa: F401 (here, and not in each forked rank)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, DistributedSampler

import torchpipe as tp
from tests.distributed.scenario import build, outcome
from tests.helpers import (
    Spy,
    assert_same_weights,
    batches,
    free_port,
    learn,
    plain_net,
    report,
    run,
    samples,
    sgd,
    start_torchrun,
    step,
)
from tests.state.scenario import at_calls
from torchpipe.distributed import launch, main_first, rank, world_size
from torchpipe.distributed.ranks import gather
from torchpipe.distributed.reducer import _Bucket
from torchpipe.distributed.wire import Wire

pytestmark = [pytest.mark.timeout(150), pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")]


def on_all(fn, processes=2):
    return launch(lambda: gather(fn()), processes)


def assert_close(result, expected, tolerance=1e-5):
    assert_same_weights(result[0], expected[0], tolerance)
    torch.testing.assert_close(result[1], expected[1], rtol=tolerance, atol=tolerance)


def feed(count=26, **options):
    return tp.Feed(samples(count), 6 // world_size(), **options)


@pytest.mark.parametrize("processes", [2, 3])
def test_ranks_equal_one_process(processes):
    def variants():
        return [outcome(*build("feed")), outcome(*build("loader")), outcome(*build("feed", batches=4))]

    first, *others = on_all(variants, processes)
    for index, expected in enumerate(variants()):
        assert len(expected[1]) >= 24
        assert_close(first[index], expected)
        for other in others:
            assert_close(other[index], first[index], 0)


def test_other_kinds_of_update_equal_one_process():
    def gan():
        nets = nn.ModuleList([plain_net(), nn.Linear(6, 6)])

        def critic(nets, batch):
            inputs = nets[1](batch[0])
            (slope,) = torch.autograd.grad(nets[0](inputs).sum(), inputs, create_graph=True)
            return nets[0](inputs).mean() - nets[0](batch[0]).mean() + slope.square().mean()

        generator = tp.Step(forward=lambda nets, batch: -nets[0](nets[1](batch[0])).mean()) ** learn(sgd(nets[1]))[1:]
        return tp.Split(tp.Step(forward=critic) ** learn(sgd(nets[0]))[1:], tp.Every(2, generator)), nets

    def lbfgs():
        net = plain_net().double()  # LBFGS magnifies rounding
        return tp.To(torch.float64) ** step() ** learn(torch.optim.LBFGS(net.parameters(), 0.1, max_iter=2)), net

    def summed_and_thawed():
        net = plain_net()
        net[0].requires_grad_(False)
        return tp.Step(nn.CrossEntropyLoss(reduction="sum")) ** learn(sgd(net, 0.01), accumulate=3) ** tp.Unfreeze(
            net, 5
        ), net

    def plateau_and_scaler():
        net = plain_net()
        opt = sgd(net)
        plateau = tp.Schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0), use_data=True)
        return step() ** learn(opt, scaler=torch.amp.GradScaler("cpu")) ** plateau, net

    def sparse():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(3, 6, sparse=True), plain_net())
        return tp.Step(forward=lambda net, batch: cross_entropy(net(batch[1]), batch[1])) ** learn(sgd(net))[1:], net

    def half():
        net = plain_net()
        return step(precision="fp16") ** learn(sgd(net), accumulate=2), net

    def best_batch():
        net = plain_net()
        return step() ** learn(sgd(net)) ** tp.EarlyStop(99, restore=net), net

    def trained():
        results = {}
        for make in (best_batch, gan, lbfgs, summed_and_thawed, plateau_and_scaler, sparse, half):
            chain, net = make()
            run(tp.Epoch(chain, net, feed(25)), epochs=2)
            results[make.__name__] = net.state_dict()
        return results

    first, second = on_all(trained)
    for name, expected in trained().items():
        assert_same_weights(first[name], expected, 2e-3 if name == "half" else 1e-5)
        assert_same_weights(first[name], second[name])


def test_one_message_per_training_batch_one_reduction_per_update_and_neither_in_evaluation(monkeypatch):
    def counted():
        reductions, messages, start, columns = [], [], _Bucket.start, Wire.columns
        monkeypatch.setattr(_Bucket, "start", lambda bucket: reductions.append(tp.context().batch) or start(bucket))
        monkeypatch.setattr(Wire, "columns", lambda *args: messages.append(args) or columns(*args))

        def messages_for(make_chain, data):
            net, before = plain_net(), len(messages)
            run(tp.Epoch(make_chain(net), net, data))
            return len(messages) - before

        def training(net):
            opt = sgd(net)
            learning = learn(opt, tp.ClipGrad(1.0), accumulate=4) ** tp.Schedule(ExponentialLR(opt, 0.9))
            return step() ** tp.Split(learning ** tp.EMA(net, 0.9), report())

        short = messages_for(training, batches(18))
        assert reductions == [3, 7, 9]
        assert messages_for(training, batches(38)) == short + 10
        assert messages_for(training, iter(batches(38))) == messages_for(training, iter(batches(18))) + 10
        assert len({messages_for(lambda _: step() ** report(), batches(count)) for count in (10, 100)}) == 1

    launch(counted, 2)


def test_streams_of_different_length_end_together_and_cover_every_sample():
    data = batches(11)

    def trained(source):
        net = plain_net()
        train = tp.Epoch(step() ** tp.Split(learn(sgd(net)), report()), net, source())
        history = run(train, tp.Epoch(step() ** report(), net, source()))
        return net.state_dict(), dict(history)

    pairs = [tuple(map(torch.cat, zip(*pair))) for pair in zip(data[:5], data[5:])]
    expected = trained(lambda: [*pairs, data[10]])
    for result in on_all(lambda: trained(lambda: tp.Feed(iter(data[5:] if rank() else data[:5]), sharded=True))):
        assert_close(result, expected)


def test_decisions_are_shared():
    def ended(guard, after):
        net, updates = plain_net(), Spy(lambda _: tp.context().updates)
        chain = step() ** tp.Split(tp.Select(0) ** guard ** learn(sgd(net))[1:], after, updates)
        loop = tp.Loop(tp.Epoch(chain, net, feed(48)), epochs=1, progress=False)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(KeyboardInterrupt):
            loop.run()
        return updates.seen[-1], (loop.history.stop_reason or "")[:9], net[0].weight.sum().item()

    def on_rank_one(act):
        return tp.If(lambda _: rank() == 1 and tp.context().batch == 3, act)

    def cases():
        nothing = tp.Pipeline()
        return [
            ended(nothing, on_rank_one(lambda _: tp.context().stop("mine"))),
            ended(on_rank_one(lambda loss: loss * math.nan) ** tp.StopOnNan(), nothing),
            ended(nothing, on_rank_one(lambda _: signal.raise_signal(signal.SIGINT))),
            ended(on_rank_one(lambda _: tp.SKIP), nothing),
        ]

    first, second = on_all(cases)
    assert first == second
    assert [case[:2] for case in first] == [(4, "mine"), (3, "StopOnNan"), (4, ""), (8, "")]


def test_an_exception_on_one_rank_ends_the_job_with_that_error():
    def fail(_):
        if rank() == 1 and tp.context().batch == 3:
            raise torch.OutOfMemoryError("mock")

    with pytest.raises(torch.OutOfMemoryError, match="mock"):
        launch(lambda: build(probe=fail)[0].run(), 2)
    with pytest.raises(RuntimeError, match="Rank 1 died with exit code -9"):
        launch(lambda: os.kill(os.getpid(), signal.SIGKILL) if rank() else time.sleep(100), 2)


def test_launch_survives_macos_and_sends_no_signal_on_windows(monkeypatch):
    def refuse(*_):
        raise PermissionError

    def console_interrupt():
        waiting.wait(60)
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(0.3)
        finished.set()

    waiting, finished = (multiprocessing.get_context("fork").Event() for _ in range(2))
    wait = tp.distributed.launching._wait_for_ranks
    monkeypatch.setattr("torchpipe.distributed.launching._wait_for_ranks", lambda *args: waiting.set() or wait(*args))
    monkeypatch.setattr(os, "killpg", refuse)
    monkeypatch.setattr("torchpipe.distributed.launching._IS_WINDOWS", True)
    with pytest.raises(KeyboardInterrupt):
        tp.distributed.launch(console_interrupt, 1)
    assert finished.is_set()


@pytest.mark.skipif(not hasattr(torch._C, "_ensureCUDADeviceGuardSet"), reason="needs a newer torch")
def test_launch_starts_new_interpreters_once_autograd_has_threads():
    notebook = """
import torch, torchpipe as tp
torch._C._ensureCUDADeviceGuardSet()  # as torch.compile does; the next backward then starts a thread for the device
weight = torch.ones((), requires_grad=True)
weight.backward()

def cell():
    (weight * tp.distributed.world_size()).backward()
    return weight.grad.item()

print(tp.distributed.launching._can_fork(), tp.distributed.launch(cell, 2))
"""
    result = subprocess.run([sys.executable, "-c", notebook], capture_output=True, text=True)
    assert result.stdout.split()[-2:] == ["False", "2.0"], result.stderr


def test_an_accumulator_without_merge_is_refused_at_the_start():
    class Lonely(tp.Accumulator):
        def reset(self):
            pass

    with pytest.raises(tp.PipelineError, match=r"Lonely.*merge\(self, other\)"):
        launch(lambda: run(tp.Epoch(Lonely(), plain_net(), feed())), 2)


def test_a_distributed_sampler_is_told_the_epoch_and_only_rank_zero_prints(capfd, tmp_path):
    def ids():
        with main_first():
            time.sleep(0 if rank() else 0.3)
            with (tmp_path / "order").open("a") as file:
                file.write(str(rank()))
        spy = Spy(torch.Tensor.tolist)
        data = DataLoader(range(12), 6, sampler=DistributedSampler(range(12)))
        train = tp.Epoch(spy, plain_net(), data, train=True)
        tp.Loop(train, epochs=2, run_dir=tp.RunDir.new(tmp_path / "runs")).run()
        return spy.seen

    first, second = on_all(ids)
    assert first[0] != first[1]
    assert [sorted(a + b) for a, b in zip(first, second)] == [list(range(12))] * 2
    assert [line[:9] for line in capfd.readouterr().err.splitlines() if "Gloo" not in line] == [
        "epoch 1/2",
        "epoch 2/2",
    ]
    assert (tmp_path / "order").read_text() == "01"
    assert len(list(tmp_path.glob("runs/*/events*"))) == 1


def test_a_users_own_wrapper_is_passed_over_and_leaves_no_prefix(tmp_path):
    def trained(wrap, folder=None):
        net = plain_net()
        run(tp.Epoch(step() ** learn(sgd(net), accumulate=2), wrap(net), feed()), run_dir=folder)
        return net

    def wrapped():
        trained(nn.parallel.DistributedDataParallel, tmp_path)

    launch(wrapped, 2)
    assert_same_weights(tp.load_checkpoint(tmp_path, plain_net(1)), trained(lambda net: net), 1e-5)


def interrupt(folder, at, make=build, **options):
    """Give each relaunch another ``seed``, or one that starts afresh would equal the unbroken run too."""

    def ctrl_c():
        if rank() == world_size() - 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        make(probe=at_calls({at}, ctrl_c), run_dir=tp.RunDir(folder, resume=True), **options)[0].run()


def test_exact_resume_across_ranks(tmp_path):
    def resumed():
        for seed, at in enumerate((1, 4, 3)):  # in an open window, at a pass's last batch, in the next pass
            interrupt(tmp_path, at, noisy=True, seed=seed)
        relaunched = outcome(*build(noisy=True, seed=9, run_dir=tp.RunDir(tmp_path, resume=True)))
        return relaunched, outcome(*build(noisy=True))

    for result, expected in on_all(resumed, 3):  # with more than two, the order of a sum matters
        assert_close(result, expected, 0)


def test_a_checkpoint_resumes_on_another_number_of_processes(tmp_path):
    for seed, (processes, at) in enumerate(((2, 3), (1, 3), (3, 2))):
        launch(lambda at=at, seed=seed: interrupt(tmp_path, at, seed=seed), processes)
    relaunched = launch(lambda: outcome(*build(seed=9, run_dir=tp.RunDir(tmp_path, resume=True))), 2)
    assert_close(relaunched, outcome(*build()))


def test_a_sharded_module_trains_clips_saves_and_resumes(tmp_path):
    def make(probe=None, seed=0, **options):
        net = plain_net(seed)
        if world_size() > 1:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (world_size(),))
            fully_shard(net[0], mesh=mesh), fully_shard(net, mesh=mesh)
        opt = torch.optim.AdamW(net.parameters(), 0.02, eps=1e-3)
        update = learn(opt)[:3] ** tp.GradNorm() ** tp.ClipGrad(0.3) ** tp.Optimize(opt, 2)
        train = tp.Epoch(step() ** tp.Split(update, report(), probe or tp.Pipeline()), net, feed(shuffle=True, seed=0))
        best = tp.Save(net, tmp_path / ("best.pt" if world_size() > 1 else "alone.pt")) ** tp.EarlyStop(9, restore=net)
        valid = tp.Epoch(step() ** report(), net, feed(13)) ** tp.Select("loss") ** best
        return tp.Loop(train, valid, epochs=3, progress=False, **options), net

    launch(lambda: interrupt(tmp_path / "run", 8, make), 2)
    history = launch(lambda: dict(make(seed=9, run_dir=tp.RunDir(tmp_path / "run", resume=True))[0].run()), 3)
    expected = outcome(*make(run_dir=tmp_path / "alone"))
    assert_close((torch.load(tmp_path / "best.pt", weights_only=True), history), expected)
    last = [tp.load_checkpoint(tmp_path / name, plain_net(1)) for name in ("run", "alone")]
    assert_same_weights(*last, 1e-5)
    assert len(list(tmp_path.glob("run/checkpoints/*.shards"))) == 2
    shard = max(tmp_path.glob("run/checkpoints/*.shards/*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.warns(tp.TorchpipeWarning, match="shard.*missing or changed"):
        tp.load_checkpoint(tmp_path / "run", plain_net())


def test_two_torchrun_agents_recover_from_a_killed_rank(tmp_path):
    arguments, port = ("--nnodes=2", "--max-restarts=3", "-m", "tests.distributed.scenario", tmp_path), free_port()
    with (tmp_path / "output").open("w") as output:
        agents = [start_torchrun(*arguments, processes=1, port=port, stderr=output) for _ in range(2)]
    try:
        assert [agent.wait(120) for agent in agents] == [0, 0], (tmp_path / "output").read_text()
    finally:
        for agent in agents:
            agent.terminate(), agent.wait()
    assert "resumed from" in (tmp_path / "run" / "log.txt").read_text()
    expected = launch(lambda: outcome(*build(noisy=True, measures=report)), 2)
    for number in (0, 1):
        assert_close(torch.load(tmp_path / f"result-{number}.pt"), expected, 0)
