"""Everything in a Loop that has state, found from its chains, and that state as one checkpoint."""

import difflib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.core import generators, ranks
from torchpipe.core.context import Run
from torchpipe.core.errors import CheckpointError
from torchpipe.core.nested import snapshot
from torchpipe.core.plan import Place, Plan
from torchpipe.core.state import TAG, decode, encode, has_state, is_sharded, storable_part
from torchpipe.core.team import broadcast
from torchpipe.core.version import __version__
from torchpipe.run.epoch import Pass
from torchpipe.run.history import History
from torchpipe.run.objects import Objects

FORMAT = "torchpipe-checkpoint"
VERSION = 1
_COUNTERS = ("epoch", "step", "evaluated", "skipped", "stop_reason", "diverged")


class Entry(NamedTuple):
    """One operator or update that a checkpoint knows of.

    ``report`` is set for one that only serves a Log, and holds that Log's name. Such entries may come and go.
    """

    name: str
    report: str | None
    holder: Any
    plan: Plan


def check_format(state: Any) -> None:
    """Refuse what is not a checkpoint, or is one from a later release."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise CheckpointError("This is not a torchpipe checkpoint. For plain weights, use tp.models.load_weights.")
    if state["version"] > VERSION:
        raise CheckpointError(
            f"This checkpoint has format version {state['version']}, which is newer than this torchpipe's {VERSION}. "
            f"Upgrade torchpipe to {state.get('torchpipe', 'a later release')}."
        )


class Inventory:
    """The state of one Loop."""

    def __init__(self, stages: list[Plan], run: Run, history: History) -> None:
        self.run, self.history = run, history
        self.entries = [entry for stage in stages for entry in _entries(stage)]
        self.objects = Objects(place for stage in stages for place in _places(stage))

    def start_ranks_alike(self) -> None:
        """Give every process rank 0's weights."""
        if ranks.world_size() > 1:
            broadcast(self.objects.tensors())

    def collect(self, stage: int, seconds: float, copy: bool = False) -> dict[str, Any]:
        """The checkpoint. Unless ``copy`` is set it refers to live tensors, and must be written at once."""
        shards: dict[str, Tensor] = {}

        def stored(value: Any, owner: str, goes_back: bool = True) -> Any:
            numbers = itertools.count()

            def tensor(found: Tensor) -> Any:
                if is_sharded(found):
                    key = f"{owner}/{next(numbers)}"
                    shards[key] = found.clone() if copy else found
                    return {TAG: "shard", "key": key, "shape": tuple(found.shape), "dtype": found.dtype}
                on_cpu = found.to("cpu", copy=copy)  # so that the file opens on any machine
                return {TAG: "on device", "value": on_cpu} if goes_back and not found.is_cpu else on_cpu

            return encode(value, owner, tensor)

        is_main = ranks.rank() == 0
        operators = []
        for index, entry in enumerate(self.entries):
            before = len(shards)
            state = stored(entry.holder.state_dict(), f"{entry.name} (#{index})") if has_state(entry.holder) else None
            operators.append(state if is_main or _per_rank(entry) or len(shards) > before else None)
        objects = {name: stored(state, name, goes_back) for name, state, goes_back in self.objects.states()}
        state = {
            "format": FORMAT,
            "version": VERSION,
            "torchpipe": __version__,
            "position": {"stage": stage, "seconds": seconds, **{name: getattr(self.run, name) for name in _COUNTERS}},
            "objects": objects,
            "chain": [(entry.name, entry.report) for entry in self.entries],
            "ranks": ranks.gather({"generators": generators.get_state(), "operators": operators}),
            "round": stored(storable_part(self.run.logbook.round), "the round's summaries"),
            "history": self.history._state(),
        }
        return {**state, "shards": shards} if shards else state

    def restore(self, state: Mapping[str, Any], verify: Callable[[], Any], copy: bool = False) -> tuple[int, float]:
        """Load a checkpoint whole, or raise and change nothing. Returns its stage and its running time.

        ``verify`` runs once the operators are loaded and before the modules are, and may still refuse.
        """
        check_format(state)
        shards = state.get("shards", {})

        def read(value: Any, device: torch.device | str = "cpu") -> Any:
            def special(tagged: dict[str, Any]) -> Any:
                return shards[tagged["key"]] if tagged[TAG] == "shard" else tagged["value"].to(device)

            decoded = decode(value, special)
            return snapshot(decoded) if copy else decoded

        sources = self._match([tuple(pair) for pair in state["chain"]])
        objects = {name: read(saved, self.objects.device) for name, saved in state["objects"].items()}
        self.objects.check(objects)
        saved_ranks = state["ranks"]
        same_ranks = len(saved_ranks) == ranks.world_size()
        undo = [
            (e.holder, snapshot(decode(encode(e.holder.state_dict(), e.name))))
            for e in self.entries
            if has_state(e.holder)
        ]
        groups = self.objects.group_settings()
        try:
            for entry, source in zip(self.entries, sources):
                if source is None or saved_ranks[0]["operators"][source] is None or not has_state(entry.holder):
                    continue
                shares = [saved["operators"][source] for saved in saved_ranks]
                device = entry.plan.context.device
                if _per_rank(entry) and not same_ranks and hasattr(entry.holder, "_load_ranks"):
                    entry.holder._load_ranks([read(share, device) for share in shares])
                else:
                    entry.holder.load_state_dict(
                        read(shares[ranks.rank() % len(shares) if _per_rank(entry) else 0], device)
                    )
            verify()
        except BaseException:
            for holder, earlier in undo:
                holder.load_state_dict(earlier)
            self.objects.reset_group_settings(groups)
            raise
        # Last, since making a scheduler, as loading its operator may, changes its optimizer.
        self.objects.load(objects)
        for name in _COUNTERS:
            setattr(self.run, name, state["position"][name])
        self.run.logbook.round = read(state["round"])
        self.history._load(state["history"])
        self.history.stop_reason = self.run.stop_reason
        generators.set_state(saved_ranks[ranks.rank() % len(saved_ranks)]["generators"])
        return state["position"]["stage"], state["position"]["seconds"]

    def _match(self, saved: list[tuple[Any, ...]]) -> list[int | None]:
        """For each entry, the index of the saved one that it continues."""
        own = [(entry.name, entry.report) for entry in self.entries]
        if [name for name, _ in saved] == [name for name, _ in own] and sorted(map(str, saved)) != sorted(
            map(str, own)
        ):
            return list(range(len(own)))  # only the names of Logs differ
        sources: dict[int, int] = {}
        for report in dict.fromkeys(report for _, report in own):
            theirs = [index for index, (_, other) in enumerate(saved) if other == report]
            ours = [index for index, (_, other) in enumerate(own) if other == report]
            if theirs or report is None:
                _refuse_difference([saved[index][0] for index in theirs], [own[index][0] for index in ours])
                sources.update(zip(ours, theirs))
        return [sources.get(index) for index in range(len(own))]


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


