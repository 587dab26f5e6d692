"""Time per training step on Fashion-MNIST: torchpipe beside hand-written loops, Ignite, Accelerate and Lightning.

Run ``python -m benchmarks.training``. All contenders start from the same weights and take turns in one process. A
speed-up is the median, over the rounds, of the plain loop's time divided by the contender's in the same round.
"""

import argparse
import concurrent.futures
import functools
import importlib.util
import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import threading
import warnings

import torch

import torchpipe as tp
from benchmarks import contenders, fashion
from benchmarks.contenders import BATCH, now

PLAIN, TUNED, EAGER, COMPILED = "plain loop", "hand-tuned", "torchpipe", "torchpipe, compile=True"
GRAPHED = "reduce-overhead, AdamW"  # it differs from the default mode only on a GPU
CONTENDERS = {
    PLAIN: contenders.plain,
    TUNED: contenders.hand_tuned,
    "hand-tuned, torch.compile": functools.partial(contenders.hand_tuned, compile=True),
    GRAPHED: functools.partial(contenders.hand_tuned, compile=True, mode="reduce-overhead", kind=torch.optim.AdamW),
    "Ignite": contenders.ignite,
    "Accelerate": contenders.accelerate,
    "Lightning": contenders.lightning,
    EAGER: contenders.torchpipe,
    COMPILED: functools.partial(contenders.torchpipe, compile=True),
}
PEERS = ("Ignite", "Accelerate", "Lightning")
# Each model, and the steps in one of its passes.
MODELS = {
    "MLP": (contenders.mlp, 200),
    "CNN": (contenders.cnn, 20),
    "Transformer": (contenders.Transformer, 20),
    "Transformer+dropout": (functools.partial(contenders.Transformer, dropout=0.1), 20),
}
# The least speed-ups over the plain loop with one thread: eager, compiled, and compiled as an aim.
TARGETS = {"MLP": (1.1, 2.0, 3.0), "CNN": (1.0, 1.5, 2.0), "Transformer": (1.0, 1.3, 1.6)}
OVER_TUNED, MOST_MEMORY = 1.1, 1.2


class Entrant:
    """One contender on one model."""

    def __init__(self, contender, model, train, device):
        make, self.steps = MODELS[model]
        torch.manual_seed(0)
        self.model, self.device = make().to(device), device
        x, y = (part[: self.steps * BATCH] for part in train)
        self.optimizer, self.one_pass = CONTENDERS[contender](self.model, x, y)
        self.first, self.times = self.timed(), []

    def timed(self):
        """Train for a pass, and give the seconds per step."""
        started = now(self.device)
        own = self.one_pass()
        return (own or now(self.device) - started) / self.steps

    @property
    def step(self):
        return statistics.median(self.times)

    @property
    def warm_up(self):
        return max(self.first - self.step, 0) * self.steps

    def speed_up(self, other):
        return statistics.median(theirs / ours for theirs, ours in zip(other.times, self.times))

    def tensor_peak(self):
        """The most bytes in tensors during a pass, without the data set."""
        self.optimizer.zero_grad()
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        held = sum(tensor.nbytes for tensor in (*self.model.state_dict().values(), *state))
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            self.one_pass()
            return held + torch.cuda.max_memory_allocated(self.device) - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.one_pass()
        events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        return held + max(itertools.accumulate(change for _, change in events))

    @torch.no_grad()
    def accuracy(self, x, y):
        self.model.eval()
        predictions = torch.cat([self.model(part.to(self.device)).argmax(1).cpu() for part in x.split(500)])
        return (predictions == y).float().mean().item()


def process_peak(contender, model, device):
    """The most resident bytes of a process that runs one contender alone, after its first pass."""
    import psutil

    torch.set_num_threads(1)
    data = fashion.load()
    entrant, process, done = Entrant(contender, model, data[0], device), psutil.Process(), threading.Event()
    peak = 0

    def watch():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    entrant.timed()
    done.set()
    return peak


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def missing_peers():
    return [name for name in PEERS if importlib.util.find_spec(name.lower()) is None]


