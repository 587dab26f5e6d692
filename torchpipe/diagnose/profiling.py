"""``tp.profile``: a dry run that reports where an Epoch's time and memory go."""

import contextlib
import dataclasses
import os
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from torchpipe.core.context import Scope
from torchpipe.core.loss_path import is_step
from torchpipe.core.node import Node, Role
from torchpipe.core.outline import label_of
from torchpipe.core.protocols import Batch, Call
from torchpipe.diagnose.dry_run import DryRun, FewBatches, check_can_be_reread
from torchpipe.loop.epoch import Epoch
from torchpipe.storage.files import PathLike, atomic
from torchpipe.utils.batches import samples_in
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.text import html_table, html_text, text_table

TRACED_BATCHES = 3
_DATA, _REST = "waiting for data", "everything else"


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """What :func:`profile` returns. Print it to read it. Times are mean seconds for one batch.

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
    """Time some batches of an Epoch, and restore everything, as :func:`check` does.

    Args:
        epoch: The Epoch.
        batches: How many batches are timed. It is rounded up to a multiple of ``accumulate``, as is ``warmup``.
        warmup: How many batches run before the clock starts.
        trace: A ``.json`` file for a ``torch.profiler`` trace of a few more batches, with each operator named in it.

    Short data is read again. Loggers and Save write nothing, so their time is left out. With ``compile=True``,
    compiling falls in the warm-up, and the Step's time includes most of backward. ``peak_ram`` leaves out workers, and
    is exact only if this run sets the process's record. On a GPU it resets torch's peak-memory statistics, and waits
    after each operator, so a real run can be faster.
    """
    batches, warmup = whole_number("batches", batches), whole_number("warmup", warmup, least=0)
    if not isinstance(epoch, Epoch):
        raise PipelineError(
            f"profile times one Epoch, not {short_repr(epoch)}. Write tp.profile(train), for each in turn."
        )
    check_can_be_reread(epoch)
    result = _Timer(epoch, warmup, batches).measure()
    if trace is not None:
        # In a run of its own, since tracing slows small operators down several times.
        _Tracer(epoch, warmup, TRACED_BATCHES).trace(trace)
    return result


class _Timer(FewBatches):
    """One dry run of an Epoch, which times each node and the data."""

    def __init__(self, epoch: Epoch, warmup: int, batches: int) -> None:
        self.dry_run = DryRun([epoch], self, epochs=warmup + batches)
        self.plan = self.dry_run.epochs[0].plan
        self.is_compiled = epoch.compile
        accumulation = max((update.accumulation.length for update in self.plan.updates), default=1)
        self.warmup, self.batches = (-(-count // accumulation) * accumulation for count in (warmup, batches))
        self.spent: defaultdict[Any, float] = defaultdict(float)
        self.samples = self.timed = 0
        self.began = self.ended = self.end_of_pass = 0.0
        self._nested = 0.0
        self._sampled_ram = 0

    def take(self, scope: Scope, batches: Iterator[Batch]) -> Iterator[Batch]:
        fetch = self._timed(_DATA, lambda _: next(batches, None))
        for number in range(self.warmup + self.batches):
            if number == self.warmup:
                self.begin()
            if (batch := fetch(None)) is None:
                return
            yield batch
            if self.began:
                self.samples += samples_in(*batch)
                self.timed += 1
                self.ended = self._now()

    def wrap(self, node: Node[Any], call: Call) -> Call:
        def timed_pass(data: Any) -> Any:
            summary = call(data)
            self.end_of_pass = self._now() - self.ended
            return summary

        return timed_pass if node.is_stage else self._timed(node, call)

    def _now(self) -> float:
        device = self.plan.scope.device
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)  # kernels run after the call that launched them has returned
        return time.perf_counter()

    def _timed(self, key: Any, call: Call) -> Call:
        """Wrap ``call`` so that its time is added to ``key``, without the time of the timed calls inside it."""

        def timed(data: Any) -> Any:
            outer = self._nested
            self._nested = 0.0
            began = self._now()
            result = call(data)
            spent = self._now() - began
            if not self.began:
                self._sampled_ram = max(self._sampled_ram, _resident_bytes())  # in the warm-up only: this is slow
            elif self.plan.scope.in_batch or key is _DATA:
                self.spent[key] += spent - self._nested
            self._nested = outer + spent
            return result

        return timed

    def begin(self) -> None:
        """The warm-up is over."""
        if self.plan.scope.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.plan.scope.device)
        self.began = self._now()

    def _go(self) -> None:
        self.dry_run.prepare()
        self.dry_run.go()
        if not self.timed:
            raise PipelineError(
                f"The run stopped before a batch was timed ({self.plan.scope.run.stop_reason}).",
                "Call tp.check to see why, or pass warmup=0.",
            )

    def measure(self) -> Profile:
        scope, highest = self.plan.scope, _highest_resident_bytes()
        with self.dry_run.undone() as rollback:
            self._go()
            peak_gpu = torch.cuda.max_memory_allocated(scope.device) if scope.device.type == "cuda" else None
            # The system's high-water mark is exact, but it applies to this run only if this run has raised it.
            sampled, mark = max(self._sampled_ram, _resident_bytes()), _highest_resident_bytes()
            peak = max(mark, sampled) if mark > highest or not sampled else sampled
        seconds = (self.ended - self.began) / self.timed
        waiting = self.spent[_DATA] / self.timed
        # A user's operator with branches may do work of its own.
        nodes = [p for p in self.plan.nodes if p in self.spent and (not p.branches or p.traits.is_opaque)]
        spent = {node: self.spent[node] / self.timed for node in nodes}
        return Profile(
            operators=[(label_of(node), own) for node, own in spent.items()],
            waiting=waiting,
            seconds=seconds,
            batches=self.timed,
            samples_per_second=self.samples / (self.ended - self.began),
            end_of_pass=self.end_of_pass,
            peak_ram=max(peak - rollback.copied_bytes, 0) if peak else None,
            peak_gpu=peak_gpu,
            bottleneck=_bottleneck(spent, waiting, seconds, self.is_compiled),
        )


class _Tracer(_Timer):
    """A dry run under ``torch.profiler``, with each operator named in the trace."""

    def wrap(self, node: Node[Any], call: Call) -> Call:
        name = label_of(node).replace('"', "'").replace("\\", "/")  # the profiler writes it into its JSON as it is
        return call if node.is_stage else torch.profiler.record_function(name)(call)

    def begin(self) -> None:
        self._stack.enter_context(self._profiler)
        super().begin()

    def trace(self, path: PathLike) -> None:
        self._profiler = torch.profiler.profile(record_shapes=True)
        with self.dry_run.undone(), contextlib.ExitStack() as self._stack:
            self._go()
        with atomic(path) as temporary:
            self._profiler.export_chrome_trace(os.fspath(temporary))


def _bottleneck(spent: dict[Node[Any], float], waiting: float, seconds: float, compiled: bool) -> str:
    first = "" if compiled else "Epoch(compile=True), or "
    in_model = {node: own for node, own in spent.items() if is_step(node) or node.role is Role.BACKWARD}
    suspects = [
        (waiting, _DATA, "Give the Feed workers= or threads=, or preload= or cache= if its transform is not random."),
        (sum(in_model.values()), "the model", f"Try {first}a larger batch, or on a GPU Step(precision='bf16')."),
        (seconds - waiting - sum(spent.values()), _REST, "Use larger batches, and on a GPU Feed(device=...)."),
    ]
    for node, own in spent.items():
        if node.role is Role.OPTIMIZE:
            suspects.append((own, label_of(node), f"Try {first}fewer updates: a larger batch, or accumulate=."))
        elif node not in in_model:
            suspects.append((own, label_of(node), "Run it less often: inside tp.Every, or after an accumulator."))
    most, name, advice = max(suspects)
    return f"The bottleneck is {name}, with {most / seconds:.0%} of the time. {advice}"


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
