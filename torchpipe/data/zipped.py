"""Reading a mapping of Feeds in step."""

from collections.abc import Generator, Mapping
from typing import Any

from torchpipe.base import nested
from torchpipe.base.errors import PipelineError
from torchpipe.data.maker import Batch
from torchpipe.data.reader import Reader
from torchpipe.data.settings import Settings


class ZipReader(Reader):
    """Gives mappings with a batch of each member. Members restart until every one of them has reached its end."""

    def __init__(self, settings: Settings, members: dict[Any, Reader], *, training: bool) -> None:
        super().__init__(settings, training=training)
        self._members = members
        self._restarted: set[Any] = set()
        self._step: dict[Any, Batch] = {}  # the batches of the step in the making
        self._before: list[Any] = []  # the members' states before that step

    def _longest(self) -> list[Any]:
        """The members whose end is the end of the pass. Empty where some length is not known."""
        totals = {name: member.total() for name, member in self._members.items()}
        steps = {name: self._steps(name, total) for name, total in totals.items() if total is not None}
        return [name for name in steps if steps[name] == max(steps.values())] if len(steps) == len(totals) else []

    def _steps(self, name: Any, total: int) -> int:
        member = self._members[name]
        return (total - total % member.world if member.drop_last else total) * (self.world // member.world or 1)

    def total(self) -> int | None:
        longest = self._longest()
        return self._steps(longest[0], self._members[longest[0]].total() or 0) if longest else None

    def has_next(self) -> bool | None:
        # A process without a last batch must still get to the members' restarts, where all of them meet.
        if self.done or self.world > 1 or not (longest := self._longest()):
            return False if self.done else None
        return bool(self._step) or self._members[longest[0]].has_next()

    def _identity(self) -> dict[str, Any]:
        return {"kind": "mapping of Feeds", "keys": [str(name) for name in self._members]}

    def _needs_transfer(self) -> bool:
        return False  # reading ahead would move the members past the position

    def prepare(self) -> None:
        for member in self._members.values():
            member.prepare()

    def _connect(self, *, fresh: bool) -> None:
        longest = self._longest()
        for name, member in self._members.items():
            member.whole_rounds = name not in longest  # so that it restarts at the same step in all processes
            if fresh:
                member.open()

    def _load(self) -> Generator[Batch, None, None]:
        longest, transfer, total = self._longest(), self.settings.transfer, self.total()
        in_turn = sorted(self._members, key=longest.__contains__) if self.world > 1 else list(self._members)
        while True:
            if not self._step:
                self._before = [member.state_dict() for member in self._members.values()]
                # The longest go last, so nobody must restart for a step that will not happen.
                ended = self.has_next() is False if self.world == 1 else total is not None and self.offset >= total
                if ended:
                    return
            for name in in_turn:
                if name not in self._step and not self._fetch(name, longest):
                    self._step.clear()
                    return
            batch = {name: self._step[name][0] for name in self._members}
            size = self._step[next(iter(self._members))][1]
            yield (batch if transfer is None else nested.to_device(batch, transfer.device)), size

    def _fetch(self, name: Any, longest: list[Any]) -> bool:
        member = self._members[name]
        item = next(member.open(), None)
        if item is None:
            if name in longest or self._restarted | {name} == self._members.keys():
                return False
            self._restarted.add(name)
            member.advance()
            if (item := next(member.open(), None)) is None:
                raise PipelineError(f"The data under {name!r} gave no batch. {member.why_empty()}")
        self._step[name] = item
        return True

    def _delivered(self) -> None:
        self._step.clear()

    def release(self) -> None:
        super().release()
        for member in self._members.values():
            member.release()

    def advance(self) -> None:
        super().advance()
        self._step.clear()
        self._restarted.clear()
        for member in self._members.values():
            member.advance()

    def why_empty(self) -> str:
        name = next(iter(self._longest() or self._members))
        return f"Under {name!r}: {self._members[name].why_empty()}"

    def state_dict(self) -> dict[str, Any]:
        members = self._before if self._step else [member.state_dict() for member in self._members.values()]
        restarted = [name in self._restarted for name in self._members]
        return {**super().state_dict(), "members": members, "restarted": restarted}

    def check(self, state: Any) -> None:
        super().check(state)
        for member, saved in zip(self._members.values(), state["members"]):
            member.check(saved)

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._step.clear()
        self._restarted = {name for name, restarted in zip(self._members, state["restarted"]) if restarted}
        for member, saved in zip(self._members.values(), state["members"]):
            member.load_state_dict(saved)
