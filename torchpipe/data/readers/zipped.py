"""Reading a mapping of Feeds in step."""

from collections.abc import Generator
from typing import Any, Self

from torchpipe.data.fetcher import Batch
from torchpipe.data.readers.batch_reader import BatchReader, State
from torchpipe.data.readers.feed_reader import FeedReader
from torchpipe.data.readers.position import Position
from torchpipe.data.settings import Settings
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError


class ZipReader(BatchReader):
    """Gives dicts with one batch of each member. Members restart until every member has reached its end once."""

    is_on_device = True  # it moves its batches itself: a transfer that reads ahead would advance the members
    holds_batches = True

    def __init__(self, settings: Settings, position: Position, members: dict[Any, FeedReader]) -> None:
        super().__init__(settings, position)
        self.members = members
        self._restarted: set[Any] = set()
        self._step: dict[Any, Batch] = {}  # the batches of the step that is not consumed yet
        self._states_before: list[Any] = []  # the members' states before that step

    def identity(self) -> dict[str, Any]:
        return {"kind": "mapping of Feeds", "keys": [str(name) for name in self.members]}

    def _lengths(self) -> dict[Any, int]:
        """Each member's length, in units of this reader's offset. Empty if some member has no length."""
        lengths = {}
        for name, member in self.members.items():
            if (total := member.inner.total()) is None:
                return {}
            sharding = member.position.sharding
            lengths[name] = sharding.kept(total) * (self.position.sharding.world_size // sharding.world_size or 1)
        return lengths

    def _longest(self) -> list[Any]:
        """The members whose end is the end of the pass. Empty if some member has no length."""
        lengths = self._lengths()
        return [name for name in lengths if lengths[name] == max(lengths.values())]

    def total(self) -> int | None:
        return max(self._lengths().values(), default=None)

    def has_next(self) -> bool | None:
        # A rank without a last batch must still restart the members, since a restart is a collective operation.
        if self.position.sharding.world_size > 1 or not (longest := self._longest()):
            return None
        return bool(self._step) or self.members[longest[0]].has_next()

    def prepare(self) -> None:
        for member in self.members.values():
            member.inner.prepare()

    def open(self, *, new_pass: bool) -> None:
        longest = self._longest()
        for name, member in self.members.items():
            member.position.sharding.fills_last_step = name not in longest  # so all ranks restart it at the same step
            if new_pass:
                member.open()

    def read(self) -> Generator[Batch, None, None]:
        longest, transfer, total = self._longest(), self.settings.transfer, self.total()
        is_distributed = self.position.sharding.world_size > 1
        # The longest members are read last, so that no rank restarts a member for a step that will not happen.
        names = sorted(self.members, key=longest.__contains__) if is_distributed else list(self.members)
        while True:
            if not self._step:
                self._states_before = self._member_states()
                if self.has_next() is False or (is_distributed and total is not None and self.position.offset >= total):
                    return
            for name in names:
                if name not in self._step and not self._fetch(name, longest):
                    self._step.clear()
                    return
            batch = {name: self._step[name][0] for name in self.members}
            size = self._step[next(iter(self.members))][1]
            yield (batch if transfer is None else nested.to_device(batch, transfer.device)), size

    def _fetch(self, name: Any, longest: list[Any]) -> bool:
        """Add a member's next batch to the step, restarting the member if needed. False if the pass has ended."""
        member = self.members[name]
        item = next(member.open(), None)
        if item is None:
            if name in longest or self._restarted | {name} == self.members.keys():
                return False
            self._restarted.add(name)
            member.advance()
            if (item := next(member.open(), None)) is None:
                raise PipelineError(f"The data under {name!r} gave no batch.", member.inner.why_empty())
        self._step[name] = item
        return True

    def mark_consumed(self) -> None:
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
        return f"Under {name!r}: {self.members[name].inner.why_empty()}"

    def _member_states(self) -> list[Any]:
        return [member.state_dict() for member in self.members.values()]

    def state_dict(self) -> dict[str, Any]:
        members = self._states_before if self._step else self._member_states()
        return {"members": members, "restarted": [name in self._restarted for name in self.members]}

    def check(self, saved: State) -> None:
        for member, state in zip(self.members.values(), saved["reader"]["members"]):
            member.check(state)

    def load(self, saved: State) -> None:
        self._step.clear()
        self._restarted = {name for name, restarted in zip(self.members, saved["reader"]["restarted"]) if restarted}
        for member, state in zip(self.members.values(), saved["reader"]["members"]):
            member.load_state_dict(state)

    def start_over_from(self, saved: State) -> None:
        states = dict(zip(saved["data"].get("keys", ()), saved["reader"].get("members", ())))
        for name, member in self.members.items():
            if str(name) in states:
                member.start_over_from(states[str(name)])

    def share_with(self, live: Self) -> None:
        for name, member in self.members.items():
            member.inner.share_with(live.members[name].inner)
