"""Clocks, memory peaks and verdicts, for the benchmarks that train Workloads."""

import contextlib
import gc
import itertools
import operator
import os
import statistics
import time
import types
import warnings

import torch

import torchpipe as tp

# A short step is timed only once the allocator and the caches have settled.
SHORT_STEP_SECONDS, SHORT_STEP_BATCHES = 0.01, 70


def use_one_core():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its pool of threads by this, and Inductor its pool of compilers
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # Until glibc has freed a large block, it hands memory back after each step. Any model here would end that for all
    # later ones, so the order would matter.
    torch.empty(31 << 20, dtype=torch.uint8)


def processor_time():
    """With the C++ compiler's."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def timed(one_pass, clock=processor_time):
    started = clock()
    one_pass()
    return clock() - started


def warm_up(one_pass, batches):
    """The seconds of each pass: two, and with a short step a few more."""
    times = [timed(one_pass), timed(one_pass)]
    while min(times) / batches < SHORT_STEP_SECONDS and len(times) * batches < SHORT_STEP_BATCHES:
        times.append(timed(one_pass))
    return times


def in_turns(passes, rounds):
    """The seconds of each contender's pass in each round."""
    times = {who: [] for who in passes}
    for _ in range(rounds):
        for who, one_pass in passes.items():
            times[who].append(timed(one_pass))
    return times


def ratio(times, other_times):
    """The median, over the rounds, of the ratio within a round."""
    return statistics.median(map(operator.truediv, times, other_times))


@contextlib.contextmanager
def tensor_peak(device="cpu"):
    """Afterwards, ``bytes`` is the most that the tensors made in the block have held at once."""
    peak = types.SimpleNamespace(bytes=None)
    gc.collect()
    if torch.device(device).type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # or only the first to use a stream would pay for its workspace
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.autograd._enable_record_function(False)  # noting each operator too would slow a warm-up down
        try:
            yield peak
        finally:
            torch.autograd._enable_record_function(True)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak.bytes = max(itertools.accumulate(event.nbytes() for event in events))


@contextlib.contextmanager
def fall_backs():
    """Afterwards, the list has torchpipe's warnings. A row shows them, so no fall-back passes for a compiled run."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tp.TorchpipeWarning)
        yield messages
    messages += dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, tp.TorchpipeWarning))


def verdict(what, value, relation, target, unit="x"):
    met = {"at least": operator.ge, "at most": operator.le}[relation](value, target)
    return f"{what:44}{value:6.2f}{unit}, {relation} {target}{unit}: {'met' if met else 'MISSED'}"