def _per_rank(entry: Entry) -> bool:
    return bool(getattr(entry.holder, "_per_rank", True))


def _places(plan: Plan) -> Iterator[Place]:
    for place in plan.places:
        yield place
        if isinstance(place.live, Pass):
            yield from _places(place.live.plan)


def _entries(stage: Plan) -> Iterator[Entry]:
    for place in _places(stage):
        plan, op = place.plan, place.op
        prefix = f"{plan.context.name}/" if plan.context.name else ""
        if op._recorded:
            detail = f"({op.n})" if op._gates and hasattr(op, "n") else ""
            report = _report(place)
            yield Entry(f"{prefix}{type(op).__name__}{detail}", report and prefix + report, place.live, plan)
        for update in plan.updates:
            if update.first == place.number:
                yield Entry(f"{prefix}update(accumulate={update.accumulate})", None, update, plan)


def _report(place: Place) -> str | None:
    """The name of the Log that an accumulator or an Every serves, if it serves nothing else."""
    if place.op._role == "accumulator":
        served, chain = place.chain.places[place.index + 1 :], place.chain
        while chain.owner is not None and not chain.owner.op._passes_input:
            served, chain = [*served, *chain.owner.chain.places[chain.owner.index + 1 :]], chain.owner.chain
    elif place.op._gates:
        served = place.branches[0].places
    else:
        return None
    inner = [each.op for outer in served for each in outer.inside()]
    if any(op._recorded and op._role != "accumulator" and not op._gates for op in inner):
        return None
    return next((op.name for op in inner if op._role == "log"), "-")  # type: ignore[attr-defined]
