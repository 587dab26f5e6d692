"""Streams that wrap other sources: pack, mix and a shuffle buffer. The state of each nests those of its sources."""

import abc
import bisect
import collections
import contextlib
import copy
import dataclasses
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from torchpipe.data import held_state, hugging_face, seeding
from torchpipe.data.collate import to_tensor
from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.seeding import StateGroup, derive_key
from torchpipe.data.table import Table, as_table, is_feed, is_indexed
from torchpipe.distributed import ranks
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError, PipelineError, whole_number
from torchpipe.utils.nested import copied


def pack(source: Any, length: int) -> IterableDataset[Any]:
    """A stream that joins token sequences end to end, and cuts them into rows of ``length``.

    No separator is added, and the tokens that do not fill a last row are left out.

    Args:
        source: Lists, arrays or tensors of tokens; or tuples or mappings of them, such as ``input_ids`` and
            ``labels``, which are cut at the same points. A sequence, a Dataset, a generator function or any iterable.
            A tensor or array of one dimension is the whole corpus.
        length: The tokens in a row.

    It adds no attention mask. A whole corpus, or a sequence in a list, is read only as it is cut, so it may be
    memory-mapped. Of any other source, a checkpoint holds the document that is being cut.
    """
    # Here a tuple holds sequences, as a list does, and not columns.
    sequences = list(source) if type(source) is tuple else source
    if isinstance(source, (Tensor, np.ndarray)) and source.ndim == 1 and source.dtype != object:
        sequences = [source]
    return Packed(_as_source("pack", sequences), whole_number("length", length))


def mix(sources: Sequence[Any], weights: Sequence[float]) -> IterableDataset[Any]:
    """An endless stream that takes each item from one of ``sources``, chosen at random by its weight.

    Each source is read in its own order, and starts again when it ends.

    Args:
        sources: Anything that a Feed can batch. Feeds and DataLoaders make the result a stream of ready batches.
        weights: One for each source. They need not add up to 1.

    A source with ``set_epoch`` is given its number of restarts. ``mix`` and :func:`pack` have a state if each source
    has indices or a state. One case does not resume exactly: your own ``for`` loop leaves a mix and starts it again,
    and a source restarts with each ``iter()`` but continues after ``load_state_dict``, as torchdata's loader does.
    """
    if not isinstance(sources, (list, tuple)) or not sources:
        raise PipelineError("mix needs a list of sources.", "Write mix([books, code], [3, 1]).")
    shares = list(weights.tolist() if hasattr(weights, "tolist") else weights) if isinstance(weights, Iterable) else []
    are_numbers = all(isinstance(share, numbers.Real) and 0 <= float(share) < math.inf for share in shares)
    if len(shares) != len(sources) or not are_numbers or not sum(shares):
        raise PipelineError(
            f"mix got {len(sources)} sources and the weights {weights!r}.",
            "Give each source one number that is not negative, and some source more than 0.",
        )
    return Mixed([_as_source("mix", source) for source in sources], shares)


class Calls:
    """Wraps a generator function as an iterable. Each pass calls the function again."""

    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __iter__(self) -> Iterator[Any]:
        return self.function()


def _as_source(caller: str, source: Any) -> Any:
    if inspect.isgeneratorfunction(source):
        return Calls(source)
    if (table := as_table(source)) is not None:
        return table
    if isinstance(source, (str, bytes, Mapping)) or not (isinstance(source, Iterable) or is_indexed(source)):
        raise PipelineError(f"{caller} cannot read a {type(source).__name__}.", "Give a list, a Dataset or a stream.")
    return source


def has_exact_state(source: Any) -> bool:
    """Whether the source's ``state_dict`` says exactly where its iterator is."""
    if isinstance(source, DerivedStream):
        return all(is_indexed(part) or has_exact_state(part) for part in source.sources)
    if hugging_face.is_shuffled_stream(source):
        return False  # its state leaves out the samples in its buffer
    try:
        inspect.signature(source.state_dict).bind()  # some ask how many samples were consumed
    except (AttributeError, TypeError):
        return False
    return hasattr(source, "load_state_dict")


