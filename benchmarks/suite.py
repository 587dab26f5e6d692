"""``compile=True`` beside the best hand-tuned loop, on small instances of ordinary models.

Run ``python -m benchmarks.suite``. Batches are in memory, and all run the full update of ``benchmarks.loops`` on one
thread. The rival is the fastest of the loops with a fused optimizer: with and without ``torch.compile``, and
channels-last for images. All take turns in one process. Times are processor time, with the C++ compiler's, so that
other work on the machine counts for less. Memory is the peak in tensors, from the start, over the plain loop's.
"""

import argparse
import copy
import json
import math
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import loops, measuring
from benchmarks.families import KEPT_ASIDE, OPEN_TO_TUNING
from benchmarks.workloads import ORDINARY
from torchpipe.compile.compiled_step import PATIENCE

WORKLOADS = ORDINARY | OPEN_TO_TUNING | KEPT_ASIDE
BESIDE_JAX = ("MLP", "Tabular")
OURS, EAGER, COMPILED, JAX = "torchpipe", "eager", "torch.compile", "JAX"
HEADER = f"{'':12} ms/step   speed  over the rival over eager  memory  warm-up s  torch.compile  over JAX"


class Row(NamedTuple):
    """``speeds`` has ours over each contender's, and ``warm_ups`` the seconds of those that compile."""

    step: float
    speeds: dict[str, float]
    warm_ups: dict[str, float]
    memory: float
    notes: list[str]

    @property
    def rival(self):
        return min((who for who in self.speeds if who != JAX), key=self.speeds.get)

    @property
    def speed(self):
        return self.speeds[self.rival]

    def __str__(self):
        return (
            f"{self.step * 1e3:8.2f}{self.speed:7.2f}x  {self.rival:14}{self.speeds[EAGER]:10.2f}x{self.memory:7.2f}x"
            f"{self.warm_ups[OURS]:11.1f}{self.warm_ups.get(COMPILED, math.nan):15.1f}"
            + (f"{self.speeds[JAX]:9.2f}x" if JAX in self.speeds else "")
            + "".join(f"\n    {note}" for note in self.notes)
        )


def race(name, rounds):
    torch.compiler.reset()
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    batches = len(workload.batches)

    def fresh():
        return workload._replace(model=copy.deepcopy(workload.model))

    with measuring.tensor_peak() as plain_peak:
        loops.plain(fresh())()
    with measuring.fall_backs() as notes, measuring.tensor_peak() as peak:
        passes = {OURS: loops.torchpipe(fresh())}
        first = {OURS: measuring.warm_up(passes[OURS], batches)}
    if notes:  # the stretches of a trace that breaks are compiled late, which belongs to the warm-up
        first[OURS] += [measuring.timed(passes[OURS]) for _ in range(PATIENCE // batches + 1)]
    passes[EAGER] = loops.by_hand(fresh())
    passes[COMPILED] = loops.by_hand(loops.channels_last(fresh()), compile=torch.compile)
    if workload.has_images:
        passes["channels-last"] = loops.by_hand(loops.channels_last(fresh()))
    if name in BESIDE_JAX:
        from benchmarks.jitted import jitted

        passes[JAX] = jitted(workload)
    for who in list(passes)[1:]:
        try:
            first[who] = [measuring.timed(passes[who]) for _ in range(2)]
        except RuntimeError as error:
            if who != COMPILED:
                raise
            notes.append(f"torch.compile fails: {str(error).strip().splitlines()[0]}")
            del passes[who]
    with measuring.fall_backs() as later_notes:
        times = measuring.in_turns(passes, rounds)
    usual = {who: statistics.median(each) for who, each in times.items()}
    warm_ups = {
        who: max(sum(first[who]) - len(first[who]) * usual[who], 0.01) for who in (OURS, COMPILED) if who in first
    }
    speeds = {who: measuring.ratio(each, times[OURS]) for who, each in times.items() if who != OURS}
    return Row(usual[OURS] / batches, speeds, warm_ups, peak.bytes / plain_peak.bytes, notes + later_notes)


def judge(rows):
    def mean(what, values):
        return [(what, statistics.geometric_mean(values))] if values else []

    def extreme(what, pick, values):
        return [(f"{what}, {pick(values, key=values.get)}", pick(values.values()))] if values else []

    speeds = {name: row.speed for name, row in rows.items()}
    aside = [speed for name, speed in speeds.items() if name in KEPT_ASIDE]
    over_jax = {name: row.speeds[JAX] for name, row in rows.items() if JAX in row.speeds}
    warm_ups = [row.warm_ups[OURS] / row.warm_ups[COMPILED] for row in rows.values() if COMPILED in row.warm_ups]
    for found, relation, target in [
        (mean(f"mean of {len(rows)} models of {len(WORKLOADS)}", list(speeds.values())), "at least", 1.5),
        (mean(f"mean of {len(aside)} kept aside of {len(KEPT_ASIDE)}", aside), "at least", 1.35),
        (extreme("worst", min, speeds), "at least", 0.97),
        (extreme("worst against JAX", min, over_jax), "at least", 0.85),
        (extreme("most memory", max, {name: row.memory for name, row in rows.items()}), "at most", 1.1),
        (mean("warm-up over torch.compile's", warm_ups), "at most", 1.0),
    ]:
        for what, value in found:
            print(measuring.verdict(what, value, relation, target))


def stored_rows(path):
    stored = json.loads(path.read_text("utf-8")) if path and path.exists() else {}
    return {name: Row(**stored[name]) for name in WORKLOADS if name in stored}


def store(rows, path):
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps({name: row._asdict() for name, row in rows.items()}, indent=1), "utf-8")
    draft.replace(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=WORKLOADS, help="by default, all that --rows does not have yet")
    parser.add_argument("--rows", type=Path, help="a JSON file that keeps each row; all its rows are judged together")
    parser.add_argument("--rounds", default=5, type=int)
    parser.add_argument("--warm", action="store_true", help="use the compiler's cache, as a script's second run does")
    options = parser.parse_args(arguments)
    rows = stored_rows(options.rows)
    names = [name for name in WORKLOADS if name not in rows] if options.models is None else options.models

    def show(name):
        print(f"{name + ' *' * (name in KEPT_ASIDE):12}{rows[name]}", flush=True)

    print(HEADER)
    for name in rows:
        if name not in names:
            show(name)
    with tempfile.TemporaryDirectory() as empty:
        if names:
            measuring.use_one_core()
            if not options.warm:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
            torch.compile(torch.sin)(torch.ones(64))  # no warm-up includes the compiler's own start
        for name in names:
            rows[name] = race(name, options.rounds)
            show(name)
            if options.rows:
                store(rows, options.rows)
    judge(rows)


if __name__ == "__main__":
    main()
