"""A position in a Feed's data. Subclasses say how one kind of source is read."""

import abc
import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torchpipe.base import ranks
from torchpipe.base.errors import CheckpointError
from torchpipe.data.collate import copied
from torchpipe.data.maker import Batch
from torchpipe.data.seeding import BATCH_KEYS, GLOBALS, NONE, RANK_KEYS, Generators, mix, seeding, tell_epoch
from torchpipe.data.settings import Passes, Settings

FORMAT = 1


class Reader(abc.ABC):
    """Reads one pass after another.

    ``offset`` counts what all processes together have consumed of the pass, in samples where the batch size is
    known and else in batches. So it means the same after a resume with another number of processes.
    """

    def __init__(self, settings: Settings, *, training: bool) -> None:
        self.settings, self.training = settings, training
        # Evaluation counts its own passes and draws its own seed, so that training cannot notice it.
        self.passes = settings.passes if training else Passes()
        self.number: int | None = None
        self.offset = 0
        self.done = False
        self.start: Any = None  # the states that the generators had when the pass began
        self.whole_rounds = False  # leave out a last step in which some process would have no batch
        self._flow: Generator[Batch, None, None] | None = None

    # What a kind of source says about itself.

    @abc.abstractmethod
    def total(self) -> int | None:
        """The batches of one pass, before they are dealt to processes."""

    @abc.abstractmethod
    def has_next(self) -> bool | None:
        """Whether this process has another batch in the pass, or None if only reading can tell."""

    @abc.abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What must be the same for a saved position to fit."""

    @abc.abstractmethod
    def _connect(self, *, fresh: bool) -> None:
        """Get ready to read from ``offset``. Only a ``fresh`` pass may talk to the other processes."""

    @abc.abstractmethod
    def _load(self) -> Generator[Batch, None, None]:
        """This process's batches from ``offset`` on. It may run ahead of the consumer."""

    def prepare(self) -> None:  # noqa: B027
        """Build what all processes build together. One that has no batch left must take part as well."""

    def _needs_seed(self) -> bool:
        return self.settings.batch_transform is not None

    def _listeners(self) -> list[Any]:
        """The objects that may have ``set_epoch``."""
        return []

    def _stored(self) -> Generators:
        """The generators that the source or its sampler keeps."""
        return NONE

    def _needs_transfer(self) -> bool:
        return True

    def _delivered(self) -> None:  # noqa: B027
        """Called as each batch is consumed, where ``_load`` keeps something about batches that it read ahead."""

    @property
    def unit(self) -> int:
        return self.settings.batch_size or 1

    @property
    def sharded(self) -> bool:
        return self.settings.sharded

    @property
    def drop_last(self) -> bool:
        return self.settings.drop_last

    # The same for all kinds.

    @property
    def world(self) -> int:
        """Among how many processes this reader deals."""
        return 1 if self.sharded else ranks.world_size()

    @property
    def rank(self) -> int:
        return 0 if self.sharded else ranks.rank()

    @property
    def key(self) -> int:
        """The key from which all of this pass's randomness comes."""
        key = mix(mix(self.passes.seed or 0, 0), self.number or 0)
        return mix(mix(key, RANK_KEYS), ranks.rank()) if self.sharded and ranks.rank() else key

    def dealt(self, batches: int) -> int:
        """How many of the pass's remaining ``batches`` go to some process."""
        return batches - batches % self.world if self.drop_last or self.whole_rounds else batches

    def __len__(self) -> int:
        if (total := self.total()) is None:
            raise TypeError("This Feed's source has no length. Give its Epoch batches= to set the length of a pass.")
        return -(-self.dealt(total) // self.world)

    def open(self) -> Iterator[Batch]:
        """The rest of the pass in progress, or else all of the next."""
        self.prepare()
        if self.number is None:
            self._begin()
        elif self.done:
            return iter(())
        else:
            if self._flow is None:
                self._connect(fresh=False)
            if tell_epoch(self._listeners(), self.number, again=False):
                self.pause()  # what was read ahead may have seen another reader's epoch
        if self._flow is None:
            self._flow = self._run()
        return self._flow

    def rest(self) -> Iterator[Batch]:
        """Like ``open``, but a ``pause`` or ``release`` does not make the iterator end early."""
        first, number = self.open(), self.number

        def flows() -> Iterator[Iterator[Batch]]:
            yield first
            while self.number == number and not self.done:
                yield self.open()

        return itertools.chain.from_iterable(flows())

    def _begin(self) -> None:
        if self._needs_seed():
            self.passes.settle_seed(self.settings.seed, shared=not self.sharded)
        self.number = self.passes.count
        try:
            self._connect(fresh=True)
        except BaseException:
            self.number = self.start = None
            raise
        self.passes.count += 1

    def _run(self) -> Generator[Batch, None, None]:
        step, transform = self.unit * self.world, self.settings.batch_transform
        delivered = None if type(self)._delivered is Reader._delivered else self._delivered
        try:
            with contextlib.ExitStack() as stack:
                batches = stack.enter_context(contextlib.closing(self._load()))
                if self.settings.transfer is not None and self._needs_transfer():
                    batches = stack.enter_context(contextlib.closing(self.settings.transfer(batches)))
                for item in batches:
                    if transform is not None:
                        item = self._transformed(transform, item[0]), item[1]
                    if delivered is not None:
                        delivered()
                    self.offset += step
                    yield item
            self.done = True
        except Exception:
            self._flow = None
            self.release()
            raise
        finally:
            self._flow = None

    def _transformed(self, transform: Any, batch: Any) -> Any:
        settings = self.settings
        # Only a batch that was stacked here is certain to share no memory with the source.
        if settings.batch_size is None or settings.collate is not None:
            batch = copied(batch)
        with seeding(GLOBALS, settings.transfer.device if settings.transfer else None) as seed:
            seed(mix(self.key, BATCH_KEYS), self.offset + self.rank * self.unit)
            return transform(batch)

    def pause(self) -> None:
        """Drop what was read ahead. Workers stay for the next ``open``."""
        flow, self._flow = self._flow, None
        if flow is not None:
            flow.close()

    def release(self) -> None:
        """Stop workers and threads, and keep the position."""
        self.pause()
        self.settings.close()

    def close(self) -> None:
        """Like ``release``, and also stop what the source asked to keep."""
        self.release()

    def advance(self) -> None:
        """End or abandon the pass in progress."""
        self.pause()
        self.number, self.offset, self.done, self.start = None, 0, False, None

    def why_empty(self) -> str:
        return "The data holds no batch. Check the path or the filter that it came from."

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "data": self._identity(),
            "processes": ranks.world_size(),
            "seed": self.passes.seed,
            "passes": self.passes.count,
            "pass": self.number,
            "offset": self.offset,
            "done": self.done,
            "start": self.start,
            "generators": self._stored().get(),
        }

    def check(self, state: Any) -> None:
        """Raise a CheckpointError unless ``state`` can be loaded."""
        if not isinstance(state, Mapping) or not {"format", "data"} <= state.keys():
            raise CheckpointError("This is not the state of a Feed. Give what its state_dict() returned.")
        if state["format"] > FORMAT:
            raise CheckpointError("This data position was saved by a newer torchpipe. Upgrade to load it.")
        regrouped = self.sharded and state["processes"] != ranks.world_size()
        for name, own in self._identity().items():
            saved = state["data"].get(name)
            if saved != own and not (regrouped and name == "length"):
                raise CheckpointError(
                    f"The saved position is from different data: its {name} is {saved!r}, and this data's is {own!r}. "
                    "Use the same data, or start a new run and take only the weights with tp.load_checkpoint."
                )
        if len(state["generators"]) != len(self._stored().members):
            raise CheckpointError(
                f"The saved position is from data with {len(state['generators'])} random generators of its own, and "
                f"this has {len(self._stored().members)}. Build the loader or sampler as it was."
            )
        if regrouped and (state["offset"] or state.get("source") is not None):
            raise CheckpointError(
                f"This data is split among processes by your own code, and was saved part-way by {state['processes']}. "
                f"What they consumed cannot be shared out among {ranks.world_size()}. Resume with {state['processes']}."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.check(state)
        self.pause()
        self._restore(state)

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.passes.seed, self.passes.count = state["seed"], state["passes"]
        self.number, self.offset, self.done, self.start = state["pass"], state["offset"], state["done"], state["start"]
        if self.training:
            self._stored().set(state["generators"])

    @contextlib.contextmanager
    def _from_start(self, generators: Generators, *, fresh: bool) -> Iterator[None]:
        """Run a block that draws the order of the pass, so that all processes and any resume get the same one."""
        if fresh:
            own = generators.get()
            self.start = ranks.share(own) if own and self.world > 1 else own
        # Only the first draw of a training pass moves the generators on, as it would in a hand-written loop.
        for_real = fresh and self.training and generators.are_at(self.start)
        with contextlib.nullcontext() if for_real else generators.borrowed(self.start):
            yield
