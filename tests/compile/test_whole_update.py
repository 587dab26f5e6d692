"""The whole update as two CUDA graphs, against a plain PyTorch loop."""

import copy
import functools
import signal
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

import torchpipe as tp
from benchmarks import gpu_models, loops
from tests.compile.runs import assert_as_eager, batches, network, sgd
from tests.compile.stand_in import HostReads
from tests.helpers import report
from torchpipe.compile import cuda_graph

STEP = tp.Step(functional.cross_entropy)


def full(net, optimizer, *between, scheduler=None, **options):
    learn = tp.Pipeline(tp.Select("loss"), tp.ZeroGrad(optimizer), tp.Backward(), tp.ClipGrad(0.5), *between)
    scheduler = scheduler or lr_scheduler.ExponentialLR(optimizer, 0.9)
    ema = tp.EMA(net, lambda count: min(0.9, count / (count + 3)))
    return learn ** tp.Optimize(optimizer, **options) ** tp.Schedule(scheduler) ** ema, ema


def test_a_capture_changes_nothing_and_a_replay_runs_no_python(graphs):
    total, scale, calls = torch.zeros(2), [2.0], []

    def add():
        calls.append(1)
        return total.add_(scale[0]) * 3

    graph = graphs.capture(add, None)
    assert not total.any() and graph.results.isnan().all()
    scale[0], version = 5.0, total._version
    graph.replay()
    graph.replay()
    assert total.tolist() == [4, 4] and graph.results.tolist() == [12, 12]
    assert len(calls) == 1 and total._version == version
    for read in (lambda: total.sum().item(), total.tolist, lambda: total[total > 0]):
        with pytest.raises(RuntimeError, match="capturing"):
            graphs.capture(read, None)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_batch_is_two_replays_and_no_read(graphs, device, accumulate):
    def trained(compile):
        net = network(nn.BatchNorm1d(8), nn.Dropout(0.2)).to(device)
        optimizer = torch.optim.AdamW(net.parameters(), 0.05, eps=1e-3)
        learn, ema = full(net, optimizer, accumulate=accumulate)
        total = tp.Select("predictions") ** tp.Sum() ** tp.Log("sum")
        data = batches(*[8] * 13, 3)
        data[2][1][:5] = -100
        epoch = tp.Epoch(STEP ** tp.Split(learn, report(), total), net, data, compile=compile)
        with HostReads() as reads:
            summaries = [epoch.run() for _ in range(4)]
            captured, replays, reads.count = len(graphs.graphs), graphs.replays, 0
            summaries.append(epoch.run())
        if compile:
            assert len(graphs.graphs) == captured and reads.count < 12
            assert graphs.replays - replays >= 2 * len(data)
        return summaries, net.state_dict(), ema.module.state_dict(), optimizer.state_dict()["state"][0]["exp_avg"]

    assert_as_eager(trained, tolerance=2e-4)
    whole = {"_foreach_norm", "_fused_adamw_", "_foreach_sub", "max", "sum", "where"}
    assert device == "cuda" or any(whole <= set(operators) for operators in graphs.graphs)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9)])
def test_momentum_that_a_scheduler_cycles_is_replayed_and_never_stale(graphs, device, kind):
    def trained(compile):
        net = network().to(device)
        optimizer = kind(net.parameters(), 0.1)
        learn, _ = full(net, optimizer, scheduler=lr_scheduler.OneCycleLR(optimizer, 0.1, 24))
        tp.Epoch(STEP**learn, net, batches(*[8] * 24), compile=compile).run()
        return net.state_dict()

    assert_as_eager(trained, tolerance=1e-4)
    assert graphs.replayed.count(1) > 12


def test_settings_and_state_that_change_between_passes_are_followed(graphs, device):
    def trained(compile):
        net = network().to(device)
        optimizer = torch.optim.AdamW(net.parameters(), torch.tensor(0.05, device=device))
        optimizer.defaults["foreach"] = optimizer.param_groups[0]["foreach"] = False
        learn, ema = full(net, optimizer)
        epoch = tp.Epoch(STEP**learn, net, batches(*[8] * 6), compile=compile)
        changes = [
            lambda: optimizer.param_groups[0].update(weight_decay=0.5),
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
            lambda: net[0].bias.requires_grad_(False),
            lambda: setattr(ema.module[0].weight, "data", ema.module[0].weight * 0.5),
            lambda: None,
        ]
        for change in changes:
            epoch.run()
            change()
        return net.state_dict(), ema.module.state_dict()

    assert_as_eager(trained, tolerance=1e-4)


