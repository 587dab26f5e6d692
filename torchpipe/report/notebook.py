"""Progress in a notebook: one display, updated in place, with a bar, a row for each epoch, curves and pictures."""

import base64
import bisect
import importlib
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any

from torchpipe.core.context import Context, Run
from torchpipe.core.metrics_buffer import WATCH, Record, split_layer
from torchpipe.report import cards, plots
from torchpipe.report.history import History
from torchpipe.report.progress import Display, clock, numbers_line
from torchpipe.utils.errors import warn
from torchpipe.utils.text import html_table, html_text, printable

UPDATE_SECONDS = 0.4
DRAWING_FRACTION = 0.04  # of the run's time, at most
FIRST_DRAWING_SECONDS = 1.0
MAX_PANELS = 6
MAX_COLUMNS = 8
MAX_EPOCHS = 8
MAX_CARDS = 4
_DOTS_PER_INCH, _PIXELS_PER_INCH = 135, 90


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


class NotebookDisplay(Display):
    """For notebooks: plain HTML with an embedded image, which needs no extension and stays in the saved notebook."""

    def __init__(self, run: Run, history: History) -> None:
        super().__init__(run)
        self._history = history
        self.latest = {name: history.last(name) for name in history}
        self._handle: Any = None
        self._picture = ""
        self._cards: dict[str, tuple[Record, str]] = {}
        self._can_draw = plots.can_draw()
        self._drawn = True
        self._drawn_at = ""
        self._first: tuple[float, float] | None = None  # the time and the fraction done when the display began
        self._epoch = run.epoch - 1  # the latest epoch that has begun
        self._next_update, self._next_drawing = 0.0, time.monotonic() + FIRST_DRAWING_SECONDS

    def record(self, record: Record) -> None:
        super().record(record)
        self._drawn = False
        if record.kind == "figure":  # its owner may clear it before the next drawing
            self._draw_cards()

    def begin_pass(self, context: Context, total: int | None) -> None:
        super().begin_pass(context, total)
        self._epoch = context.epoch
        self.show()

    def show(self) -> None:
        now = time.monotonic()
        if self.context is None or now < self._next_update:
            return
        if now >= self._next_drawing and not self._drawn:
            self._draw()
        self._publish(self.batch_text(self.context), self._time_left(now))

    def close(self, outcome: str | None) -> None:
        self._draw()
        self._publish(outcome or "done", None)

    def say(self, line: str) -> None:
        print(printable(line))

    def _time_left(self, now: float) -> float | None:
        done = self._fraction_done() or 0
        began, before = self._first = self._first or (now, done)
        has_end = self.epochs or self.run.update_limit
        return (now - began) * (1 - done) / (done - before) if has_end and done > before else None

    def _fraction_done(self) -> float | None:
        """Progress of the run, or of this epoch if the run has no planned end. Evaluation counts as an epoch's end."""
        if self.run.update_limit:
            by_epochs = self.run.epoch / self.epochs if self.epochs else 0
            return min(max(max(self.run.updates.values(), default=0) / self.run.update_limit, by_epochs), 1.0)
        context, within = self.context, 0.0
        if context is not None and context.batch and self.total:
            within = context.batch / self.total if context.training or not self.run.trains else 1.0
        if not self.epochs:
            return within if self.total else None
        return min((self.run.epoch + within) / self.epochs, 1.0)

    def _draw(self) -> None:
        if self._can_draw:
            importlib.import_module("matplotlib.figure")  # a one-time cost, which should not count as drawing time
        started = time.monotonic()
        self._draw_curves()
        self._draw_cards()
        self._drawn = True
        self._drawn_at = f"epoch {self._epoch + 1}, step {self.run.axis}"
        self._next_drawing = started + (time.monotonic() - started) / DRAWING_FRACTION

    def _draw_curves(self) -> None:
        if not self._can_draw or not self._history:
            return
        names = [name for name in self._history if not split_layer(name)[1]]
        quantities = list(dict.fromkeys(plots.split_name(name)[1] for name in names))[:MAX_PANELS]
        if len(names) < len(self._history):
            quantities.append(WATCH)
        try:
            self._picture = _picture(plots.figure_of({"": [self._history]}, quantities))
        except Exception as error:
            self._can_draw = False
            warn(f"The live curves could not be drawn, and the run continues: {error!r}")

    def _draw_cards(self) -> None:
        for record in list(filter(cards.can_show, self._history._others.values()))[:MAX_CARDS]:
            if record.name in self._cards and self._cards[record.name][0] is record:
                continue
            try:
                card = cards.card(record)
            except Exception as error:
                card = f"<div>{html_text(f'{record.name} cannot be shown: {error}')}</div>"
            self._cards[record.name] = record, card

    def _publish(self, state: str, seconds_left: float | None) -> None:
        title, rest = self.title(self._epoch), printable(f" · {state} · {clock(self.run.seconds, seconds_left)}")
        pictures = "".join(card for _, card in self._cards.values())
        lag = "" if self._drawn or not (self._picture or pictures) else f"As of {self._drawn_at}:"
        parts = [
            f"<div><b>{title}</b>{html_text(rest)}</div>",
            bar(self._fraction_done()),
            _table(self._history),
            f'<div style="opacity:.7;min-height:1.4em">{lag}</div>',
            self._picture,
            f"<div>{pictures}</div>",
        ]
        text = f"{title}{rest}\n{numbers_line(self.latest)}"
        self._handle = publish(self._handle, f"<div>{''.join(parts)}</div>", text)
        self._next_update = time.monotonic() + UPDATE_SECONDS


