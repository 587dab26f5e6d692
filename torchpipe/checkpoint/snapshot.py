"""What a checkpoint holds: everything in a run that has state, found from its places."""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchpipe.base import generators, ranks
from torchpipe.base.codec import TAG, decode, encode, storable_part
from torchpipe.base.errors import CheckpointError
from torchpipe.base.nested import snapshot
from torchpipe.base.state import HasState, has_state, is_sharded
from torchpipe.base.user_code import is_built_in
from torchpipe.base.version import __version__
from torchpipe.callbacks import LogPlace
from torchpipe.checkpoint.objects import Objects
from torchpipe.core.accumulator import AccumulatorPlace
from torchpipe.core.context import Run, Scope
from torchpipe.core.place import CopiedPlace, Place
from torchpipe.core.plan import Plan
from torchpipe.core.update import Member, Update
from torchpipe.flow import EveryPlace
from torchpipe.report.history import Recorder

FORMAT = "torchpipe-checkpoint"
VERSION = 2
_COUNTERS = ("stage", "epoch", "step", "evaluated", "skipped", "stop_reason", "diverged")


class Entry(NamedTuple):
    """One operator or update that a checkpoint knows of.

    ``report`` is set for one that may come and go: for one that only serves a Log, it is that Log's name.
    """

    name: str
    report: str | None
    holder: Place[Any] | Update
    scope: Scope

    @property
    def per_rank(self) -> bool:
        return isinstance(self.holder, Update) or self.holder.per_rank

    @property
    def may_hold_parameters(self) -> bool:
        """A user's ``reset`` may keep the model's own parameters, as a list or as the keys of a dict."""
        return isinstance(self.holder, CopiedPlace) and self.holder.runs_users_code


class Undoable(HasState, Protocol):
    """The end of a run."""

    def undone(self) -> contextlib.AbstractContextManager[None]: ...


