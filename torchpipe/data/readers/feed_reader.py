"""Reading a Feed pass after pass, and saving the position of the consumed batches."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torchpipe.data import held_state
from torchpipe.data.fetcher import Batch
from torchpipe.data.readers.batch_reader import BatchReader, State
from torchpipe.data.seeding import BATCH_KEYS, GLOBAL_RNGS, NO_RNGS, StateGroup, derive_key, seed_scope
from torchpipe.upgrade.data_positions import upgrade_position
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.nested import copied

FORMAT = 3


class FeedReader:
    """Takes a BatchReader's batches to the device and through ``batch_transform``, and counts the consumed ones."""

    def __init__(self, inner: BatchReader) -> None:
        self.inner = inner
        self.settings = inner.settings
        self.position = inner.position
        self._batches: Generator[Batch, None, None] | None = None
        self._loaders = self.settings.loading_objects()
        # The state of the dataset and the transforms before each batch that is loaded but not yet consumed.
        self._states_before: collections.deque[list[Any]] = collections.deque()

    @functools.cached_property
    def _loading(self) -> held_state.LoadingState:
        return held_state.LoadingState(**self._loaders)

    @functools.cached_property
    def _transforming(self) -> held_state.LoadingState:
        return held_state.LoadingState(batch_transform=self.settings.batch_transform)

    def __len__(self) -> int:
        if (total := self.inner.total()) is None:
            raise TypeError("This Feed's source has no length. Give its Epoch batches= to set the length of a pass.")
        sharding = self.position.sharding
        return -(-sharding.kept(total) // sharding.world_size)

    def has_next(self) -> bool | None:
        return False if self.position.done else self.inner.has_next()

    def open(self) -> Iterator[Batch]:
        """Return the rest of the pass in progress, or else begin the next pass."""
        self.inner.prepare()
        if self.position.number is None:
            self._begin_pass()
        elif self.position.done:
            return iter(())
        else:
            if self._batches is None:
                self.inner.open(new_pass=False)
            if self.position.announce_epoch(self.inner.epoch_targets()):
                self.pause()  # the batches that were read ahead may have seen another reader's epoch
        if self._batches is None:
            self._batches = self._run()
            if self.position.purpose.is_detached and (parts := self._stateful_parts()):
                self._batches = held_state.with_private_state(self._batches, StateGroup(parts.values()))
        return self._batches

    def rest(self) -> Iterator[Batch]:
        """Like ``open``, but ``pause`` and ``release`` do not end the iterator early."""
        first = self.open()
        number = self.position.number

        def reopened() -> Iterator[Iterator[Batch]]:
            yield first
            while self.position.number == number and not self.position.done:
                yield self.open()

        return itertools.chain.from_iterable(reopened())

    def _begin_pass(self) -> None:
        position, passes = self.position, self.position.passes
        if passes.seed is None and (self.settings.batch_transform is not None or self.inner.needs_seed()):
            passes.seed = position.sharding.broadcast(self.settings.draw_seed())
        position.number = passes.count
        position.announced_epoch = None
        try:
            self.inner.open(new_pass=True)
        except BaseException:
            position.leave_pass()
            raise
        passes.count += 1
        position.has_begun = True

    def _run(self) -> Generator[Batch, None, None]:
        position, settings, inner, before = self.position, self.settings, self.inner, self._states_before
        step = inner.unit * position.sharding.world_size
        loading = self._rewindable()
        transforming = held_state.rewindable(self._transforming.parts())
        try:
            with contextlib.ExitStack() as stack:
                batches = stack.enter_context(contextlib.closing(inner.read()))
                if loading.members:
                    batches = held_state.recording_states(batches, loading, before)
                if settings.transfer is not None and not inner.is_on_device:
                    if settings.transfer.is_async and settings.collate is not None and not settings.workers:
                        # `collate` may fill the same tensor again before its copy to the device has begun or ended.
                        batches = ((copied(batch), size) for batch, size in batches)
                    batches = stack.enter_context(contextlib.closing(settings.transfer(batches)))
                for item in batches:
                    if settings.batch_transform is not None:
                        item = self._transformed(item[0], transforming), item[1]
                    if before:
                        before.popleft()
                    if inner.holds_batches:
                        inner.mark_consumed()
                    position.offset += step
                    yield item
            position.done = True
        except Exception:
            self._batches = None
            self.release()
            raise
        finally:
            self._batches = None
            if before:
                loading.set(before[0])
                before.clear()

    def _transformed(self, batch: Any, transforming: StateGroup) -> Any:
        """Apply ``batch_transform``, seeded by the position. After an exception its state is as before."""
        settings, position = self.settings, self.position
        # Only a batch from the default collate is certain to share no memory with the source.
        if not settings.holds_samples or settings.collate is not None:
            batch = copied(batch)
        before = transforming.get()
        try:
            with seed_scope(GLOBAL_RNGS, settings.transfer.device if settings.transfer else None) as seed:
                seed(derive_key(position.key, BATCH_KEYS), position.offset + position.sharding.rank * self.inner.unit)
                return settings.transform_batch(batch)
        except BaseException:
            transforming.set(before)
            raise

    def pause(self) -> None:
        """Drop the batches that were read ahead. Workers stay for the next ``open``."""
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def release(self, *, closing: bool = False) -> None:
        """Stop workers and threads, and keep the position."""
        self.pause()
        self.inner.release(closing=closing)
        self.settings.executor.close()

    def advance(self) -> None:
        """Finish or abandon the pass in progress."""
        self.pause()
        self.inner.end_pass()
        self.position.leave_pass()

    def _stateful_parts(self) -> dict[str, Any]:
        """The RNGs, counters and objects with a ``state_dict`` in the dataset and the transforms, by name."""
        return self._loading.parts() | self._transforming.parts()

    def _rewindable(self) -> StateGroup:
        """The parts whose state must be recorded before each batch. Workers change only their own copies."""
        if self.position.purpose.is_detached or self.settings.workers:
            return NO_RNGS
        return held_state.rewindable(self._loading.parts())

    def state_dict(self) -> dict[str, Any]:
        position, order = self.position, self.inner.order_state()
        states = order.get() if order.members else []
        reader, parts = self.inner.state_dict(), {}
        if self._loaders or self.settings.batch_transform is not None:
            before = self._states_before
            with self._rewindable().borrowed(before[0]) if before else contextlib.nullcontext():
                parts = held_state.states(self._stateful_parts())
        return {
            "format": FORMAT,
            "data": self.inner.identity(),
            "processes": self.settings.place[1],
            "seed": position.passes.seed,
            "passes": position.passes.count,
            "pass": position.number,
            "offset": position.offset,
            "done": position.done,
            "start": position.start_rng,
            "generators": states[: order.rng_count],
            "samplers": states[order.rng_count :],
            "parts": parts,
            "reader": reader,
        }

    def check(self, saved: State) -> None:
        """Raise a CheckpointError unless ``saved``, a position in the current format, can be loaded."""
        inner, processes = self.inner, self.settings.place[1]
        is_resharded = self.position.sharding.presharded and saved["processes"] != processes
        # The data's length may depend on its epoch, or on its state.
        if saved["passes"] and saved["data"]["kind"] == inner.identity()["kind"]:
            epoch = saved["passes"] - 1 if saved["pass"] is None else saved["pass"]
            self.position.announce_epoch(inner.epoch_targets(), epoch)
        identity = inner.identity()
        if identity != saved["data"] and (saved["parts"] or saved["samplers"]):
            with StateGroup([*inner.order_state().members, *self._stateful_parts().values()]).borrowed():
                self._load_parts(saved)
                identity = inner.identity()
        awaits_epoch = not saved["passes"] and any(hasattr(each, "set_epoch") for each in inner.epoch_targets())
        for name, own in identity.items():
            if (theirs := saved["data"].get(name)) != own and not (name == "length" and (is_resharded or awaits_epoch)):
                raise CheckpointError(
                    f"The saved position is from different data: its {name} is {theirs!r}, and this data's is {own!r}.",
                    "Use the same data, or start a new run and take only the weights with tp.load_checkpoint.",
                )
        has_source_state = saved["reader"].get("source_state") is not None
        if len(saved["generators"]) != (count := inner.order_state().rng_count) and not has_source_state:
            raise CheckpointError(
                f"The saved position is from data with {len(saved['generators'])} random generators of its own, and "
                f"this data has {count}.",
                "Build the loader or sampler as it was.",
            )
        if is_resharded and (saved["offset"] or (has_source_state and self.position.training)):
            raise CheckpointError(
                f"Your own code shards this data, and {saved['processes']} processes saved it part-way. "
                f"What they consumed cannot be resharded across {processes}.",
                f"Resume with {saved['processes']}.",
            )
        inner.check(saved)

    def load_state_dict(self, state: State) -> None:
        saved, position = _in_current_format(state), self.position
        self.check(saved)
        self.pause()
        self.inner.load(saved)
        position.passes.seed = saved["seed"]
        position.passes.count = saved["passes"]
        position.number = saved["pass"]
        position.offset = saved["offset"]
        position.done = saved["done"]
        position.start_rng = saved["start"]
        position.has_begun = saved["passes"] > 0
        position.world_size_changed = position.number is not None and saved["processes"] != self.settings.place[1]
        if not position.purpose.is_detached:
            self._load_parts(saved)

    def _load_parts(self, saved: State) -> None:
        self._load_order(saved["generators"], saved["samplers"])
        held_state.load(self._stateful_parts(), saved["parts"])

    def _load_order(self, generators: list[Any], samplers: list[Any]) -> None:
        order = self.inner.order_state()
        if self.position.training and len(generators) == order.rng_count:
            order.set([*generators, *samplers])

    def start_over_from(self, state: State) -> None:
        """Take the seed and the pass count from a position that does not fit the data, and begin its pass again."""
        saved = _in_current_format(state)
        self.advance()
        self.inner.start_over_from(saved)
        self.position.passes.seed = saved["seed"]
        self.position.passes.count = saved["passes"] if saved["pass"] is None else saved["pass"]
        # The earlier dataset's state_dict may not fit the new dataset. An RNG state always fits.
        held_state.load(self._transforming.parts(), saved["parts"])
        held_state.load(held_state.only_rngs(self._stateful_parts()), saved["parts"])
        self._load_order(saved["generators"], [])


def _in_current_format(state: Any) -> State:
    saved = upgrade_position(state) if isinstance(state, Mapping) else {}
    if saved.get("format", 0) > FORMAT:
        raise CheckpointError("This data position was saved by a newer torchpipe.", "Upgrade to load it.")
    if saved.get("format") != FORMAT or "reader" not in saved:
        raise CheckpointError("This is not the state of a Feed.", "Give what its state_dict() returned.")
    return saved