def publish(handle: Any, html: str, text: str) -> Any:
    """Show a new display, or update the one that ``handle`` stands for. Returns the handle."""
    from IPython.display import display

    bundle = {"text/html": html, "text/plain": text}
    if handle is None:
        return display(bundle, raw=True, display_id=True)
    handle.update(bundle, raw=True)
    return handle


def _table(history: History) -> str:
    """The last value of each name in each of the latest epochs, and the first learning rate."""
    series = dict([item for item in history._series.items() if not split_layer(item[0])[1]][:MAX_COLUMNS])
    left_out = len(history) - len(series)
    series |= {name: each for name, each in list(history._automatic()._series.items())[:1] if name not in series}
    if not series:
        return ""
    last = max(each["epochs"][-1] for each in series.values())
    epochs = range(max(last + 1 - MAX_EPOCHS, 0), last + 1)
    rows = [[str(epoch + 1), str(epoch), *(_cell(each, epoch) for each in series.values())] for epoch in epochs]
    more = f'<div style="opacity:.7">and {left_out} more in the History</div>' if left_out else ""
    return html_table(["epoch", "index", *series], rows, left=0) + more


def _cell(series: Mapping[str, Any], epoch: int) -> str:
    position = bisect.bisect_right(series["epochs"], epoch) - 1
    return f"{series['values'][position]:.4g}" if position >= 0 and series["epochs"][position] == epoch else ""


def bar(fraction: float | None) -> str:
    if fraction is None:
        return ""
    return (
        '<div style="max-width:610px;margin:4px 0;border-radius:3px;background:rgba(128,128,128,.25)">'
        f'<div style="width:{fraction:.1%};height:6px;border-radius:3px;background:#3b82f6"></div></div>'
    )


def _picture(figure: Any) -> str:
    for axes in figure.axes:
        plots.use_neutral_colours(axes)  # whatever style the user has set
    with warnings.catch_warnings(action="ignore"):  # a glyph that the font lacks would be reported at every drawing
        encoded = base64.b64encode(plots.png(figure, dpi=_DOTS_PER_INCH, transparent=True)).decode()
    width = round(figure.get_figwidth() * _PIXELS_PER_INCH)
    return f'<img alt="Curves of the logged values" width="{width}" src="data:image/png;base64,{encoded}">'