class Centered(tp.PerUpdate):
    traits = tp.Traits(is_opaque=False, capturable=True)

    def __init__(self, calls):
        self.note = calls.append

    def reset(self):
        self.mean = torch.zeros((), device=tp.context().device)

    def op(self, parameters):
        self.note(1)
        self.mean = 0.5 * self.mean + 0.5 * parameters[0].grad.mean()
        parameters[0].grad = parameters[0].grad - self.mean


class Counting(Centered):
    traits = Centered.traits

    def op(self, parameters):
        self.count = getattr(self, "count", 0) + 1
        parameters[0].grad.mul_(self.count % 2)
        self.note(1)


class Undeclared(Centered):
    def op(self, parameters):
        super().op(parameters)


@pytest.mark.parametrize(
    ("kind", "python_runs", "graphs_each"), [(Centered, 4, 2), (Counting, 12, 1), (Undeclared, 12, 3)]
)
def test_a_users_operator_joins_the_graph_or_splits_it(graphs, kind, python_runs, graphs_each):
    def trained(compile):
        net, calls = network(), []
        learn, _ = full(net, sgd(net), kind(calls))
        tp.Epoch(STEP**learn, net, batches(*[8] * 12), compile=compile).run()
        assert len(calls) == (python_runs if compile else 12)
        return net.state_dict()

    assert_as_eager(trained)
    assert len(set(graphs.replayed[-6:])) == graphs_each


def test_an_operator_after_the_step_sees_the_new_weights_and_may_keep_outputs(graphs, device):
    def trained(compile):
        net, seen = network().to(device), []
        learn, _ = full(net, sgd(net))
        look = tp.Lambda(lambda out: seen.append((out.predictions.detach(), net[0].bias.detach().clone())))
        tp.Epoch(STEP ** tp.Split(learn, look), net, batches(*[8] * 8), compile=compile).run()
        return seen

    assert_as_eager(trained, tolerance=1e-4)


def test_gradients_stay_in_place_and_unread_outputs_are_not_kept(graphs, compiled):
    net, addresses = network(), set()
    learn, _ = full(net, sgd(net))
    note = tp.Lambda(lambda _: addresses.add(net[0].weight.grad.data_ptr()))
    tp.Epoch(STEP**learn**note, net, batches(8, 8, 5, 6, 7, 5, 6, 7), compile=True).run()
    assert len(addresses) == 1
    results = compiled[0].graph.find_nodes(op="output")[0].args[0]
    assert (8, 3) not in [tuple(node.meta["val"].shape) for node in results if isinstance(node, torch.fx.Node)]


def test_each_recurring_shape_gets_a_graph_up_to_a_bound(graphs, device, monkeypatch):
    monkeypatch.setattr(cuda_graph, "MOST_SHAPES", 4)

    def trained(compile):
        net = network().to(device)
        learn, _ = full(net, sgd(net))
        epoch = tp.Epoch(STEP**learn, net, batches(*range(2, 10)), compile=compile)
        for _ in range(3):
            epoch.run()
        graphs.replayed.clear()
        epoch.run()
        return net.state_dict()

    assert_as_eager(trained, tolerance=1e-4)
    assert len(graphs.replayed) == 8 + 4 and len(set(graphs.replayed)) == 1 + 4


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fp16_overflows_are_dropped_inside_the_graph(graphs, accumulate):
    def trained(compile):
        net, scaler = network(), torch.amp.GradScaler("cpu", 2.0**18, growth_interval=3)
        optimizer = sgd(net)
        learn, ema = full(net, optimizer, scaler=scaler, accumulate=accumulate)
        counts = tp.Lambda(lambda _: (tp.context().updates, tp.context().skipped, tp.context().step))
        epoch = tp.Epoch(
            tp.Step(functional.cross_entropy, precision="fp16") ** learn, net, batches(*[8] * 40), compile=compile
        )
        loop = tp.Loop(epoch, counts ** (counted := []).append, updates=13, progress=False)
        loop.run()
        assert counted[-1][0] == 13 and counted[-1][1] > 2
        return net.state_dict(), ema.module.state_dict(), counted, scaler.state_dict(), optimizer.param_groups[0]["lr"]

    assert_as_eager(trained, tolerance=5e-3)
    whole = {"_amp_foreach_non_finite_check_and_unscale_", "_fused_sgd_", "_amp_update_scale_"}
    assert any(whole <= set(operators) for operators in graphs.graphs)


