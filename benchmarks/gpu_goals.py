"""The table of ``benchmarks.gpu_speed``'s figures, and how they stand to the goals. It reads that script's output."""

import re
import statistics
from typing import NamedTuple

PLAIN, OURS, REDUCE_OVERHEAD = "plain loop", "compile=True", "reduce-overhead"
RECORDED, RECORDED_COMPILED = "recorded, eager", "recorded, Inductor"
COLUMNS = PLAIN, OURS, REDUCE_OVERHEAD, RECORDED, RECORDED_COMPILED
OVER_PLAIN, OF_RECORDED, MOST_MEMORY = 8, 0.8, 1.1


class Figure(NamedTuple):
    """One loop on one model."""

    loop: str
    ms: float
    mib: float
    reserved_mib: float
    warm_up: float
    loss: float

    def __str__(self):
        return (
            f"{self.loop:19}{self.ms:9.3f} ms, peak {self.mib:10.3f} MiB, reserved {self.reserved_mib:6.0f}, "
            f"warm-up {self.warm_up:3.0f} s, loss {self.loss:.3f}"
        )


def figures_in(output):
    pattern = r"^= (.+?) +(\S+) ms, peak +(\S+) MiB, reserved +(\S+), warm-up +(\S+) s, loss (\S+)$"
    return {loop: Figure(loop, *map(float, numbers)) for loop, *numbers in re.findall(pattern, output, re.MULTILINE)}


def _ratios(models, field, above, below):
    """For each model that has them: the least figure among the loops ``above``, over that of ``below``."""
    return {
        name: min(getattr(own[loop], field) for loop in above if loop in own) / getattr(own[below], field)
        for name, own in models.items()
        if below in own and own.keys() & set(above)
    }


def report(outputs):
    """The lines of the table and the verdicts. ``outputs`` has each model's text, which is empty if it has not run."""
    models = {name: figures for name, output in outputs.items() if (figures := figures_in(output))}
    if not models:
        return
    yield f"{'ms an update':16}" + "".join(f"{loop:>20}" for loop in COLUMNS)
    for name, own in models.items():
        yield f"{name:16}" + "".join(f"{own[loop].ms:20.2f}" if loop in own else f"{'-':>20}" for loop in COLUMNS)
    gains = {loop: _ratios(models, "ms", [PLAIN], loop) for loop in COLUMNS}
    means = [f"{statistics.geometric_mean(each.values()):.1f}x" if each else "-" for each in gains.values()]
    yield f"{'over plain':16}" + "".join(f"{mean:>20}" for mean in means)

    def verdict(what, ratios, value, goal, is_met):
        word = "MISSED" if not is_met else "met" if len(ratios) == len(outputs) else "met so far"
        return f"{what}: {value:.2f}x, goal {goal}x, on {len(ratios)} models of {len(outputs)}: {word}"

    if ratios := gains[OURS]:
        mean = statistics.geometric_mean(ratios.values())
        yield verdict("Mean speed over the plain loop", ratios, mean, OVER_PLAIN, mean >= OVER_PLAIN)
    if ratios := _ratios(models, "ms", [RECORDED, RECORDED_COMPILED], OURS):
        least, name = min(zip(ratios.values(), ratios))
        yield verdict(
            f"Least speed over the best recorded loop, {name}", ratios, least, OF_RECORDED, least >= OF_RECORDED
        )
    if ratios := _ratios(models, "mib", [OURS], PLAIN):
        most, name = max(zip(ratios.values(), ratios))
        yield verdict(f"Most memory over the plain loop's, {name}", ratios, most, MOST_MEMORY, most <= MOST_MEMORY)
