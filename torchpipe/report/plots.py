"""Plotting one or several Histories. Figures are made without pyplot, so none is left open or shown twice."""

import bisect
import functools
import importlib.util
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchpipe.core.metrics_buffer import split_layer
from torchpipe.utils.errors import PipelineError, require, whole_number
from torchpipe.utils.text import printable

COLUMNS = 3
PANEL_INCHES = (3.4, 2.4)
INK = "#868686"  # legible on white and on black
COLOURS = ("#3b82f6", "#ea7c14", "#16a36e", "#d946a0", "#8b5cf6", "#0eaec4", "#dc4444", "#9a9a2a")
_DASHES = ("-", "--", ":", "-.")
_MAX_MARKERS = 30
_MAX_NAMED_LAYERS = 7
_DEPTH_COLOURS = ("#8b5cf6", "#3b82f6", "#16a36e", "#e0b000", "#dc4444")


Curves = Any  # a History, whose file imports this one


class _Curve(NamedTuple):
    run: str
    prefix: str
    layer: str
    epochs: list[int]
    steps: list[int]
    values: list[float]
    deviations: list[float] | None = None


def split_name(name: str) -> tuple[str, str]:
    """Split ``"valid/loss"`` into the Epoch's name and the metric's name."""
    prefix, slash, quantity = name.partition("/")
    return (prefix, quantity) if slash else ("", name)


def figure_of(histories: Mapping[str, Sequence[Curves]], names: Sequence[str], skip: int = 0, log: bool = False) -> Any:
    """A figure with one panel per metric. Several Histories under one name are drawn as their mean, with a band."""
    panels = _panels(histories, names, whole_number("skip", skip, least=0))
    columns = 2 if len(panels) == 4 else min(len(panels), COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(rows, columns)
    curves = [curve for panel in panels.values() for curve in panel]
    runs, prefixes = list(histories), list(dict.fromkeys(curve.prefix for curve in curves))
    for index, (quantity, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        if panel[0].layer:
            _draw_layers(axes, quantity, panel, log)
            continue
        by_step = any(len(set(curve.epochs)) < len(curve.epochs) for curve in panel)
        own_prefixes = [prefix for prefix in prefixes if any(curve.prefix == prefix for curve in panel)]
        for curve in panel:
            colour, dash = prefixes.index(curve.prefix), 0
            if len(runs) > 1:
                colour, dash = runs.index(curve.run), own_prefixes.index(curve.prefix)
            positions = curve.steps if by_step else [epoch + 1 for epoch in curve.epochs]
            if curve.deviations is not None:
                bounds = np.subtract(curve.values, curve.deviations), np.add(curve.values, curve.deviations)
                axes.fill_between(positions, *bounds, color=COLOURS[colour % len(COLOURS)], alpha=0.2, linewidth=0)
            axes.plot(
                positions,
                curve.values,
                label=printable(f"{curve.run} {curve.prefix}".strip()),
                color=COLOURS[colour % len(COLOURS)],
                linestyle=_DASHES[dash % len(_DASHES)],
                linewidth=1.5 if len(curve.values) < 200 else 0.8,
                marker="." if len(curve.values) <= _MAX_MARKERS else "",
            )
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6, min_n_ticks=1)
        if log:
            axes.set_yscale("log")
        style_axes(axes, quantity, "step" if by_step else "epoch")
    return figure


def _draw_layers(axes: Any, quantity: str, panel: list[_Curve], log: bool) -> None:
    """A curve for each layer, coloured by its depth, and a colour bar that names the layers."""
    from matplotlib import cm, colors

    layers = list(dict.fromkeys(curve.layer for curve in panel))
    sources = list(dict.fromkeys((curve.run, curve.prefix) for curve in panel))
    scale = colors.LinearSegmentedColormap.from_list("depth", _DEPTH_COLOURS, max(len(layers), 2))
    for curve in panel:
        axes.plot(
            curve.steps,
            curve.values,
            color=scale(layers.index(curve.layer)),
            linestyle=_DASHES[sources.index((curve.run, curve.prefix)) % len(_DASHES)],
            linewidth=1.2 if len(layers) <= _MAX_NAMED_LAYERS else 0.7,
            marker="." if len(curve.values) == 1 else "",
        )
    for index, source in enumerate(sources if len(sources) > 1 else ()):
        axes.plot([], [], color=INK, linestyle=_DASHES[index % len(_DASHES)], label=printable(" ".join(source).strip()))
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=4, min_n_ticks=1)
    if log or (not quantity.endswith("mean") and any(0 < value < math.inf for each in panel for value in each.values)):
        axes.set_yscale("log", nonpositive="mask")
    style_axes(axes, quantity, "step")
    bar = axes.figure.colorbar(cm.ScalarMappable(colors.Normalize(-0.5, scale.N - 0.5), scale), ax=axes, aspect=30)
    named = sorted({round(tick * (len(layers) - 1) / (_MAX_NAMED_LAYERS - 1)) for tick in range(_MAX_NAMED_LAYERS)})
    labels = [printable(layers[index]) for index in named]
    labels = [label if len(label) <= 18 else f"{label[:6]}…{label[-11:]}" for label in labels]
    bar.set_ticks(named, labels=labels, fontsize=7, color=INK, parse_math=False)
    bar.ax.tick_params(length=0)
    bar.ax.invert_yaxis()
    bar.outline.set_visible(False)


