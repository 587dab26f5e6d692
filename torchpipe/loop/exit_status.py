"""Ending the process by SIGINT after an unhandled Ctrl-C, so that a shell stops its script too.

Python does that, but forgets to once an ``atexit`` handler calls ``eval``. torch registers such a handler with the
first optimizer, and the exit status is then 1.
"""

import atexit
import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_exit_status() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        atexit.register(id, _Reminder())  # Python drops the arguments only when all handlers have run
        raise


class _Reminder:
    def __del__(self) -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
