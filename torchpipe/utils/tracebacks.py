"""Tracebacks that show the user's code, without torchpipe's own frames in between."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import ParamSpec, TypeVar

from torchpipe.utils.errors import PipelineError

FULL_TRACEBACK_VARIABLE = "TORCHPIPE_FULL_TRACEBACK"

P = ParamSpec("P")
T = TypeVar("T")

_HIDDEN_MODULES = ("torchpipe.", "torch.nn.modules.container", "torch.nn.modules.module", contextlib.__name__)


def short_traceback(function: Callable[P, T]) -> Callable[P, T]:
    """Decorator that removes torchpipe's frames from tracebacks, unless TORCHPIPE_FULL_TRACEBACK is set."""

    @functools.wraps(function)
    def shortening(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if not os.environ.get(FULL_TRACEBACK_VARIABLE):
                error.__traceback__ = _shortened(error)
            raise

    return shortening


def _shortened(error: BaseException) -> TracebackType | None:
    entries = list(_entries(error.__traceback__))
    # An unexpected error may be a bug in torchpipe, so the frame that raised it stays.
    raised_at = None if isinstance(error, (PipelineError, KeyboardInterrupt, SystemExit)) else entries[-1]
    shortened = None
    for entry in reversed(entries):
        frame = entry.tb_frame
        is_hidden = frame.f_globals.get("__name__", "").startswith(_HIDDEN_MODULES)
        holds_batch = frame.f_code.co_name == "run_batch"  # kept, so that a debugger can inspect the batch
        if not is_hidden or holds_batch or entry is raised_at:
            shortened = TracebackType(shortened, frame, entry.tb_lasti, entry.tb_lineno)
    return shortened


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def in_place_of_traceback(error: BaseException, message: str) -> None:
    """Add ``message`` to the error as a note. IPython shows only the message, without a traceback."""
    error.add_note(message)
    vars(error)["_render_traceback_"] = functools.partial(list, [message])
