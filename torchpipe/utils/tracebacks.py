"""Tracebacks that show the user's code, without the engine's frames in between."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import ParamSpec, TypeVar

from torchpipe.utils.errors import PipelineError

FULL = "TORCHPIPE_FULL_TRACEBACK"

P = ParamSpec("P")
T = TypeVar("T")

_PLUMBING = ("torchpipe.", "torch.nn.modules.container", "torch.nn.modules.module", contextlib.__name__)


def short_traceback(function: Callable[P, T]) -> Callable[P, T]:
    """For the functions that run a user's chain."""

    @functools.wraps(function)
    def shortening(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if not os.environ.get(FULL):
                error.__traceback__ = _shortened(error)
            raise

    return shortening


def _shortened(error: BaseException) -> TracebackType | None:
    entries = list(_entries(error.__traceback__))
    # An error that we did not mean to raise may be our fault, so its line stays.
    raised_at = None if isinstance(error, (PipelineError, KeyboardInterrupt, SystemExit)) else entries[-1]
    shortened = None
    for entry in reversed(entries):
        frame = entry.tb_frame
        is_plumbing = frame.f_globals.get("__name__", "").startswith(_PLUMBING)
        holds_batch = frame.f_code.co_name == "run_batch"  # for a debugger
        if not is_plumbing or holds_batch or entry is raised_at:
            shortened = TracebackType(shortened, frame, entry.tb_lasti, entry.tb_lineno)
    return shortened


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def in_place_of_traceback(error: BaseException, message: str) -> None:
    """Add a note. IPython shows it alone."""
    error.add_note(message)
    vars(error)["_render_traceback_"] = functools.partial(list, [message])
