"""What the rest of an update adds to a compiled step of a small MLP: ``python -m benchmarks.whole_update``.

The bare update is Step, Backward and AdamW. The full one, that of ``benchmarks.loops``, also has clipping, a cosine
schedule, an EMA, a mean loss and accuracy. JAX runs the full one, jitted, with optax. All take turns on one thread.
"""

import argparse
import statistics
import warnings
from unittest import mock

import torch
from torch import nn

import torchpipe as tp
from benchmarks import loops, measuring
from benchmarks.jitted import jitted
from benchmarks.workloads import ORDINARY, Workload, labelled
from torchpipe.compile import cuda_graph
from torchpipe.compile.cuda_capture import CapturedGraph
from torchpipe.compile.verify import Verifier
from torchpipe.utils import devices

MODELS = ("MLP", "Tabular")


def made(name):
    torch.manual_seed(0)
    return ORDINARY[name]()


def bare(workload):
    optimizer = torch.optim.AdamW(workload.model.parameters(), loops.RATE)
    learn = tp.Select(0) ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer)
    return tp.Epoch(loops.step_of(workload) ** learn, workload.model, workload.batches, compile=True).run


def calls_into_torch(one_pass):
    """The operators of a pass that no other operator called. A labelled range, as around a step, is no operator."""

    def is_operator(event):
        return "::" in event.name

    def is_nested(event):
        return event.cpu_parent is not None and (is_operator(event.cpu_parent) or is_nested(event.cpu_parent))

    with torch.autograd.profiler.profile() as profile:
        one_pass()
    return sum(is_operator(event) and not is_nested(event) for event in profile.function_events)


def compare(name, rounds):
    batches = len(made(name).batches)
    passes = {"bare": bare(made(name)), "full": loops.torchpipe(made(name)), "JAX": jitted(made(name))}
    for one_pass in passes.values():
        measuring.warm_up(one_pass, batches)
    times = measuring.in_turns(passes, rounds)
    calls = {who: calls_into_torch(passes[who]) / batches for who in ("bare", "full")}
    steps = ", ".join(f"{who} {statistics.median(each) / batches * 1e6:.0f} us" for who, each in times.items())
    print(f"{name}: {steps}; calls into torch: bare {calls['bare']:.1f}, full {calls['full']:.1f}")
    for row in [
        ("  the full update's time over the bare one's", measuring.ratio(times["full"], times["bare"]), "at most", 1.3),
        ("  more calls into torch", calls["full"] - calls["bare"], "at most", 10, ""),
        ("  the full update's speed over JAX's", measuring.ratio(times["JAX"], times["full"]), "at least", 0.85),
    ]:
        print(measuring.verdict(*row), flush=True)


class IdleGraphs:
    """Captures nothing and replays nothing, which leaves the host's part of an update on a GPU."""

    def warm_up(self, function, device):
        return function(), False

    def capture(self, function, device):
        return CapturedGraph(lambda: None, function())


def host_cost(rounds):
    def tiny():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10))
        return Workload(model, labelled(500, 8, 8))

    for full, what in [(False, "without EMA and accuracy"), (True, "with them")]:
        plain = loops.plain(tiny(), full)
        with (
            mock.patch.dict(cuda_graph.CAPTURE_BY_DEVICE, cpu=IdleGraphs()),
            mock.patch.object(devices, "READ_WITHOUT_SYNC", set()),
            mock.patch.object(Verifier, "compare"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "train/loss is nan")  # nothing is added up
            passes = {"ours": loops.torchpipe(tiny(), full), "plain": plain}
            for one_pass in passes.values():
                measuring.warm_up(one_pass, 500)
            times = measuring.in_turns(passes, rounds)
        steps = ", ".join(f"{who} {statistics.median(each) / 500 * 1e6:.0f} us" for who, each in times.items())
        print(f"A tiny MLP, {what}, with the replays left out: {steps}")
        ratio = measuring.ratio(times["plain"], times["ours"])
        print(measuring.verdict("  the plain loop's time over the host's", ratio, "at least", 8), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, choices=MODELS)
    parser.add_argument("--rounds", default=9, type=int)
    options = parser.parse_args()
    warnings.simplefilter("error", tp.TorchpipeWarning)  # a fall-back must not pass for a compiled run
    measuring.use_one_core()
    for name in options.models:
        compare(name, options.rounds)
    host_cost(options.rounds)


if __name__ == "__main__":
    main()
