"""Escaping users' text for a terminal or HTML, and small tables whose first ``left`` columns are left-aligned."""

from collections.abc import Sequence
from html import escape


def are_strings(value: object) -> bool:
    """Whether ``value`` is a non-empty list or tuple of strings."""
    return isinstance(value, (list, tuple)) and bool(value) and all(isinstance(item, str) for item in value)


def printable(text: str) -> str:
    """``text`` on one line, with no control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line)).rstrip()
        for line in lines
    )


def html_text(text: str) -> str:
    """``text`` as HTML. Dollar signs are wrapped in tags, or Jupyter would render the text between them as math."""
    return escape(text).replace("$", "<span>$</span>")


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("left;white-space:pre-wrap" if i < left else "right" for i in range(len(row)))
        cells = (f'<{tag} style="padding:2px 8px;text-align:{s}">{html_text(c)}</{tag}>' for s, c in zip(sides, row))
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<table style="margin:4px 0;color:inherit"><thead>{line("th", header)}</thead><tbody>{body}</tbody></table>'