def state_of(source: Any) -> Any:
    """The source's state, safe from later reads. Ours is so already, and may refer to a long document."""
    state = source.state_dict()
    return state if isinstance(source, DerivedStream) or is_feed(source) else copy.deepcopy(state)


def bookmarked(source: Any) -> Callable[[], None]:
    """Return a function that takes the user's streams and Feeds in ``source`` back to where they are now."""
    states = [(group, group.get()) for group in (StateGroup([part]) for part in _stateful_parts(source))]

    def go_back() -> None:
        for group, state in states:
            with rng_state.preserved(), contextlib.suppress(CheckpointError):  # a one-shot iterator cannot go back
                group.set(state)

    return go_back


def _stateful_parts(source: Any) -> Iterator[Any]:
    for part in with_wrapped(source):
        if is_indexed(part):
            yield from held_state.rewindable(held_state.LoadingState(source=part).parts()).members
        elif has_exact_state(part) and not isinstance(part, DerivedStream):
            yield part
        if is_feed(part):  # until it is read, its state leaves out that of its source
            inner = part._settings.source
            for member in inner.values() if isinstance(inner, Mapping) else [inner]:
                yield from _stateful_parts(member)


def is_one_shot(source: Any) -> bool:
    """Whether reading uses the source up: an iterator, a stream made from one, or a function."""
    if isinstance(source, DerivedStream):
        return any(isinstance(part, Iterator) for part in with_wrapped(source))
    return isinstance(source, Iterator) or not isinstance(source, Iterable)


def copy_for_reader(source: Any, *, detached: bool) -> Any:
    """Copy the stream wrappers for one reader. With ``detached``, also copy the user's stateful streams."""
    if isinstance(source, DerivedStream):
        return source.with_sources([copy_for_reader(part, detached=detached) for part in source.sources])
    if detached and hugging_face.is_stream(source):
        return copy.deepcopy(source)  # a shallow copy shares all its attributes
    if detached and is_feed(source) and not is_indexed(inner := source._settings.source):
        if isinstance(inner, Mapping):
            inner = {name: copy_for_reader(member, detached=True) for name, member in inner.items()}
        other = copy.copy(source)
        other._settings = dataclasses.replace(source._settings, source=copy_for_reader(inner, detached=True))
        return other
    return copy.copy(source) if detached and has_exact_state(source) and not is_indexed(source) else source


class _SourceIterator:
    """One iteration over a source, from its start or from a saved ``state_dict``.

    The outer Feed shards the stream across ranks, so a Feed in here is read as if the world size were 1.
    """

    def __init__(self, source: Any, state: Mapping[str, Any] | None, *, copies: bool = True) -> None:
        self._source = source
        self._copies = copies
        self._parts = held_state.LoadingState(source=source).parts() if is_indexed(source) else {}
        held_state.load(self._parts, (state or {}).get("parts", {}))
        self._has_state = not is_indexed(source) and has_exact_state(source)
        self._loaded = None if state is None else state["source"]  # kept until the next item is read
        self.taken: int = 0 if state is None else state["taken"]
        self._items: Iterator[Any] | None = None
        with ranks.alone():
            if self._loaded is not None:
                self._load(copy.deepcopy(self._loaded))
            # Until a DerivedStream is opened, it has the state of its last iteration.
            # Other sources are opened late, since opening may draw random numbers.
            if self.taken or isinstance(source, DerivedStream):
                self._items = self._open()

    def _load(self, state: Any) -> None:
        source = self._source
        # Before the first item the state is that of an earlier iteration, which must not be continued.
        if not self.taken and is_feed(source):
            state["done"] = True
        if self.taken or isinstance(source, DerivedStream) or not StateGroup([source]).are_at([state]):
            source.load_state_dict(state)

    def _open(self) -> Iterator[Any]:
        source = self._source
        if not is_indexed(source):
            return iter(cast(Iterable[Any], source))
        return (copied(source[row]) if self._copies else source[row] for row in range(self.taken, len(source)))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loaded, self._loaded = self._loaded, None
        with ranks.alone():
            if self._items is None:
                self._items = self._open()
            try:
                item = next(self._items)
            except StopIteration:
                if loaded is None or self.taken:
                    raise
                self._items = self._open()  # that was only the empty rest of an earlier iteration
                item = next(self._items)
        self.taken += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        if not self._has_state or self._loaded is not None:
            return {"taken": self.taken, "source": self._loaded, "parts": held_state.states(self._parts)}
        with ranks.alone():
            return {"taken": self.taken, "source": state_of(self._source)}


