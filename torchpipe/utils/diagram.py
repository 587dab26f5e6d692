"""Drawing chains of operators as a text tree and as an HTML diagram.

Styles are inline and colours translucent, so the HTML needs no script and suits any theme.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchpipe.utils.text import html_text

_TINTS = {"batch": "59,130,246", "update": "234,124,20", "pass": "22,163,110", "run": "139,92,246", None: "128,128,128"}
_LINE = "1.5px solid rgba(128,128,128,.7)"
_FONT = "font:12px/16px ui-monospace,Menlo,Consolas,monospace;text-align:left"
_ROW = "display:flex;align-items:flex-start"
_MIDDLE = 14  # from the top of a row to the middle of its first line, where wires run
_WIRE = f'<div style="flex:none;width:10px;height:{_MIDDLE}px;border-bottom:{_LINE}"></div>'
_JOINT = '<div style="flex:none;padding:6px 2px 0;opacity:.7">{}</div>'


class Box(NamedTuple):
    """One operator in a drawing.

    Attributes:
        frequency: How often the operator runs, in words.
        unit: ``"batch"``, ``"update"``, ``"pass"`` or ``"run"``, which chooses the colour.
        rare: Whether the operator runs only sometimes. Its outline is then dashed.
        is_frame: Whether the operator is drawn around its only branch, as an Epoch is.
    """

    label: str
    frequency: str = ""
    unit: str | None = None
    rare: bool = False
    branches: "tuple[list[Box], ...]" = ()
    is_frame: bool = False


def text_tree(chains: Iterable[list[Box]], title: str | None = None) -> str:
    """One operator per line, in running order, with its frequency. Several chains are branches of ``title``."""
    roots = [box for chain in chains for box in chain] if title is None else [Box(title, branches=tuple(chains))]
    rows = list(_rows(roots, "", ""))
    width = max((len(text) for text, frequency in rows if frequency), default=0)
    return "\n".join(f"{text:<{width}}  {frequency}".rstrip() for text, frequency in rows)


def _rows(chain: list[Box], first: str, rest: str) -> Iterator[tuple[str, str]]:
    for index, box in enumerate(chain):
        yield (rest if index else first) + box.label, "" if box.branches else box.frequency
        for number, branch in enumerate(box.branches, 1):
            hook, line = ("└─ ", "   ") if number == len(box.branches) else ("├─ ", "│  ")
            yield from _rows(branch, rest + hook, rest + line)


def diagram(chains: Iterable[list[Box]], title: str | None = None) -> str:
    """Chains one below the other, each from left to right, with a key to the colours."""
    chains = list(chains)
    used = {box.unit for chain in chains for box in _all_boxes(chain) if box.frequency and not box.branches}
    key = "".join(_label_html(f"per {unit}", unit, "margin-right:6px") for unit in _TINTS if unit in used)
    heading = "" if title is None else f'<b style="margin:6px 14px 0 0">{html_text(title)}</b>'
    return (
        f'<div style="{_FONT};overflow-x:auto;padding:2px 0"><div style="{_ROW};margin-bottom:4px">{heading}'
        f'<div style="{_ROW};font-size:10px">{key}</div></div>{"".join(map(_chain_html, chains))}</div>'
    )


def _all_boxes(chain: list[Box]) -> Iterator[Box]:
    for box in chain:
        yield box
        for branch in box.branches:
            yield from _all_boxes(branch)


def _label_html(text: str, unit: str | None, more: str = "", hint: str = "") -> str:
    tint = _TINTS[unit]
    # The outline shape also shows the unit, for readers who cannot tell the colours apart.
    outline = {"update": "border-radius:0", "pass": "border-radius:11px"}.get(unit or "", "border-radius:4px")
    style = f"margin:3px 0;padding:2px 7px;border:1px solid rgb({tint});background:rgba({tint},.16);{outline};{more}"
    return f'<div{hint and f" title={hint!r}"} style="{style}">{html_text(text)}</div>'


def _operator_html(box: Box) -> str:
    if box.branches:
        return _label_html(box.label, None)
    return _label_html(box.label, box.unit, "border-style:dashed" * box.rare, box.frequency)


def _chain_html(chain: list[Box]) -> str:
    """A row that wraps. What follows an operator with branches starts a new row, so as not to seem part of one."""
    parts = []
    for index, box in enumerate(chain):
        follows_branches = index > 0 and bool(chain[index - 1].branches)
        joint = _JOINT.format("&#8627;" if follows_branches else "&#8594;") if index else ""
        if follows_branches:
            parts.append('<div style="width:100%"></div>')
        body = _frame_html(box) if box.is_frame else _operator_html(box) + _branches_html(box.branches)
        parts.append(f'<div style="{_ROW}{";width:100%" * box.is_frame}">{joint}{body}</div>')
    return f'<div style="{_ROW};flex-wrap:wrap">{"".join(parts)}</div>'


def _frame_html(box: Box) -> str:
    return (
        f'<div style="flex:1;margin:3px 0;padding:5px 9px;border:{_LINE};border-radius:7px">'
        f'<div style="margin-bottom:3px;opacity:.8">{html_text(box.label)}</div>{_chain_html(box.branches[0])}</div>'
    )


def _branches_html(branches: tuple[list[Box], ...]) -> str:
    rows = []
    for number, branch in enumerate(branches):
        # Each row draws its own part of the vertical line: above its wire, and below it.
        above, below = (f";border-left:{_LINE}" * drawn for drawn in (number > 0, number < len(branches) - 1))
        rows.append(
            f'<div style="display:flex"><div style="flex:none;width:10px;display:flex;flex-direction:column">'
            f'<div style="height:{_MIDDLE}px;border-bottom:{_LINE}{above}"></div><div style="flex:1{below}"></div>'
            f"</div>{_chain_html(branch)}</div>"
        )
    return f"{_WIRE}<div>{''.join(rows)}</div>" if rows else ""
