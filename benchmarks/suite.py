"""``compile=True`` beside the best hand-tuned loop, on the ordinary models of ``benchmarks.workloads``.

Run ``python -m benchmarks.suite``. Batches are in memory, and all use AdamW on one thread. The rival is the fastest of
the loops with a fused optimizer: with and without ``torch.compile``, and channels-last for images. All take turns in
one process. Times are processor time, with the C++ compiler's, so that other work on the machine counts for less.
"""

import argparse
import itertools
import math
import operator
import os
import statistics
import tempfile
import time
import warnings
from typing import NamedTuple

import torch

import torchpipe as tp
from benchmarks.workloads import KEPT_ASIDE, TUNED_ON

WORKLOADS = TUNED_ON | KEPT_ASIDE
BESIDE_JAX = ("MLP", "Tabular")
OURS, EAGER, COMPILED, JAX = "torchpipe", "eager", "torch.compile", "JAX"
WARM_UP_PASSES = 2


def timed(one_pass):
    def now():
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    started = now()
    one_pass()
    return now() - started


def made(name):
    torch.manual_seed(0)
    return WORKLOADS[name]()


def torchpipe(workload):
    optimizer = torch.optim.AdamW(workload.model.parameters())
    chain = tp.Step(forward=workload.loss) ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer)
    return tp.Epoch(chain, workload.model, workload.batches, compile=True).run


def hand_tuned(workload, compile=False, channels_last=False):
    model, batches, loss, has_images = workload
    if has_images and channels_last:
        model.to(memory_format=torch.channels_last)
        batches = [(images.contiguous(memory_format=torch.channels_last), labels) for images, labels in batches]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss = torch.compile(loss) if compile else loss

    def one_pass():
        for batch in batches:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

    return one_pass


def tensor_peak(one_pass, model):
    """The most bytes in tensors during a pass, with the weights and the optimizer's state, and without the data."""
    held = sum(tensor.nbytes for tensor in (*model.buffers(), *3 * list(model.parameters())))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        one_pass()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return held + max(itertools.accumulate(change for _, change in events))


class Result(NamedTuple):
    """Ours over the rival's speed, ``torch.compile``'s warm-up, the eager loop's memory, and JAX's speed."""

    speed: float
    warm_up: float | None
    memory: float
    against_jax: float | None


def race(name, rounds):
    """Print one row."""
    torch.compiler.reset()
    workload = made(name)
    passes = {
        OURS: torchpipe(workload),
        EAGER: hand_tuned(made(name)),
        COMPILED: hand_tuned(made(name), compile=True, channels_last=True),
    }
    if workload.has_images:
        passes["channels-last"] = hand_tuned(made(name), channels_last=True)
    if name in BESIDE_JAX:
        from benchmarks.jitted import jitted

        passes[JAX] = jitted(made(name))
    first = {}
    for who, one_pass in passes.items():
        try:
            first[who] = sum(timed(one_pass) for _ in range(WARM_UP_PASSES))
        except RuntimeError as error:
            if who != COMPILED:
                raise
            print(f"torch.compile fails on {name}: {str(error).splitlines()[0]}")
    times = {who: [] for who in first}
    for _ in range(rounds):
        for who in times:
            times[who].append(timed(passes[who]))
    usual = {who: statistics.median(each) for who, each in times.items()}
    warm_up = {who: max(first[who] - WARM_UP_PASSES * usual[who], 0.01) for who in first}
    speeds = {who: statistics.median(map(operator.truediv, each, times[OURS])) for who, each in times.items()}
    rival = min(speeds.keys() - {OURS, JAX}, key=speeds.get)
    memory = tensor_peak(passes[OURS], workload.model) / tensor_peak(passes[EAGER], workload.model)
    print(
        f"{name:12}{usual[OURS] / len(workload.batches) * 1e3:8.2f}{speeds[rival]:7.2f}x  {rival:14}"
        f"{speeds[EAGER]:10.2f}x{memory:7.2f}x{warm_up[OURS]:11.1f}{warm_up.get(COMPILED, math.nan):15.1f}"
        + (f"{speeds[JAX]:9.2f}x" if JAX in speeds else ""),
        flush=True,
    )
    warm_up = warm_up[OURS] / warm_up[COMPILED] if COMPILED in warm_up else None
    return Result(speeds[rival], warm_up, memory, speeds.get(JAX))


def judge(results):
    speeds = [result.speed for result in results.values()]
    aside = [result.speed for name, result in results.items() if name in KEPT_ASIDE]
    against_jax = [result.against_jax for name, result in results.items() if name == "MLP"]
    for what, values, relation, must, aim in [
        ("geometric mean", speeds, "at least", 1.25, 1.5),
        ("of those kept aside", aside, "at least", 1.25, 1.5),
        ("worst model", [min(speeds)], "at least", 0.95, 1.1),
        ("MLP against JAX", against_jax, "at least", 0.65, 1.0),
        ("warm-up", [result.warm_up for result in results.values() if result.warm_up], "at most", 1.0, 0.5),
        ("most memory", [max(result.memory for result in results.values())], "at most", 1.2, 1.2),
    ]:
        if values:
            value = statistics.geometric_mean(values)
            met = value >= must if relation == "at least" else value <= must
            print(f"{what:22}{value:5.2f}x, {relation} {must}x (aim {aim}x): {'met' if met else 'MISSED'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--rounds", default=9, type=int)
    parser.add_argument("--warm", action="store_true", help="use the compiler's cache, as a script's second run does")
    options = parser.parse_args()
    warnings.simplefilter("error", tp.TorchpipeWarning)  # a fall-back must not pass for a compiled run
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its pool of threads by this, and Inductor its pool of compilers
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # Until glibc has freed a large block, it hands memory back after each step. Any model here would end that for all
    # later ones, so the order would matter.
    torch.empty(31 << 20, dtype=torch.uint8)
    with tempfile.TemporaryDirectory() as empty:
        if not options.warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        torch.compile(torch.sin)(torch.ones(64))  # no warm-up includes the compiler's own start
        print(f"{'':12} ms/step   speed  over the rival over eager  memory  warm-up s  torch.compile  over JAX")
        judge({name: race(name, options.rounds) for name in options.models})


if __name__ == "__main__":
    main()
