"""Deferring Ctrl-C, SIGTERM and SIGUSR1 until a step boundary, where the run can be checkpointed."""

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

PREEMPTION_SIGNALS = (signal.SIGUSR1,) if hasattr(signal, "SIGUSR1") else ()
"""The signals that warn a Slurm job of its time limit. They count as SIGTERM, unless the user has set a handler."""


def unhandled_preemption_signals() -> list[signal.Signals]:
    """Those without a handler. ``signal.getsignal`` would miss a handler set in C, as by ``faulthandler``."""
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return [notice for notice in PREEMPTION_SIGNALS if handler_of(notice) is None]


class Interrupted(BaseException):
    """Raised at a step boundary after a signal, to leave the epoch so that the run can be checkpointed."""


class Signals:
    """Defers signals. ``caught`` is the number of the pending signal, or 0."""

    caught = 0

    def remind(self, frame: FrameType | None) -> None:
        """Called repeatedly in the main thread once a signal has been pending for some seconds. Overrides may raise."""

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Record SIGINT, SIGTERM or SIGUSR1 in ``caught``, and act on the signal when the block ends normally.

        A second Ctrl-C raises at once. Earlier handlers run only at the end, so they cannot prevent a checkpoint.
        """
        earlier: dict[int, Any] = {}
        owner = os.getpid()
        interrupts = self.caught = 0
        reminders = _Reminders()

        def handle(number: int, frame: FrameType | None) -> None:
            nonlocal interrupts
            if os.getpid() != owner:  # a forked child inherits handlers
                if number == signal.SIGTERM:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
                return
            if number == signal.SIGTERM and reminders.has_begun:
                self.remind(frame)
                return
            interrupts += number == signal.SIGINT
            if interrupts > 1:
                raise KeyboardInterrupt
            self.caught = max(self.caught, number)
            # The signal may have killed DataLoader workers too, and torch would then raise in the middle of an update.
            child = getattr(signal, "SIGCHLD", None)
            if child is not None and child not in earlier and callable(signal.getsignal(child)):
                earlier[child] = signal.signal(child, lambda *_: None)
            if signal.SIGTERM in earlier and type(self).remind is not Signals.remind:
                reminders.start()

        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        earlier[number] = signal.signal(number, handle)
                for notice in unhandled_preemption_signals():
                    earlier[notice] = signal.signal(notice, handle)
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
    """Sends SIGTERM to the main thread repeatedly, since only a signal wakes it from a blocking call."""

    def __init__(self) -> None:
        self.has_begun = False
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None and hasattr(signal, "pthread_kill"):
            self._thread = threading.Thread(target=self._send, args=(threading.get_ident(),), daemon=True)
            self._thread.start()

    def _send(self, main_thread: int) -> None:
        while not self._is_over.wait(_REMINDER_SECONDS if self.has_begun else PATIENCE_SECONDS):
            self.has_begun = True
            signal.pthread_kill(main_thread, signal.SIGTERM)

    def stop(self) -> None:
        self._is_over.set()
        if self._thread is not None:
            self._thread.join()
