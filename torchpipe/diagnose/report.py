"""The result of ``tp.check``, as text and as HTML."""

import dataclasses
import textwrap

from torchpipe.diagnose.findings import Finding
from torchpipe.utils.text import html_table, html_text, printable, text_table


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What :func:`check` returns. Print it to read it.

    Attributes:
        findings: The mistakes, each a :class:`Finding`. It is empty for a correct run.
        shapes: Pairs of an operator and its output's shapes, in running order, after the batch that each Epoch got.
        notes: What could not be checked, and torchpipe's warnings.
        error: The exception that ended the run, with its traceback, or None.
    """

    findings: list[Finding]
    shapes: list[tuple[str, str]]
    notes: list[str]
    error: Exception | None

    def _verdict(self) -> str:
        count = len(self.findings)
        return f"{count} finding{'s' * (count > 1)}" if count else "No findings"

    def __repr__(self) -> str:
        blocks = [f"{self._verdict()}."]
        for number, finding in enumerate(self.findings, 1):
            body = [textwrap.fill(printable(text), 96) for text in (finding.problem, f"Repair: {finding.repair}")]
            heading = printable(f"{number}. {finding.part} [{finding.kind}]")
            blocks.append("\n".join([heading, *(textwrap.indent(text, "   ") for text in body)]))
        blocks += [textwrap.fill(printable(f"Note: {note}"), 99) for note in self.notes]
        return "\n\n".join(
            [*blocks, *([text_table(["operator", "gives"], self.shapes, left=2)] if self.shapes else [])]
        )

    def _repr_html_(self) -> str:
        def card(tint: str, content: str) -> str:
            style = f"margin:6px 0;padding:6px 10px;border-left:3px solid rgb({tint});background:rgba({tint},.1)"
            return f'<div style="{style}">{content}</div>'

        parts = [f"<b>{self._verdict()}</b>"] if self.findings else [card("22,163,110", f"<b>{self._verdict()}</b>")]
        for finding in self.findings:
            kind, part, problem, repair = map(html_text, dataclasses.astuple(finding))
            heading = f'<b>{part}</b> <span style="opacity:.7">[{kind}]</span>'
            parts.append(card("220,68,68", f"{heading}<br>{problem}<br><i>Repair:</i> {repair}"))
        parts += [card("128,128,128", html_text(note)) for note in self.notes]
        if self.shapes:
            table = html_table(["operator", "gives"], self.shapes, left=2)
            parts.append(f"<details{' open' * (not self.findings)}><summary>Shapes</summary>{table}</details>")
        return f"<div>{''.join(parts)}</div>"