def check_format(state: Any) -> None:
    """Refuse what is not a checkpoint, or is one from a later release."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise CheckpointError("This is not a torchpipe checkpoint. For plain weights, use tp.models.load_weights.")
    if state["version"] > VERSION:
        raise CheckpointError(
            f"This checkpoint has format version {state['version']}, which is newer than this torchpipe's {VERSION}. "
            f"Upgrade torchpipe to {state.get('torchpipe', 'a later release')}."
        )


class Snapshot:
    """The state of one run. Call ``find`` once its places have started.

    Attributes:
        hparams: The Loop's.
        extras: Further parts of the run, by their key in a checkpoint. One that a checkpoint lacks loads None.
    """

    def __init__(self, stages: list[Plan], run: Run, recorder: Recorder, ending: Undoable, keeps_ending: bool) -> None:
        self.run = run
        self._places = [place for stage in stages for place in places_of(stage)]
        self._recorder = recorder
        self._ending = ending
        self._keeps_ending = keeps_ending
        self.hparams: Mapping[str, Any] = {}
        self.extras: dict[str, HasState] = {}
        self.entries = [entry for place in self._places for entry in _entries(place)]

    def find(self) -> None:
        """Look for the objects that the operators hold."""
        self.objects = Objects(self._places)

    def check_storable(self) -> None:
        self._collect(copy=False)

    @contextlib.contextmanager
    def taken(self, copy: bool = False) -> Iterator[dict[str, Any]]:
        """The checkpoint. Unless ``copy`` is set it refers to live tensors, and is good for the block only."""
        with self._ending.undone():
            yield self._collect(copy)

    def _collect(self, copy: bool) -> dict[str, Any]:
        run = self.run
        writer = _Writer(copy)
        numbered = {parameter: number for number, parameter in enumerate(self.objects.parameters())}
        operators = []
        for index, entry in enumerate(self.entries):
            shards_before = len(writer.shards)
            known = numbered if entry.may_hold_parameters else None
            stored = writer.store(entry.holder.state_dict(), f"{entry.name} (#{index})", numbered=known)
            is_kept = ranks.rank() == 0 or entry.per_rank or len(writer.shards) > shards_before
            operators.append(stored if is_kept else None)
        position = {name: getattr(run, name) for name in _COUNTERS}
        state = {
            "format": FORMAT,
            "version": VERSION,
            "torchpipe": __version__,
            "position": {**position, "seconds": run.seconds, "cut_stage": run.cut_stage},
            "objects": {name: writer.store(own, name, goes_back) for name, own, goes_back in self.objects.states()},
            "chain": [(entry.name, entry.report) for entry in self.entries],
            "ranks": ranks.gather({"generators": generators.get_state(), "operators": operators}),
            "round": writer.store(storable_part(run.logbook.round), "the round's summaries"),
            "history": self._recorder.state_dict(),
        }
        state |= {key: writer.store(extra.state_dict(), key) for key, extra in self.extras.items()}
        if self._keeps_ending:
            state["ending"] = writer.store(self._ending.state_dict(), "the end of the run")
        if writer.shards:
            state["shards"] = writer.shards
        return state

    def restore(
        self, state: Mapping[str, Any], verify: Callable[[], Any], copy: bool = False, allow_changes: bool = False
    ) -> list[str]:
        """Load a checkpoint whole, or raise and change nothing. Returns the script's edits that were let in.

        ``verify`` runs once the operators are loaded and before the modules are, and may still refuse.
        """
        check_format(state)
        parameters = self.objects.parameters()
        reader = _Reader(state.get("shards", {}), parameters, copy)
        sources = self._match([tuple(pair) for pair in state["chain"]])
        objects = {name: reader.read(saved, self.objects.device) for name, saved in state["objects"].items()}
        self.objects.check(objects)
        with self._undone_on_error(parameters):
            for entry, source in zip(self.entries, sources):
                if source is not None:
                    _load(entry, [saved["operators"][source] for saved in state["ranks"]], reader)
            verify()
        # Last, since making a scheduler, as loading its operator may, changes its optimizer.
        self.objects.load(objects)
        self._load_position(state["position"])
        self.run.logbook.round = reader.read(state["round"])
        self._recorder.load_state_dict(state["history"])
        self._recorder.history.stop_reason = self.run.stop_reason
        if "ending" in state:
            self._ending.load_state_dict(reader.read(state["ending"]))
        for key, extra in self.extras.items():
            extra.load_state_dict(reader.read(state.get(key), self.objects.device))
        generators.set_state(state["ranks"][ranks.rank() % len(state["ranks"])]["generators"])
        return []

    @contextlib.contextmanager
    def _undone_on_error(self, parameters: list[Tensor]) -> Iterator[None]:
        numbered = {parameter: number for number, parameter in enumerate(parameters)}
        earlier = [snapshot(encode(e.holder.state_dict(), e.name, numbered=numbered)) for e in self.entries]
        groups = self.objects.group_settings()
        try:
            yield
        except BaseException:
            for entry, state in zip(self.entries, earlier):
                if state is not None:
                    entry.holder.load_state_dict(decode(state, numbered=parameters))
            self.objects.reset_group_settings(groups)
            raise

    def _load_position(self, position: Mapping[str, Any]) -> None:
        run = self.run
        for name in _COUNTERS:
            setattr(run, name, position[name])
        run.earlier_seconds = position["seconds"]
        run.cut_stage = position.get("cut_stage")
        run.stopping = run.stop_reason is not None

    def _match(self, saved: list[tuple[Any, ...]]) -> list[int | None]:
        """For each entry, the index of the saved one that it continues."""
        own = [(entry.name, entry.report) for entry in self.entries]
        has_same_operators = [name for name, _ in saved] == [name for name, _ in own]
        if has_same_operators and sorted(map(str, saved)) != sorted(map(str, own)):
            return list(range(len(own)))  # only the names of Logs differ
        sources: dict[int, int] = {}
        for report in dict.fromkeys(report for _, report in own):
            theirs = [index for index, (_, other) in enumerate(saved) if other == report]
            ours = [index for index, (_, other) in enumerate(own) if other == report]
            if theirs or report is None:
                _refuse_difference([saved[index][0] for index in theirs], [own[index][0] for index in ours])
                sources.update(zip(ours, theirs))
        return [sources.get(index) for index in range(len(own))]


class _Writer:
    """Turns state into what a checkpoint holds. Sharded tensors are set aside, for each rank to write its part."""

    def __init__(self, copy: bool) -> None:
        self.copy = copy
        self.shards: dict[str, Tensor] = {}

    def store(self, value: Any, owner: str, goes_back: bool = True, numbered: dict[Tensor, int] | None = None) -> Any:
        """``goes_back`` has loading put its tensors on the device again."""
        numbers = itertools.count()

        def tensor(found: Tensor) -> Any:
            if is_sharded(found):
                key = f"{owner}/{next(numbers)}"
                self.shards[key] = found.clone() if self.copy else found
                return {TAG: "shard", "key": key, "shape": tuple(found.shape), "dtype": found.dtype}
            on_cpu = found.to("cpu", copy=self.copy)  # so that the file opens on any machine
            return {TAG: "on device", "value": on_cpu} if goes_back and not found.is_cpu else on_cpu

        return encode(value, owner, tensor, numbered)


class _Reader(NamedTuple):
    """The inverse of _Writer."""

    shards: Mapping[str, Tensor]
    parameters: list[Tensor]
    copy: bool

    def read(self, value: Any, device: torch.device | str = "cpu") -> Any:
        def tensor(tagged: dict[str, Any]) -> Tensor:
            if tagged[TAG] != "shard":
                on_device: Tensor = tagged["value"].to(device)
                return on_device
            shard = self.shards[tagged["key"]]
            return shard.clone() if self.copy else shard

        return decode(snapshot(value) if self.copy else value, tensor, self.parameters)


def _load(entry: Entry, shares: list[Any], reader: _Reader) -> None:
    """Load an entry from what each rank saved of it. A rank that saved nothing had rank 0's state."""
    if shares[0] is None:
        return
    shares = [shares[0] if share is None else share for share in shares]
    device = entry.scope.device
    if not entry.per_rank:
        entry.holder.load_state_dict(reader.read(shares[0], device))
    elif len(shares) == ranks.world_size():
        entry.holder.load_state_dict(reader.read(shares[ranks.rank()], device))
    else:
        entry.holder.load_regrouped([reader.read(share, device) for share in shares], ranks.rank())