def race(model, names, data, device, rounds):
    """Print one table, and return its entrants and their tensor peaks."""
    entrants = {name: Entrant(name, model, data[0], device) for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            entrants[name].times.append(entrants[name].timed())
    plain, peaks = entrants[PLAIN], {name: entrant.tensor_peak() for name, entrant in entrants.items()}
    print(f"\n{model}, {torch.get_num_threads()} thread(s), {device}, {(rounds + 2) * plain.steps} steps")
    print(
        f"{'':27}{'ms/step':>9}{'speed-up':>10}{'warm-up s':>11}{'pays at step':>14}{'tensors MB':>12}{'accuracy':>10}"
    )
    for name, entrant in entrants.items():
        saved = plain.step - entrant.step
        pays = "" if "compile" not in name else math.ceil(entrant.warm_up / saved) if saved > 0 else "never"
        print(
            f"{name:27}{entrant.step * 1e3:9.3f}{entrant.speed_up(plain):9.2f}x{entrant.warm_up:11.1f}{pays:>14}"
            f"{peaks[name] / 1e6:12.1f}{entrant.accuracy(*data[1]):10.3f}",
            flush=True,
        )
    return entrants, peaks


def judge(model, entrants, peaks, device):
    """Print how the one-thread figures stand to their targets."""
    eager, must, aim = TARGETS[model]
    compiled = entrants[COMPILED]
    resident = [in_new_process(process_peak, name, model, device) for name in (COMPILED, PLAIN)]
    print(f"  resident, alone in a process: {resident[0] / 1e6:.0f} MB compiled, {resident[1] / 1e6:.0f} plain")
    for what, value, relation, target in [
        ("eager over plain", entrants[EAGER].speed_up(entrants[PLAIN]), "at least", eager),
        ("compiled over plain", compiled.speed_up(entrants[PLAIN]), "at least", must),
        ("compiled over plain (aim)", compiled.speed_up(entrants[PLAIN]), "at least", aim),
        ("compiled over hand-tuned", compiled.speed_up(entrants[TUNED]), "at least", OVER_TUNED),
        ("tensor memory over plain", peaks[COMPILED] / peaks[PLAIN], "at most", MOST_MEMORY),
        ("resident memory over plain", resident[0] / resident[1], "at most", MOST_MEMORY),
    ]:
        met = value >= target if relation == "at least" else value <= target
        print(f"  {what:28}{value:5.2f}x, {relation} {target}x: {'met' if met else 'MISSED'}", flush=True)


def draw(speed_ups, path):
    """A bar chart of ``{model: {contender: speed-up}}``."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.2 + 2.4 * len(speed_ups), 3), layout="constrained")
    panels = figure.subplots(1, len(speed_ups), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (model, values) in zip(panels, speed_ups.items()):
        colours = ["#c2410c" if name in (EAGER, COMPILED) else "#94a3b8" for name in values]
        axes.axvline(1, color="#475569", linewidth=0.6, zorder=0)
        labels = axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt="%.2f", padding=3)
        for label in labels:
            label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})
        axes.set(title=model, xmargin=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("speed-up over the plain loop (higher is faster)", fontsize="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--threads", nargs="+", default=[1, 2], type=int)
    parser.add_argument("--models", nargs="+", default=list(TARGETS), choices=MODELS)
    parser.add_argument("--rounds", default=9, type=int)
    parser.add_argument("--no-peers", action="store_true", help="only torchpipe and the two loops of its targets")
    parser.add_argument("--warm", action="store_true", help="use the compiler's cache, as a script's second run does")
    parser.add_argument("--chart", help="draw the speed-ups with the first number of threads into this SVG file")
    options = parser.parse_args()
    warnings.simplefilter("error", tp.TorchpipeWarning)  # a fall-back must not pass for a compiled run
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    left_out = missing_peers() if options.device.type == "cuda" else [*missing_peers(), GRAPHED]
    names = [name for name in CONTENDERS if name not in left_out]
    if options.no_peers:
        names = [PLAIN, TUNED, EAGER, COMPILED]
    elif missing_peers():
        print(f"Not installed, and left out: {', '.join(missing_peers())}.")
    data, speed_ups = fashion.load(), {}
    with tempfile.TemporaryDirectory() as empty:
        if not options.warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        started = now(options.device)
        torch.compile(torch.sin)(torch.ones(64, device=options.device))
        print(f"Starting the compiler took {now(options.device) - started:.0f} s, which no warm-up below includes.")
        for threads, model in itertools.product(options.threads, options.models):
            torch.set_num_threads(threads)
            entrants, peaks = race(model, names, data, options.device, options.rounds)
            speed_ups.setdefault(model, {name: each.speed_up(entrants[PLAIN]) for name, each in entrants.items()})
            if threads == 1 and model in TARGETS:
                judge(model, entrants, peaks, options.device)
    if options.chart:
        draw(speed_ups, options.chart)


if __name__ == "__main__":
    main()