class DerivedStream(IterableDataset[Any], abc.ABC):
    """A stream over ``sources``. Iteration starts at the beginning, or at the state that was just loaded."""

    def __init__(self, sources: list[Any]) -> None:
        self.sources = sources
        self._loaded: Any = None
        self._state: Callable[[], Any] | None = None

    @abc.abstractmethod
    def _open(self, state: Any) -> tuple[Iterator[Any], Callable[[], Any]]:
        """Return the items from ``state`` on, and a function that gives the state after the latest item."""

    def with_sources(self, sources: list[Any]) -> Self:
        other = copy.copy(self)
        other.sources = sources
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        items, self._state = self._open(loaded["place"] if loaded else None)
        return items

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or {"place": None if self._state is None else self._state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = dict(state)


class Packed(DerivedStream):
    """The stream that :func:`pack` returns."""

    def __init__(self, source: Any, length: int) -> None:
        super().__init__([source])
        self.length = length

    def _open(self, state: Any) -> tuple[Iterator[Any], Callable[[], Any]]:
        source = self.sources[0]
        iterator = _SourceIterator(source, state and state["tape"], copies=False)
        # A list gives the same document again, so the state need not hold its unread tokens.
        rereads = type(source) in (list, Table)
        # The unread tokens, by field. A bare sequence has the key None, and a tuple's fields have their indices.
        left: dict[Any, Any] = dict(state["left"]) if state else {}
        if unread := state and state.get("unread"):
            left = {key: tokens[-unread:] for key, tokens in _token_fields(source[iterator.taken - 1], {}).items()}

        def cut(count: int) -> dict[Any, Tensor] | None:
            """Up to ``count`` tokens of one document. None at the end of the source."""
            nonlocal left
            while not _length(left):
                if (sample := next(iterator, None)) is None:
                    return None
                left = _token_fields(sample, left)
                if not rereads:
                    left = {key: _as_tensor(tokens).clone() for key, tokens in left.items()}
            piece = {key: _as_tensor(tokens[:count]) for key, tokens in left.items()}
            left = {key: tokens[count:] for key, tokens in left.items()}
            return piece

        def rows() -> Iterator[Any]:
            pieces, count = [], 0
            while (piece := cut(self.length - count)) is not None:
                pieces.append(piece)
                count += _length(piece)
                if count == self.length:
                    row = {key: torch.cat([each[key] for each in pieces]) for key in piece}
                    yield row[None] if None in row else tuple(row.values()) if 0 in row else row
                    pieces, count = [], 0
            iterator.taken = 0

        return rows(), lambda: {
            "tape": iterator.state_dict(),
            "left": {} if rereads or not _length(left) else left,
            "unread": _length(left) if rereads else 0,
        }


def _length(fields: Mapping[Any, Any]) -> int:
    return len(next(iter(fields.values()), ()))


def _as_tensor(tokens: Any) -> Tensor:
    return tokens if isinstance(tokens, Tensor) else to_tensor(tokens)


def _token_fields(sample: Any, earlier: Mapping[Any, Any]) -> dict[Any, Any]:
    """A document's tensors or arrays. An array may be mapped from a file, and is converted only as it is cut."""
    given: dict[Any, Any] = {None: sample}
    if isinstance(sample, Mapping) and sample:
        given = dict(sample)
    elif isinstance(sample, tuple) and sample and not isinstance(sample[0], numbers.Number):
        given = dict(enumerate(sample))
    fields = {}
    for key, value in given.items():
        tokens = value if isinstance(value, Tensor) else np.asarray(value)
        if not tokens.ndim or (isinstance(tokens, np.ndarray) and tokens.dtype.kind not in "biuf"):
            where = "" if key is None else f" under {key!r}"
            raise PipelineError(
                f"pack needs sequences of tokens, and got {value!r:.40}{where}.",
                "Tokenize the text first, and leave out the other fields.",
            )
        fields[key] = tokens
    if len(set(map(len, fields.values()))) > 1 or (earlier and earlier.keys() != fields.keys()):
        raise PipelineError(
            f"pack got a sample with the lengths { {key: len(tokens) for key, tokens in fields.items()} }.",
            "Give all samples the same fields, each with one value for each token.",
        )
    return fields


class Mixed(DerivedStream):
    """The stream that :func:`mix` returns."""

    def __init__(self, sources: list[Any], weights: list[float]) -> None:
        super().__init__(sources)
        self.weights = weights

    def _open(self, state: Any) -> tuple[Iterator[Any], Callable[[], Any]]:
        sources = self.sources
        bounds = list(itertools.accumulate(self.weights))
        restarts: list[int] = list(state["restarts"]) if state else [0] * len(sources)

        def begin(number: int, saved: Any) -> _SourceIterator:
            for part in with_wrapped(sources[number]):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(restarts[number])
            return _SourceIterator(sources[number], saved)

        iterators = [begin(number, state and state["tapes"][number]) for number in range(len(sources))]

        def next_of(number: int) -> Any:
            for item in iterators[number]:
                return item
            restarts[number] += 1
            iterators[number] = begin(number, None)
            for item in iterators[number]:
                return item
            raise PipelineError(
                f"Source {number} of a mix is empty, or is a one-shot iterator that has been used up.",
                "Give a source that can start again, such as the generator function itself.",
            )

        def items() -> Iterator[Any]:
            while True:
                draw = torch.rand((), dtype=torch.float64, device="cpu").item() * bounds[-1]
                yield next_of(bisect.bisect_right(bounds, draw))

        return items(), lambda: {"tapes": [iterator.state_dict() for iterator in iterators], "restarts": list(restarts)}


class Shuffled(DerivedStream):
    """A shuffle buffer: each item that is read replaces a random item of the buffer, and that item is yielded.

    The random slots depend only on the seed key, so the state need not hold the buffer.
    It holds the source's state from before the oldest item in the buffer, and a resume reads from there.
    Iterate only inside a ``seed_scope``.
    """

    def __init__(self, source: Any, size: int, worker_key: Callable[[int], int] = lambda key: key) -> None:
        super().__init__([source])
        self.size = size
        self._worker_key = worker_key

    def _open(self, state: Any) -> tuple[Iterator[Any], Callable[[], Any]]:
        size = self.size
        key = int(seeding.rng().integers(2**63))
        iterator = _SourceIterator(self.sources[0], state and state["tape"])
        given: int = state["given"] if state else 0
        # For each block of `size` reads: the state at its start, and how many of its items are in the buffer.
        block_states = {iterator.taken // size: iterator.state_dict()}
        waiting: collections.Counter[int] = collections.Counter()

        def shuffled() -> Iterator[tuple[int, Any]]:
            buffer: list[tuple[int, Any]] = [(-1, None)] * min(size, iterator.taken)
            while True:
                position = iterator.taken
                if not position % size:
                    block_states.setdefault(position // size, iterator.state_dict())
                seeding.reseed(self._worker_key(key), position)
                try:
                    entry = position // size, copied(next(iterator))
                except StopIteration:
                    break
                waiting[entry[0]] += 1
                if position < size:
                    buffer.append(entry)
                    continue
                slot = derive_key(key, -1, position) % size
                (block, item), buffer[slot] = buffer[slot], entry
                waiting[block] -= 1
                while not waiting[oldest := next(iter(block_states))] and position - size >= given:
                    del block_states[oldest], waiting[oldest]
                yield position - size, item
            order = np.random.default_rng(key).permutation(len(buffer))
            yield from enumerate((buffer[slot][1] for slot in order), iterator.taken - len(buffer))

        def items() -> Iterator[Any]:
            nonlocal given
            for number, item in shuffled():
                if number >= given:
                    given += 1
                    yield item
            given = iterator.taken = 0
            block_states.clear()
            block_states[0] = iterator.state_dict()

        return items(), lambda: {"tape": next(iter(block_states.values())), "given": given}
