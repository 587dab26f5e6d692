"""Calling a tracker from a thread, so that its outages neither hold training up nor lose values."""

import collections
import contextlib
import threading
from typing import Any

from torchpipe.storage.uploads import Job, Uploads
from torchpipe.utils.errors import warn

PATIENCE_SECONDS = 150.0  # MLflow's client sleeps for up to two minutes between its tries
URGENT_SECONDS = 5.0  # torchrun kills a process 30 seconds after a signal


class Outbox:
    """The calls that a tracker has yet to get, in order. Those left at ``close`` wait for the next ``open``."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: collections.deque[Job] = collections.deque()
        self._refusals: list[Exception] = []
        self._uploads = Uploads()
        self._stack = contextlib.ExitStack()
        self._sending: Any = None  # a lock, made late since it cannot be pickled
        self._probe: Job | None = None

    def open(self, probe: Job) -> None:
        """``probe`` is a call that fails only in an outage."""
        self._probe = probe
        self._sending = self._sending or threading.Lock()  # the thread of an earlier run may still hang in a call
        self._stack.enter_context(self._uploads.in_background())

    def add(self, call: Job) -> None:
        self._calls.append(call)
        self._uploads.add(self._name, self._send)

    def report(self) -> None:
        """Warn of an outage, and raise the error of a call that the tracker has refused."""
        self._uploads.report()
        refusals, self._refusals = self._refusals, []
        if refusals:
            raise refusals[0]

    def close(self, is_urgent: bool) -> None:
        """Wait for the calls as long as some get through, or only briefly if that ``is_urgent``."""
        with self._stack:
            left = len(self._calls)
            while not self._uploads.wait(URGENT_SECONDS if is_urgent else PATIENCE_SECONDS):
                if is_urgent or left == (left := len(self._calls)):
                    break
            self._probe = None
        if self._calls:
            warn(
                f"{self._name} has not got the last values of this run. The next run() sends them. With a run folder, "
                "a restart with resume=True sends the numbers among them, even if nothing is left to train."
            )
        self.report()

    def _send(self) -> None:
        with self._sending:
            while self._calls and (probe := self._probe) is not None:
                # A call that fails again, with the tracker up before and after, would block all later ones.
                for _ in range(2):
                    try:
                        self._calls[0]()
                        break
                    except Exception as error:
                        refusal = error
                        probe()
                else:
                    self._refusals.append(refusal)
                self._calls.popleft()
