"""Reading a mapping of Feeds in step."""

from collections.abc import Generator
from typing import Any, Self

from torchpipe.data.maker import Batch
from torchpipe.data.readers.position import Position
from torchpipe.data.readers.reader import Reader
from torchpipe.data.readers.source import Source, State
from torchpipe.data.settings import Settings
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError


class Zipped(Source):
    """Gives mappings with a batch of each member. Members restart until every one of them has reached its end."""

    is_on_device = True  # it moves its batches itself, since reading ahead would take the members past the position

    def __init__(self, settings: Settings, at: Position, members: dict[Any, Reader]) -> None:
        super().__init__(settings, at)
        self.members = members
        self._restarted: set[Any] = set()
        self._step: dict[Any, Batch] = {}  # the batches of the step in the making
        self._before: list[Any] = []  # the members' states before that step

    def identity(self) -> dict[str, Any]:
        return {"kind": "mapping of Feeds", "keys": [str(name) for name in self.members]}

    def _longest(self) -> list[Any]:
        """The members whose end is the end of the pass. Empty where some length is not known."""
        totals = {name: member.source.total() for name, member in self.members.items()}
        steps = {name: self._steps(name, total) for name, total in totals.items() if total is not None}
        return [name for name in steps if steps[name] == max(steps.values())] if len(steps) == len(totals) else []

    def _steps(self, name: Any, total: int) -> int:
        deal = self.members[name].at.deal
        return (total - total % deal.world if deal.drop_last else total) * (self.at.deal.world // deal.world or 1)

    def total(self) -> int | None:
        longest = self._longest()
        return self._steps(longest[0], self.members[longest[0]].source.total() or 0) if longest else None

    def has_next(self) -> bool | None:
        # A process without a last batch must still get to the members' restarts, where all of them meet.
        if self.at.deal.world > 1 or not (longest := self._longest()):
            return None
        return bool(self._step) or self.members[longest[0]].has_next()

    def prepare(self) -> None:
        for member in self.members.values():
            member.source.prepare()

    def connect(self, *, fresh: bool) -> None:
        longest = self._longest()
        for name, member in self.members.items():
            member.at.deal.whole_rounds = name not in longest  # so that it restarts at the same step in all processes
            if fresh:
                member.open()

    def read(self) -> Generator[Batch, None, None]:
        longest, transfer, total = self._longest(), self.settings.transfer, self.total()
        is_alone = self.at.deal.world == 1
        # The longest go last, so nobody must restart for a step that will not happen.
        in_turn = list(self.members) if is_alone else sorted(self.members, key=longest.__contains__)
        while True:
            if not self._step:
                self._before = [member.state_dict() for member in self.members.values()]
                if self.has_next() is False or (not is_alone and total is not None and self.at.offset >= total):
                    return
            for name in in_turn:
                if name not in self._step and not self._fetch(name, longest):
                    self._step.clear()
                    return
            batch = {name: self._step[name][0] for name in self.members}
            size = self._step[next(iter(self.members))][1]
            yield (batch if transfer is None else nested.to_device(batch, transfer.device)), size

    def _fetch(self, name: Any, longest: list[Any]) -> bool:
        member = self.members[name]
        item = next(member.open(), None)
        if item is None:
            if name in longest or self._restarted | {name} == self.members.keys():
                return False
            self._restarted.add(name)
            member.advance()
            if (item := next(member.open(), None)) is None:
                raise PipelineError(f"The data under {name!r} gave no batch.", member.source.why_empty())
        self._step[name] = item
        return True

    def delivered(self) -> None:
        self._step.clear()

    def release(self, *, closing: bool) -> None:
        for member in self.members.values():
            member.release()

    def end_pass(self) -> None:
        self._step.clear()
        self._restarted.clear()
        for member in self.members.values():
            member.advance()

    def why_empty(self) -> str:
        name = next(iter(self._longest() or self.members))
        return f"Under {name!r}: {self.members[name].source.why_empty()}"

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        members = self._before if self._step else [member.state_dict() for member in self.members.values()]
        return {"members": members, "restarted": [name in self._restarted for name in self.members]}, {}

    def check(self, state: State) -> None:
        for member, saved in zip(self.members.values(), state["members"]):
            member.check(saved)

    def load_state_dict(self, state: State) -> None:
        self._step.clear()
        self._restarted = {name for name, restarted in zip(self.members, state["restarted"]) if restarted}
        for member, saved in zip(self.members.values(), state["members"]):
            member.load_state_dict(saved)

    def start_over_from(self, state: State) -> None:
        saved = dict(zip(state["data"].get("keys", ()), state.get("members", ())))
        for name, member in self.members.items():
            if str(name) in saved:
                member.start_over_from(saved[str(name)])

    def follow(self, other: Self) -> None:
        for name, member in self.members.items():
            member.source.follow(other.members[name].source)