def can_draw() -> bool:
    """Whether matplotlib is installed."""
    return importlib.util.find_spec("matplotlib") is not None


def new_figure(rows: int, columns: int) -> Any:
    size = (PANEL_INCHES[0] * max(columns, 1.4), PANEL_INCHES[1] * rows)
    figure = require("matplotlib.figure", "plot", "Plotting").Figure(figsize=size, layout="constrained")
    # Jupyter can show a figure only after pyplot was used, unless the figure has this method.
    figure._repr_png_ = functools.partial(png, figure)
    return figure


def _panels(histories: Mapping[str, Sequence[Curves]], names: Sequence[str], skip: int) -> dict[str, list[_Curve]]:
    everyone = [history for group in histories.values() for history in group]
    chosen = list(dict.fromkeys(name for history in everyone for name in history))
    logged = list(dict.fromkeys([*chosen, *(name for history in everyone for name in _automatic(history))]))
    if names:
        chosen = []
    for wanted in names:
        found = [name for name in logged if _is_called(name, wanted)]
        if not found:
            raise KeyError(f"No number was logged as {wanted!r}. There are: {', '.join(map(repr, logged)) or 'none'}.")
        chosen += found
    panels: dict[str, list[_Curve]] = {}
    for run, group in histories.items():
        for name in dict.fromkeys(chosen):
            shared, layer = split_layer(name)
            prefix, quantity = split_name(shared)
            holders = [each if name in each else _automatic(each) for each in group]
            curves = [_Curve(run, prefix, layer, *_columns(each, name, skip)) for each in holders if name in each]
            if curves and (curve := curves[0] if len(curves) == 1 else _mean(curves)).epochs:
                panels.setdefault(quantity, []).append(curve)
    if not panels:
        cause = f"skip={skip} leaves out every epoch" if chosen else "no number was logged. Add a tp.Log to the chain"
        raise PipelineError(f"There is nothing to plot: {cause}.")
    return panels


def _is_called(name: str, wanted: str) -> bool:
    """A name may be given without its Epoch's. A layer's may also be cut short, as in ``"watch/grad_norm"``."""
    forms = name, split_name(name)[1]
    return wanted in forms or (bool(split_layer(name)[1]) and any(form.startswith(f"{wanted}/") for form in forms))


def _columns(history: Curves, name: str, skip: int) -> tuple[list[int], list[int], list[float]]:
    epochs = history.epochs(name)
    first = sum(epoch < skip for epoch in epochs)
    return epochs[first:], history.steps(name)[first:], history[name][first:]


def _mean(curves: list[_Curve]) -> _Curve:
    """The mean where all runs have a value. Past the end of one, the mean of the others would jump."""
    # Folds differ in length, so a value is known by its epoch and its place in that epoch, and not by its step.
    places = [
        {(epoch, at - bisect.bisect_left(curve.epochs, epoch)): at for at, epoch in enumerate(curve.epochs)}
        for curve in curves
    ]
    shared = sorted(set(places[0]).intersection(*places))
    steps = np.array([[curve.steps[at[place]] for place in shared] for curve, at in zip(curves, places)])
    values = np.array([[curve.values[at[place]] for place in shared] for curve, at in zip(curves, places)])
    with np.errstate(invalid="ignore"):
        means, deviations = values.mean(0).tolist(), values.std(0, ddof=1).tolist()
    return _Curve(*curves[0][:3], [epoch for epoch, _ in shared], steps.mean(0).tolist(), means, deviations)


def _automatic(history: Curves) -> Any:
    """The curves that were logged automatically, such as learning rates."""
    return getattr(history, "_unasked", None) or ()


def style_axes(axes: Any, title: str, x_label: str) -> None:
    """Add the title, the x label, a grid and a legend. Dollar signs in users' names are not parsed as math."""
    axes.set_title(printable(title), fontsize=10, parse_math=False)
    axes.set_xlabel(x_label, fontsize=9)
    axes.tick_params(labelsize=8, which="both")
    axes.grid(color="#808080", alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    if named := [line for line in axes.lines if not line.get_label().startswith("_child")]:
        legend = axes.legend(named, ["-"] * len(named), fontsize=8, frameon=False)
        for text, line in zip(legend.get_texts(), named):
            text.set(text=line.get_label(), parse_math=False)  # `legend` itself would drop a label such as "_best"
    is_styled = require("matplotlib", "plot", "Plotting").rcParams["text.color"] != "black"
    if not is_styled:
        use_neutral_colours(axes)


def use_neutral_colours(axes: Any) -> None:
    """Use grey on a transparent background, which is legible in both light and dark notebooks."""
    axes.figure.set_facecolor("none")
    axes.set_facecolor("none")
    axes.tick_params(colors=INK, which="both")
    legend = [] if axes.get_legend() is None else axes.get_legend().get_texts()
    for part in (axes.title, axes.xaxis.label, axes.yaxis.offsetText, *axes.spines.values(), *legend):
        part.set_color(INK)


def png(figure: Any, **options: Any) -> bytes:
    """The figure as a PNG file."""
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", **options)
    return encoded.getvalue()
