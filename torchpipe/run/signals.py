"""Putting off Ctrl-C and SIGTERM until a clean point."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torchpipe.run.supervisor import Supervisor


@contextlib.contextmanager
def deferred_signals(supervisor: Supervisor) -> Iterator[None]:
    """Note SIGINT and SIGTERM in ``supervisor.signal`` during the block, and act on them when it ends normally.

    Earlier handlers are restored and then called, so one that exits cannot pre-empt the checkpoint.
    """
    earlier: dict[int, Any] = {}
    owner, interrupts, supervisor.signal = os.getpid(), 0, 0

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal interrupts
        if os.getpid() != owner:  # a forked child inherits handlers
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            raise KeyboardInterrupt
        supervisor.signal = max(supervisor.signal, number)
        # The signal may have killed loader workers too, and torch would raise for that in the middle of an update.
        child = getattr(signal, "SIGCHLD", None)
        if child is not None and child not in earlier and callable(signal.getsignal(child)):
            earlier[child] = signal.signal(child, lambda *_: None)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    earlier[number] = signal.signal(number, note)
        yield
    finally:
        for caught, handler in list(earlier.items()):
            signal.signal(caught, handler)
    if supervisor.signal:
        if callable(handler := earlier.get(supervisor.signal)):
            handler(supervisor.signal, None)
        raise KeyboardInterrupt if supervisor.signal == signal.SIGINT else SystemExit(128 + supervisor.signal)
