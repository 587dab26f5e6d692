"""``tp.profile``: try an Epoch out, and say where its time and memory go."""

import contextlib
import dataclasses
import os
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from torchpipe.core.errors import PipelineError, whole_number
from torchpipe.core.files import PathLike, atomic
from torchpipe.core.nested import batch_size
from torchpipe.core.operation import spell
from torchpipe.core.outline import label_of
from torchpipe.core.plan import Place
from torchpipe.core.text import html_table, html_text, text_table
from torchpipe.run.epoch import Epoch
from torchpipe.run.trial.loop import Trial, is_one_shot

TRACED_BATCHES = 3
_DATA, _REST = "waiting for data", "everything else"


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """What :func:`profile` gives. Print it to read it. Times are mean seconds for one batch.

    Attributes:
        operators: Pairs of an operator and its time, without that of its branches, in running order.
        waiting: The time spent waiting for data.
        seconds: The whole time, which also holds the copy to the device and torchpipe's own work.
        batches: How many batches were timed.
        samples_per_second: The throughput.
        end_of_pass: The seconds, once, that accumulators and the operators on their right took.
        peak_ram: The most main memory that this process held, in bytes, or None where the system does not say.
        peak_gpu: The most GPU memory that tensors took, in bytes, or None on the CPU.
        bottleneck: A line on what takes the most time, and what to try.
    """

    operators: list[tuple[str, float]]
    waiting: float
    seconds: float
    batches: int
    samples_per_second: float
    end_of_pass: float
    peak_ram: int | None
    peak_gpu: int | None
    bottleneck: str

    def _table(self) -> tuple[list[str], list[list[str]]]:
        rest = max(self.seconds - self.waiting - sum(seconds for _, seconds in self.operators), 0)
        rows = [(_DATA, self.waiting), *self.operators, (_REST, rest)]
        return ["", "ms/batch", "share"], [[name, f"{1e3 * s:.3f}", f"{s / self.seconds:.0%}"] for name, s in rows]

    def _totals(self) -> str:
        memory = {"RAM": self.peak_ram, "GPU memory": self.peak_gpu}
        parts = [
            f"{self.samples_per_second:,.0f} samples/s",
            f"{1e3 * self.seconds:.3g} ms/batch over {self.batches} batches",
            f"{1e3 * self.end_of_pass:.3g} ms at the end of the pass",
            *(f"peak {name} {size / 2**20:,.0f} MiB" for name, size in memory.items() if size is not None),
        ]
        return ", ".join(parts)

    def __repr__(self) -> str:
        return "\n\n".join([self._totals(), text_table(*self._table()), textwrap.fill(self.bottleneck, 99)])

    def _repr_html_(self) -> str:
        table = html_table(*self._table())
        return f"<div><div>{self._totals()}</div>{table}<div><b>{html_text(self.bottleneck)}</b></div></div>"


def profile(epoch: Epoch, *, batches: int = 30, warmup: int = 3, trace: PathLike | None = None) -> Profile:
    """Time some batches of an Epoch, and put everything back as it was, as :func:`check` does.

    Args:
        epoch: The Epoch.
        batches: How many batches are timed. It is rounded up to whole windows of ``accumulate``, as is ``warmup``.
        warmup: How many batches run before the clock starts.
        trace: A ``.json`` file for a ``torch.profiler`` trace of a few more batches, with each operator named in it.
    """
    batches, warmup = whole_number("batches", batches), whole_number("warmup", warmup, least=0)
    if not isinstance(epoch, Epoch):
        raise PipelineError(f"profile times one Epoch, not {spell(epoch)}. Write tp.profile(train), for each in turn.")
    if is_one_shot(epoch.data):
        raise PipelineError(
            f"The data of {epoch.name!r} is an iterator, and the batches that profile reads could not be put back. "
            "Give a Feed the generator function itself, or any object whose __iter__ starts afresh."
        )
    result = _Stopwatch(epoch, warmup, batches).measure()
    if trace is not None:
        # In a run of its own, since tracing slows small operators down several times.
        _Stopwatch(epoch, warmup, TRACED_BATCHES).trace(trace)
    return result


