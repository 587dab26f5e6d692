"""Converting logged texts, tensors, figures and audio to the formats that the methods of Logger take."""

import io
import math
import sys
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.utils.errors import require
from torchpipe.utils.text import are_strings

DEFAULT_SAMPLE_RATE = 44_100
_CHANNELS = (1, 3, 4)
_BINS = 64


def _on_cpu(value: Any) -> Tensor:
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def to_text(value: Any) -> str:
    """``value`` as text. A list of strings is joined by empty lines, which TensorBoard's Markdown preserves."""
    return "\n\n".join(value) if are_strings(value) else str(value)


def to_histogram(value: Any) -> Tensor | None:
    flat = _on_cpu(value).flatten().double()
    finite = flat[flat.isfinite()]
    return finite if len(finite) else None


def bin_edges(values: Tensor) -> Any:
    """Even bins over finite values of any size. NumPy's own overflow, or are too narrow for large values."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        margin = max(0.5, math.ulp(low))
        low, high = max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)
    inner = 2 * np.linspace(low / 2, high / 2, _BINS + 1)[1:-1]
    return np.unique([low, *inner, high])


def to_image(value: Any) -> Tensor:
    """An image as uint8 RGB. A batch or list becomes a grid. Floats are rescaled if any lie outside 0 to 1."""
    if isinstance(value, (list, tuple)):
        images = [_on_cpu(image) for image in value]
    else:
        whole = _on_cpu(value)
        is_batch = whole.ndim == 4 or (whole.ndim == 3 and not {whole.shape[0], whole.shape[2]} & {*_CHANNELS})
        images = list(whole) if is_batch else [whole]
    tiles = [_rgb(image).float().nan_to_num(0, 0, 0) for image in images]
    if images[0].dtype != torch.uint8:
        low, high = min(0.0, *(float(t.min()) for t in tiles)), max(1.0, *(float(t.max()) for t in tiles))
        tiles = [(tile - low) * (255 / (high - low)) for tile in tiles]
    gap = len(tiles) > 1
    height, width = (max(tile.shape[axis] for tile in tiles) + gap for axis in (1, 2))
    columns = math.ceil(math.sqrt(len(tiles)))
    grid = torch.zeros(3, math.ceil(len(tiles) / columns) * height - gap, columns * width - gap)
    for index, tile in enumerate(tiles):
        top, left = index // columns * height, index % columns * width
        grid[:, top : top + tile.shape[1], left : left + tile.shape[2]] = tile
    return grid.round().to(torch.uint8)


def _rgb(image: Tensor) -> Tensor:
    if image.ndim == 2:
        image = image[None]
    elif image.ndim == 3 and image.shape[0] not in _CHANNELS:
        image = image.permute(2, 0, 1)
    if image.ndim != 3 or image.shape[0] not in _CHANNELS:
        raise ValueError(f"An image has shape (H, W) or (C, H, W) with 1, 3 or 4 channels, not {tuple(image.shape)}.")
    return image[:3].expand(3, -1, -1)


def render_figure(figure: Any) -> Tensor:
    """Render a matplotlib figure as a uint8 RGB image."""
    own_canvas = figure.canvas
    canvas = require("matplotlib.backends.backend_agg", "plot", "Logging a figure").FigureCanvasAgg(figure)
    try:
        canvas.draw()
        return _rgb(_on_cpu(canvas.buffer_rgba()).permute(2, 0, 1))
    finally:
        figure.set_canvas(own_canvas)


def to_audio(value: Any) -> tuple[Tensor, int]:
    """Samples, or ``(samples, sample rate)``, as mono samples between -1 and 1 with their sample rate."""
    samples, rate = value if isinstance(value, tuple) else (value, DEFAULT_SAMPLE_RATE)
    mono = _on_cpu(samples).float().squeeze()
    if mono.ndim == 2:
        mono = mono.mean(0 if mono.shape[0] < mono.shape[1] else 1)
    if mono.ndim != 1:
        raise ValueError(f"A sound has shape (samples,) or (channels, samples), not {tuple(mono.shape)}.")
    return mono.nan_to_num().clamp(-1, 1), int(rate)


def wav(samples: Tensor, rate: int) -> bytes:
    """Mono samples as a 16-bit WAV file."""
    encoded = io.BytesIO()
    with wave.open(encoded, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples.numpy() * 32767).astype("<i2").tobytes())
    return encoded.getvalue()


PREPARE: dict[str | None, Callable[[Any], Any]] = {
    "scalar": float,
    "text": to_text,
    "histogram": to_histogram,
    "image": to_image,
    "figure": render_figure,
    "audio": to_audio,
}
