"""Reading one pass after another, and saving the position."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torchpipe.data import held
from torchpipe.data.collate import copied
from torchpipe.data.maker import Batch
from torchpipe.data.readers.source import Source, State
from torchpipe.data.seeding import BATCH_KEYS, GLOBALS, NONE, Generators, mix, seeding
from torchpipe.distributed import ranks
from torchpipe.utils.errors import CheckpointError

# Format 2 is format 1 with the key "more". A position that has nothing to put there is written as format 1.
FORMAT = 2


class Reader:
    """Takes a Source's batches to the device and through ``batch_transform``, and counts those that are consumed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.settings = source.settings
        self.at = source.at
        self._flow: Generator[Batch, None, None] | None = None
        # The state of the dataset and the transforms before each batch that is loaded and not consumed.
        self._before: collections.deque[list[Any]] = collections.deque()

    def __len__(self) -> int:
        if (total := self.source.total()) is None:
            raise TypeError("This Feed's source has no length. Give its Epoch batches= to set the length of a pass.")
        return -(-self.at.deal.dealt(total) // self.at.deal.world)

    def has_next(self) -> bool | None:
        return False if self.at.done else self.source.has_next()

    def open(self) -> Iterator[Batch]:
        """The rest of the pass in progress, or else all of the next."""
        self.source.prepare()
        if self.at.number is None:
            self._begin()
        elif self.at.done:
            return iter(())
        else:
            if self._flow is None:
                self.source.connect(fresh=False)
            if self.at.tell(self.source.listeners()):
                self.pause()  # what was read ahead may have seen another reader's epoch
        if self._flow is None:
            self._flow = self._run()
            if self.at.aside and (parts := self._held()):
                self._flow = held.unseen(self._flow, Generators(parts.values()))
        return self._flow

    def rest(self) -> Iterator[Batch]:
        """Like ``open``, but a ``pause`` or ``release`` does not make the iterator end early."""
        first = self.open()
        number = self.at.number

        def flows() -> Iterator[Iterator[Batch]]:
            yield first
            while self.at.number == number and not self.at.done:
                yield self.open()

        return itertools.chain.from_iterable(flows())

    def _begin(self) -> None:
        at = self.at
        if at.passes.seed is None and (self.settings.batch_transform is not None or self.source.needs_seed()):
            at.passes.seed = at.deal.share(self.settings.draw_seed())
        at.number = at.passes.count
        at.told = None
        try:
            self.source.connect(fresh=True)
        except BaseException:
            at.leave_pass()
            raise
        at.passes.count += 1
        at.has_begun = True

    def _run(self) -> Generator[Batch, None, None]:
        at, settings, source = self.at, self.settings, self.source
        step = source.unit * at.deal.world
        loading = self._rewindable()
        transforming = held.rewindable(held.parts(batch_transform=settings.batch_transform))
        before = self._before
        try:
            with contextlib.ExitStack() as stack:
                batches = stack.enter_context(contextlib.closing(source.read()))
                if loading.members:
                    batches = held.marked(batches, loading, before)
                if settings.transfer is not None and not source.is_on_device:
                    batches = stack.enter_context(contextlib.closing(settings.transfer(batches)))
                for item in batches:
                    if settings.batch_transform is not None:
                        item = self._transformed(item[0], transforming), item[1]
                    if before:
                        before.popleft()
                    source.delivered()
                    at.offset += step
                    yield item
            at.done = True
        except Exception:
            self._flow = None
            self.release()
            raise
        finally:
            self._flow = None
            if before:
                loading.set(before[0])
                before.clear()

    def _transformed(self, batch: Any, transforming: Generators) -> Any:
        settings = self.settings
        assert settings.batch_transform is not None
        # Only a batch that was stacked here is certain to share no memory with the source.
        if not settings.holds_samples or settings.collate is not None:
            batch = copied(batch)
        before = transforming.get()
        try:
            with seeding(GLOBALS, settings.transfer.device if settings.transfer else None) as seed:
                seed(mix(self.at.key, BATCH_KEYS), self.at.offset + self.at.deal.rank * self.source.unit)
                return settings.batch_transform(batch)
        except BaseException:
            transforming.set(before)
            raise

    def pause(self) -> None:
        """Drop what was read ahead. Workers stay for the next ``open``."""
        flow, self._flow = self._flow, None
        if flow is not None:
            flow.close()

    def release(self, *, closing: bool = False) -> None:
        """Stop workers and threads, and keep the position."""
        self.pause()
        self.source.release(closing=closing)
        self.settings.close()

    def advance(self) -> None:
        """End or abandon the pass in progress."""
        self.pause()
        self.source.end_pass()
        self.at.leave_pass()

    def _held(self) -> dict[str, Any]:
        return self.settings.loading_parts() | held.parts(batch_transform=self.settings.batch_transform)

    def _rewindable(self) -> Generators:
        """The parts whose state after each batch must be kept. Workers change none."""
        if self.at.aside or self.settings.workers:
            return NONE
        return held.rewindable(self.settings.loading_parts())

    def state_dict(self) -> dict[str, Any]:
        at = self.at
        stored = self.source.stored()
        states = stored.get()
        own, more = self.source.state_dict()
        with self._rewindable().borrowed(self._before[0]) if self._before else contextlib.nullcontext():
            parts = held.states(self._held())
        more = {"order": states[stored.random :], "parts": parts, **more}
        state = {
            "format": 1,
            "data": self.source.identity(),
            "processes": ranks.world_size(),
            "seed": at.passes.seed,
            "passes": at.passes.count,
            "pass": at.number,
            "offset": at.offset,
            "done": at.done,
            "start": at.start,
            "generators": states[: stored.random],
            **own,
        }
        more = {name: value for name, value in more.items() if value}
        return {**state, "format": FORMAT, "more": more} if more else state

    def check(self, state: Any) -> None:
        """Raise a CheckpointError unless ``state`` can be loaded."""
        _check_format(state)
        regrouped = self.at.deal.sharded and state["processes"] != ranks.world_size()
        if state["passes"] and state["data"]["kind"] == self.source.identity()["kind"]:
            # Data may grow with its epoch, or with its state.
            self.at.tell(self.source.listeners(), state["passes"] - 1 if state["pass"] is None else state["pass"])
        identity = self.source.identity()
        if identity != state["data"] and "more" in state:
            with Generators([*self.source.stored().members, *self._held().values()]).borrowed():
                self._load_parts(state)
                identity = self.source.identity()
        for name, own in identity.items():
            saved = state["data"].get(name)
            if saved != own and not (regrouped and name == "length"):
                raise CheckpointError(
                    f"The saved position is from different data: its {name} is {saved!r}, and this data's is {own!r}.",
                    "Use the same data, or start a new run and take only the weights with tp.load_checkpoint.",
                )
        if len(state["generators"]) != self.source.stored().random:
            raise CheckpointError(
                f"The saved position is from data with {len(state['generators'])} random generators of its own, and "
                f"this has {self.source.stored().random}.",
                "Build the loader or sampler as it was.",
            )
        if regrouped and (state["offset"] or (state.get("source") is not None and self.at.training)):
            raise CheckpointError(
                f"This data is split among processes by your own code, and was saved part-way by {state['processes']}. "
                f"What they consumed cannot be shared out among {ranks.world_size()}.",
                f"Resume with {state['processes']}.",
            )
        self.source.check(state)

    def load_state_dict(self, state: State) -> None:
        self.check(state)
        self.pause()
        self.source.load_state_dict(state)
        at = self.at
        at.passes.seed = state["seed"]
        at.passes.count = state["passes"]
        at.number = state["pass"]
        at.offset = state["offset"]
        at.done = state["done"]
        at.start = state["start"]
        at.has_begun = state["passes"] > 0
        at.regrouped = at.number is not None and state["processes"] != ranks.world_size()
        if not at.aside:
            self._load_parts(state)

    def _load_parts(self, state: State) -> None:
        more = state.get("more", {})
        stored = self.source.stored()
        if self.at.training and len(state["generators"]) == stored.random:
            stored.set([*state["generators"], *more.get("order", ())])
        held.load(self._held(), more.get("parts", {}))

    def start_over_from(self, state: Any) -> None:
        """Take the seed and the count of passes from a position that does not fit, and begin its pass again."""
        _check_format(state)
        self.advance()
        self.source.start_over_from(state)
        self.at.passes.seed = state["seed"]
        self.at.passes.count = state["passes"] if state["pass"] is None else state["pass"]
        # Other data may have no use for the state of its forerunner. Generators fit anywhere.
        saved = state.get("more", {}).get("parts", {})
        held.load(held.parts(batch_transform=self.settings.batch_transform), saved)
        held.load(held.generators_among(self._held()), saved)
        if self.at.training and len(state["generators"]) == self.source.stored().random:
            self.source.stored().set(state["generators"])


def _check_format(state: Any) -> None:
    if isinstance(state, Mapping) and state.get("format", 0) > FORMAT:
        raise CheckpointError("This data position was saved by a newer torchpipe.", "Upgrade to load it.")
    if not isinstance(state, Mapping) or "data" not in state or state.get("format") != (2 if "more" in state else 1):
        raise CheckpointError("This is not the state of a Feed.", "Give what its state_dict() returned.")