def _refuse_difference(saved: list[str], own: list[str]) -> None:
    if saved != own:
        changes = list(difflib.ndiff(saved, own))
        gone, new = ([line[2:] for line in changes if line[0] == sign] for sign in "-+")
        parts = [
            f"{who} has {', '.join(names)}" for who, names in (("only it", gone), ("only this Loop", new)) if names
        ]
        raise CheckpointError(
            f"This checkpoint is from a different chain: {'; '.join(parts)}. Run the chain that wrote it, or take "
            "just its weights with tp.load_checkpoint and start a new run folder."
        )


def places_of(stage: Plan) -> Iterator[Place[Any]]:
    """A stage's places in running order, with an Epoch's own right after it."""
    for place in stage.places:
        yield place
        if place.body is not None:
            for outer in place.body.places:
                yield from (outer, *outer.inside())


def _entries(place: Place[Any]) -> Iterator[Entry]:
    scope = place.scope
    prefix = f"{scope.name}/" if scope.name else ""
    name = prefix + place.stored_name()
    if place.recorded:
        report = _report(place)
        yield Entry(name, report and prefix + report, place, scope)
    elif not is_built_in(type(place.op)) and (has_state(place.op) or isinstance(place, CopiedPlace)):
        yield Entry(name, name, place, scope)  # a subclass may have state where its base has none
    if isinstance(place, Member) and place.updates and place is place.updates[0].opener:
        update = place.updates[0]
        yield Entry(f"{prefix}update(accumulate={update.window.length})", None, update, scope)


def _report(place: Place[Any]) -> str | None:
    """The name of the Log that an accumulator or an Every serves, if it serves nothing else."""
    if isinstance(place, AccumulatorPlace):
        served = place.chain.places[place.index + 1 :]
        for owner in itertools.takewhile(lambda owner: not owner.passes_input, place.owners()):
            served += owner.chain.places[owner.index + 1 :]
    elif isinstance(place, EveryPlace):
        served = place.branches[0].places
    else:
        return None
    inner = [each for outer in served for each in (outer, *outer.inside())]
    if any(each.recorded and not isinstance(each, (AccumulatorPlace, EveryPlace)) for each in inner):
        return None
    return next((each.op.name for each in inner if isinstance(each, LogPlace)), "-")