def test_an_eager_step_is_followed_by_a_replayed_one(graphs, device):
    def trained(compile):
        net = network().to(device)
        net[0].register_full_backward_hook(lambda *_: None)
        learn, ema = full(net, sgd(net))
        with (
            warnings.catch_warnings(action="ignore"),
            torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        ):
            tp.Epoch(STEP**learn, net, batches(*[8] * 8), compile=compile).run()
        return net.state_dict(), ema.module.state_dict()

    assert_as_eager(trained)
    assert graphs.replayed == [0] * 5


def test_convolutions_run_channels_last_and_the_users_tensors_keep_their_layout(graphs, compiled):
    def trained(compile):
        net = nn.Sequential(nn.Conv2d(2, 4, 2), nn.ReLU(), nn.Conv2d(4, 3, 2))
        step = tp.Step(forward=lambda net, x: {"loss": net(x).view(4, -1).square().mean()})
        tp.Epoch(step ** full(net, sgd(net))[0], net, list(torch.randn(4, 4, 2, 5, 5)), compile=compile).run()
        assert net[0].weight.is_contiguous() and net[0].weight.grad.is_contiguous()
        return net.state_dict()

    assert_as_eager(trained)
    convolutions = [node for node in compiled[0].graph.nodes if "convolution" in str(node.target)]
    images = [each.meta["val"] for node in convolutions for each in node.args[:2]]
    assert len(convolutions) == 4 and all(each.is_contiguous(memory_format=torch.channels_last) for each in images)


def by_hand(workload):
    net, data = workload.model, workload.batches * 3
    parameters = [each for each in net.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.05, momentum=0.5)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)
    for pair in zip(data[::2], data[1::2]):
        optimizer.zero_grad()
        for batch in pair:
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(workload.precision)):
                loss = workload.loss(net, batch)
            (loss / 2).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("kind", gpu_models.MODELS)
def test_models_of_eleven_kinds_are_replayed_whole_and_resume(graphs, kind):
    def made():
        torch.manual_seed(0)
        return gpu_models.MODELS[kind](small=True)._replace(precision=None)

    workload, plain, start = made(), made(), made().model
    net, interrupted = workload.model, []
    optimizer = torch.optim.SGD([each for each in net.parameters() if each.requires_grad], 0.05, momentum=0.5)
    learn = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.ClipGrad(0.5) ** tp.Optimize(optimizer, 2)
    chain = loops.step_of(workload) ** tp.Select(0) ** learn ** tp.Schedule(lr_scheduler.ExponentialLR(optimizer, 0.8))

    def size(_):
        if tp.context().step == 8 and not interrupted:
            interrupted.append(signal.raise_signal(signal.SIGINT))
        return 1

    loop = tp.Loop(tp.Epoch(chain, net, workload.batches, size=size, compile=True), epochs=3, progress=False)
    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt):
        loop.run()
    state = loop.state_dict()  # inside an accumulation
    loop.run()
    ends = [copy.deepcopy(net.state_dict())]
    loop.load_state_dict(state)
    loop.run()
    torch.testing.assert_close(net.state_dict(), ends[0], rtol=0, atol=0)
    graphs.replayed.clear()
    torch.manual_seed(1)
    by_hand(plain)
    moved, expected = (nn.utils.parameters_to_vector(each.parameters()) for each in (net, plain.model))
    assert (moved - expected).norm() < 0.01 * (expected - nn.utils.parameters_to_vector(start.parameters())).norm()
    loop.run(more=1)
    assert graphs.replays == 2 * len(workload.batches)
