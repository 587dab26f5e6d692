"""Putting off Ctrl-C, SIGTERM and SIGUSR1 until a clean point."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

PATIENCE_SECONDS = 3.0
_REMINDER_SECONDS = 0.25

NOTICES = (signal.SIGUSR1,) if hasattr(signal, "SIGUSR1") else ()
"""What Slurm jobs ask to be sent before their time is up. They count as SIGTERM, unless the user has a handler."""


def unhandled_notices() -> list[signal.Signals]:
    """``signal.getsignal`` would miss a handler that was set in C, as by ``faulthandler.register``."""
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return [notice for notice in NOTICES if handler_of(notice) is None]


class Interrupted(BaseException):
    """Unwinds a pass from a clean point, for the run to checkpoint."""


class Signals:
    """``caught`` is the signal that waits to be acted on, or 0."""

    caught = 0

    def remind(self, frame: FrameType | None) -> None:
        """Called in the main thread, again and again, once a signal has waited for some seconds. It may raise."""

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Note SIGINT, SIGTERM and the notices in ``caught`` during the block, and act on them when it ends normally.

        Earlier handlers are restored and then called, so one that exits cannot pre-empt the checkpoint.
        """
        earlier: dict[int, Any] = {}
        owner = os.getpid()
        interrupts = self.caught = 0
        reminders = _Reminders()

        def note(number: int, frame: FrameType | None) -> None:
            nonlocal interrupts
            if os.getpid() != owner:  # a forked child inherits handlers
                if number == signal.SIGTERM:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
                return
            if number == signal.SIGTERM and reminders.are_sent:
                self.remind(frame)
                return
            interrupts += number == signal.SIGINT
            if interrupts > 1:
                raise KeyboardInterrupt
            self.caught = max(self.caught, number)
            # The signal may have killed loader workers too, and torch would raise for that in the middle of an update.
            child = getattr(signal, "SIGCHLD", None)
            if child is not None and child not in earlier and callable(signal.getsignal(child)):
                earlier[child] = signal.signal(child, lambda *_: None)
            if signal.SIGTERM in earlier and type(self).remind is not Signals.remind:
                reminders.start()

        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        earlier[number] = signal.signal(number, note)
                for notice in unhandled_notices():
                    earlier[notice] = signal.signal(notice, note)
            yield
        finally:
            reminders.stop()
            for caught, handler in list(earlier.items()):
                signal.signal(caught, handler)
        if self.caught:
            if callable(handler := earlier.get(self.caught)):
                handler(self.caught, None)
            raise KeyboardInterrupt if self.caught == signal.SIGINT else SystemExit(128 + self.caught)


class _Reminders:
    """Sends SIGTERM to the main thread, since only a signal wakes it from a blocking call."""

    def __init__(self) -> None:
        self.are_sent = False
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None and hasattr(signal, "pthread_kill"):
            self._thread = threading.Thread(target=self._send, args=(threading.get_ident(),), daemon=True)
            self._thread.start()

    def _send(self, main_thread: int) -> None:
        while not self._is_over.wait(_REMINDER_SECONDS if self.are_sent else PATIENCE_SECONDS):
            self.are_sent = True
            signal.pthread_kill(main_thread, signal.SIGTERM)

    def stop(self) -> None:
        self._is_over.set()
        if self._thread is not None:
            self._thread.join()
