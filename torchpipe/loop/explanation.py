"""Explanation: why an update was not finite or was dropped, as prose and as a picture."""

import dataclasses
import html
from collections.abc import Callable
from typing import Any, Literal

import torch

from torchpipe.core.journal import Journal
from torchpipe.loggers import media
from torchpipe.loop.culprits import GAP, Culprits, find_culprits
from torchpipe.report import cards
from torchpipe.utils.errors import NonFiniteError
from torchpipe.utils.nested import tensors

Cause = Literal["data", "state", "not repeated"]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What :func:`torchpipe.explain` gives. It prints as prose, and shows the sample in a notebook if that is an image.

    Attributes:
        update: The number of the update, from 0. Dropped updates count too.
        samples: The indices, in the data, of the samples at fault: at most eight for each process. None for data
            without indices, such as a stream.
        layer: The dotted name of the layer in which the fault arises: ``""`` for the model's own forward, and None for
            the loss. For a spike, the layer with the largest gradient.
        cause: ``"data"`` if those samples are at fault on earlier weights too, ``"state"`` if they are not, or
            ``"not repeated"``. Where no earlier weights are at hand, it is ``"data"`` if other samples are in order.
    """

    update: int
    samples: list[int] | None
    layer: str | None
    cause: Cause
    text: str = dataclasses.field(repr=False)
    sample: Any = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.text)}</p>{_picture(self.sample)}"


def explain_error(error: NonFiniteError) -> bool:
    """Give the error its explanation. Returns whether the data is at fault, and the weights are in order."""
    if (journal := error.journal) is None or journal.update.scope.trial:
        return False
    error.journal = None
    error.explanation = explanation = explanation_of(journal)
    weights = "they had at the start" if not journal.number else f"after update {journal.number - 1}"
    repair = {
        "data": "Mend the data or the model, or add tp.SkipSpikes().",
        "state": "Lower the learning rate, or add tp.ClipGrad(1.0).",
        "not repeated": "tp.explain(loop) replays the run up to there.",
    }[explanation.cause]
    if explanation.cause != "not repeated" and journal.update.scope.run.is_recoverable:
        repair += " To resume after such a change, pass RunDir(..., allow_changes=True)."
    error.args = (f"{explanation} The weights are those {weights}. {repair}",)
    return explanation.cause == "data"


def explanation_of(
    journal: Journal, is_spike: bool = False, on_earlier_weights: Callable[[], Culprits | None] = lambda: None
) -> Explanation:
    """Search the journal's batches in each process. ``on_earlier_weights`` then repeats that search, if it can."""
    group = journal.update.scope.process_group
    try:
        own, failure = find_culprits(journal, is_spike), ""
    except Exception as error:
        own, failure = None, f" Running its samples again raised {type(error).__name__}: {error}"
    searched = [each for each in group.gather(own) if each is not None]
    if is_spike:
        searched.sort(key=lambda each: -each.norm)

    def is_at_fault(each: Culprits) -> bool:
        return bool(each.rows) and each.norm >= searched[0].norm / GAP if is_spike else each.is_repeated

    at_fault = list(filter(is_at_fault, searched))
    head = f"Update {journal.number} ({journal.describe()}) has a gradient that is "
    head += "far larger than usual." if is_spike else "not finite."
    if not searched:
        indices: list[int] | None = None
        if all(each.indices is not None for each in journal.micro_batches):
            indices = [index for each in journal.micro_batches for index in each.indices_of(range(each.samples))]
        return Explanation(
            journal.number, indices, None, "not repeated", f"{head} Its batch could not be searched.{failure}"
        )
    if not at_fault and not is_spike:
        text = f"{head} It is finite when it is computed again, so suspect the hardware, a kernel or another operator."
        return Explanation(journal.number, [], None, "not repeated", text)
    first, earlier = (at_fault or searched)[0], on_earlier_weights()
    if own is None or not is_at_fault(own):
        is_data = False
    elif earlier is None:
        is_data = bool(own.rows) and any(each.are_some_fine for each in searched)
    else:
        is_data = not set(earlier.rows).isdisjoint(own.rows) if is_spike else earlier.is_repeated
    is_data = any(group.gather(is_data))
    indices = None if first.indices is None else sorted({index for each in at_fault for index in each.indices or ()})
    text = f"{head} {_blame(first, indices, is_data)}"
    return Explanation(journal.number, indices, first.layer, "data" if is_data else "state", text, first.sample)


def _blame(culprits: Culprits, indices: list[int] | None, is_data: bool) -> str:
    detail = f": {culprits.detail}." if culprits.detail else "."
    if not culprits.rows or not (is_data or culprits.are_some_fine):
        return f"No single sample causes it, but the state of the weights{detail}"
    batch, row = culprits.rows[0]
    if indices is None:
        who = f"Row {row} of batch {batch} causes"
    elif len(indices) == 1:
        who = f"Sample {indices[0]} of the data causes"
    else:
        who = f"Samples {', '.join(map(str, indices))} of the data cause"
    return f"{who} it{'' if is_data else ', on these weights only'}{detail}"


def _picture(sample: Any) -> str:
    """The first image in a batch of one sample. Values that are not finite are red."""
    shapes = ((each, each.shape[1:]) for each in tensors(sample) if each.is_floating_point() and each.ndim in (3, 4))
    image = next((each[0] for each, shape in shapes if min(shape[-2:]) >= 4 and shape[:-2] in ((), (1,), (3,))), None)
    if image is None:
        return ""
    image = image.float().expand(3, *image.shape[-2:])
    is_finite = image.isfinite()
    low, high = image[is_finite].aminmax() if is_finite.any() else (0, 1)
    red = torch.tensor([1.0, 0.0, 0.0], device="cpu")[:, None, None]
    pixels = ((image - low) / (high - low + 1e-30)).where(is_finite.all(0), red)
    try:
        return cards.picture(media.to_image(pixels))
    except ModuleNotFoundError as error:
        return f"<p>{html.escape(str(error))}</p>"