class _Stopwatch:
    """One trial of an Epoch, with a clock around each place and around the data."""

    def __init__(self, epoch: Epoch, warmup: int, batches: int) -> None:
        self.trial = Trial(epoch, epochs=warmup + batches)
        [self.running] = self.trial.passes
        window = max((update.accumulate for update in self.running.plan.updates), default=1)
        self.warmup, self.batches = (-(-count // window) * window for count in (warmup, batches))
        self.spent: defaultdict[Any, float] = defaultdict(float)
        self.samples = self.timed = 0
        self.began = self.ended = self.end_of_pass = 0.0
        self._nested = 0.0
        self._sampled_ram = 0
        self._on_begin: Callable[[], Any] = lambda: None

    def _now(self) -> float:
        device = self.running.context.device
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)  # kernels run after the call that launched them has returned
        return time.perf_counter()

    def _clocked(self, key: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        plan = self.running.plan

        def clocked(*args: Any) -> Any:
            outer, self._nested, began = self._nested, 0.0, self._now()
            result = call(*args)
            spent = self._now() - began
            if not self.began:
                self._sampled_ram = max(self._sampled_ram, _resident_bytes())  # only here, where it costs nothing
            elif plan.in_batch or key is _DATA:
                self.spent[key] += spent - self._nested
            self._nested = outer + spent
            return result

        return clocked

    def _go(self) -> None:
        running = self.running
        for place in running.plan.places:
            place.call = self._clocked(place, place.call)
        batches = running._batches

        def counted() -> Any:
            source = batches()
            fetch = self._clocked(_DATA, lambda: next(source, None))
            for number in range(self.warmup + self.batches):
                if number == self.warmup:
                    self._on_begin()
                    self.began = self._now()
                if (item := fetch()) is None:
                    return
                yield item
                if self.began:
                    self.samples += batch_size(item[0]) if item[1] is None else item[1]
                    self.timed, self.ended = self.timed + 1, self._now()

        running._batches = counted  # type: ignore[method-assign]
        running.plan.end_pass = self._with_end_clocked(running.plan.end_pass)  # type: ignore[method-assign]
        self.trial.go({running: self.warmup + self.batches})
        if not self.timed:
            raise PipelineError(
                f"The run stopped before a batch was timed ({self.trial.history.stop_reason}). "
                "Call tp.check to see why, or pass warmup=0."
            )

    def _with_end_clocked(self, end_pass: Callable[[], Any]) -> Callable[[], Any]:
        def clocked() -> Any:
            began = self._now()
            summary = end_pass()
            self.end_of_pass = self._now() - began
            return summary

        return clocked

    def measure(self) -> Profile:
        where, highest = self.running.context, _highest_resident_bytes()
        with self.trial.undone() as memento:
            self._on_begin = lambda: _reset_gpu_peak(where.device)
            self._go()
            peak_gpu = torch.cuda.max_memory_allocated(where.device) if where.device.type == "cuda" else None
            # The system's own mark is exact, but says nothing of this run unless this run has raised it.
            sampled, mark = max(self._sampled_ram, _resident_bytes()), _highest_resident_bytes()
            peak = max(mark, sampled) if mark > highest or not sampled else sampled
        places = [place for place in self.running.plan.places if place in self.spent and not place.branches]
        seconds, spent = (self.ended - self.began) / self.timed, {k: s / self.timed for k, s in self.spent.items()}
        return Profile(
            operators=[(label_of(place.op), spent[place]) for place in places],
            waiting=spent[_DATA],
            seconds=seconds,
            batches=self.timed,
            samples_per_second=self.samples / (self.ended - self.began),
            end_of_pass=self.end_of_pass,
            peak_ram=max(peak - memento.copied_bytes, 0) if peak else None,
            peak_gpu=peak_gpu,
            bottleneck=_bottleneck(
                {place: spent[place] for place in places}, spent[_DATA], seconds, self.running.epoch.compile
            ),
        )

    def trace(self, path: PathLike) -> None:
        for place in self.running.plan.places:
            place.call = _named(label_of(place.op), place.call)
        with self.trial.undone(), contextlib.ExitStack() as stack:
            profiler = torch.profiler.profile(record_shapes=True)
            self._on_begin = lambda: stack.enter_context(profiler)
            self._go()
        with atomic(path) as temporary:
            profiler.export_chrome_trace(os.fspath(temporary))


def _named(name: str, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # The profiler writes names into its JSON as they are.
    name = name.replace('"', "'").replace("\\", "/")

    def named(data: Any) -> Any:
        with torch.profiler.record_function(name):
            return call(data)

    return named


def _bottleneck(spent: dict[Place, float], waiting: float, seconds: float, compiled: bool) -> str:
    first = "" if compiled else "Epoch(compile=True), or "
    in_model = sum(time for place, time in spent.items() if place.op._role in ("step", "backward"))
    suspects = [
        (waiting, _DATA, "Give the Feed workers= or threads=, or preload= or cache= if its transform is not random."),
        (in_model, "the model", f"Try {first}a larger batch, or on a GPU Step(precision='bf16')."),
        (seconds - waiting - sum(spent.values()), _REST, "Use larger batches, and on a GPU Feed(device=...)."),
    ]
    for place, own in spent.items():
        if place.op._role == "optimize":
            suspects.append((own, label_of(place.op), f"Try {first}fewer updates: a larger batch, or accumulate=."))
        elif place.op._role not in ("step", "backward"):
            suspects.append((own, label_of(place.op), "Run it less often: inside tp.Every, or after an accumulator."))
    most, name, advice = max(suspects)
    return f"The bottleneck is {name}, with {most / seconds:.0%} of the time. {advice}"


def _reset_gpu_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def _highest_resident_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
