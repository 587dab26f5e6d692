"""Logged images, matrices and texts as HTML cards, for the notebook display."""

import base64
import io
from typing import Any

import torch

from torchpipe.core.metrics_buffer import Record
from torchpipe.loggers.media import PREPARE
from torchpipe.utils.errors import require
from torchpipe.utils.text import html_text

MAX_TEXT_LENGTH = 2000
MAX_TABLE_SIZE = 20  # rows or columns; a larger matrix is a picture
_WIDTHS = 160, 420  # the minimum and maximum width of a picture, in pixels


def can_show(record: Record) -> bool:
    return record.kind in ("image", "figure", "text") or (record.kind == "histogram" and _is_table(record.value))


def _is_table(value: Any) -> bool:
    """A matrix, or a short row such as Worst gives."""
    shape = list(getattr(value, "shape", ()))
    return 0 not in shape and (len(shape) == 2 or (len(shape) == 1 and shape[0] <= MAX_TABLE_SIZE))


def card(record: Record) -> str:
    """The HTML for one logged value, with its name and epoch as the title."""
    if record.kind == "text":
        content = _text(PREPARE["text"](record.value))
    elif record.kind == "histogram" and max(record.value.shape) <= MAX_TABLE_SIZE:
        content = _matrix(torch.atleast_2d(torch.as_tensor(record.value).cpu().double()))
    else:
        content = picture(PREPARE["figure" if record.kind == "figure" else "image"](record.value))
    title = f'<div style="opacity:.7">{html_text(record.name)}, epoch {record.epoch + 1}</div>'
    return f'<div style="display:inline-block;vertical-align:top;margin:4px 16px 4px 0">{title}{content}</div>'


def _text(text: str) -> str:
    shown = text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
    return f'<div style="white-space:pre-wrap;max-width:610px">{html_text(shown)}</div>'


def _matrix(values: torch.Tensor) -> str:
    sizes = values.nan_to_num(0, 0, 0).abs()
    fractions = sizes / (sizes.max() or 1)

    def cell(value: float, fraction: float) -> str:
        text = f"{value:.0f}" if value.is_integer() else f"{value:.2g}"
        return (
            f'<td style="padding:1px 5px;text-align:right;background:rgba(59,130,246,{0.6 * fraction:.2f})">{text}</td>'
        )

    def label(index: int | str) -> str:
        return f'<th style="padding:1px 5px;text-align:right;font-weight:normal;opacity:.6">{index}</th>'

    rows = [label("") + "".join(map(label, range(values.shape[1])))]
    for index, pair in enumerate(zip(values.tolist(), fractions.tolist())):
        rows.append(label(index if len(values) > 1 else "") + "".join(map(cell, *pair)))
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return f'<table style="margin:0;color:inherit">{body}</table>'


def picture(pixels: torch.Tensor) -> str:
    encoded = io.BytesIO()
    image = require("PIL.Image", "images", "Showing a logged image").fromarray(pixels.permute(1, 2, 0).numpy())
    width = min(max(image.width, _WIDTHS[0]), _WIDTHS[1])
    image.thumbnail((2 * _WIDTHS[1],) * 2)  # keeps the saved notebook small
    image.save(encoded, "png")
    style = "image-rendering:pixelated" if image.width < width else ""
    source = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<img alt="The logged image" width="{width}" style="{style}" src="{source}">'
