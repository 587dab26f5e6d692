"""What a checkpoint holds: everything in a run that has state, found from its places."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from torchpipe.core.context import Run
from torchpipe.core.node import Node, Operator, branch_operators, operators_in
from torchpipe.core.plan import Plan
from torchpipe.distributed import ranks
from torchpipe.report.history import Recorder
from torchpipe.state.arguments import Arguments, compare_hparams, recorded_hparams
from torchpipe.state.edits import Edits
from torchpipe.state.entries import entries_of, moved_stage, nodes_of, stage_labels
from torchpipe.state.epochs import is_pass
from torchpipe.state.layer_settings import Layers
from torchpipe.state.learning_rates import rates_of
from torchpipe.state.loading import Loading
from torchpipe.state.objects import Objects
from torchpipe.state.storing import Writer
from torchpipe.state.tracked import Tracked
from torchpipe.state.variables import Variables
from torchpipe.upgrade.checkpoints import upgraded
from torchpipe.utils import rng_state
from torchpipe.utils.codec import storable_part
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.state_dicts import HasState
from torchpipe.utils.version import __version__

FORMAT = "torchpipe-checkpoint"
VERSION = 3
_COUNTERS = ("stage", "epoch", "step", "evaluated", "skipped", "stop_reason", "diverged")


class _TakenAgain(CheckpointError):
    """An object's ``state_dict`` asks for that of the Loop which is asking for it."""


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
        variables: The plain values in the user's code. None are known until ``note_script``.
        extras: Further parts of the run, by their key in a checkpoint. One that a checkpoint lacks loads None.
    """

    def __init__(
        self, stages: list[Plan], run: Run, recorder: Recorder, finalization: Undoable, keeps_ending: bool
    ) -> None:
        self.run = run
        self._nodes = [node for stage in stages for node in nodes_of(stage)]
        self._recorder = recorder
        self._finalization = finalization
        self._keeps_ending = keeps_ending
        self.hparams: Mapping[str, Any] = {}
        self.extras: dict[str, HasState] = {}
        self.entries = [entry for node in self._nodes for entry in entries_of(node)]
        self.objects = Objects()
        self._stages = stage_labels(stages)
        self._arguments = Arguments([])
        self._layers = Layers([], {})
        self.variables = Variables([], self.objects)
        self._is_taken = False

    def find(self) -> None:
        """Look for the objects that the operators hold."""
        self.objects.find(self._nodes)

    def note_script(self) -> None:
        """Note how the script has built the run, before anything is loaded or trained."""
        self._arguments = Arguments(self._nodes)
        self._layers = Layers(self._nodes, self.objects.modules())
        self.variables = Variables(self._nodes, self.objects)
        self._data()

    def _data(self) -> dict[str, dict[str, str]]:
        epochs = (node for node in self._nodes if is_pass(node))
        return {epoch.plan.scope.name: dict(epoch.cursor.describe()) for epoch in epochs}

    def check_storable(self) -> None:
        """Raise if the run has state that no checkpoint would hold."""
        for node in self._nodes:
            _check_no_hidden_chain(node)
        with self._once():
            self._collect(copy=False)

    @contextlib.contextmanager
    def taken(self, copy: bool = False) -> Iterator[dict[str, Any]]:
        """The checkpoint. Unless ``copy`` is set it refers to live tensors, and is good for the block only."""
        with self._once(), self._finalization.undone():
            yield self._collect(copy)

    @contextlib.contextmanager
    def _once(self) -> Iterator[None]:
        if self._is_taken:
            raise _TakenAgain("An object in this Loop holds the Loop's own state in its state_dict.", "Leave that out.")
        self._is_taken = True
        try:
            yield
        finally:
            self._is_taken = False

    def _collect(self, copy: bool) -> dict[str, Any]:
        run = self.run
        writer = Writer(copy)
        self.objects.name_parameters()
        parameters = self.objects.parameters()
        operators = self._operators(writer, {parameter: number for number, parameter in enumerate(parameters)})
        objects = {name: _stored(tracked, writer) for name, tracked in self.objects.named.items()}
        own = {name: objects[name] for name, tracked in self.objects.named.items() if tracked.per_rank and ranks.rank()}
        position = {name: getattr(run, name) for name in _COUNTERS}
        share: dict[str, Any] = {"generators": rng_state.get_state(), "operators": operators, "objects": own}
        share |= {"evaluations": run.evaluations, "variables": writer.store(self.variables.state_dict(), "a variable")}
        state = {
            "format": FORMAT,
            "version": VERSION,
            "torchpipe": __version__,
            "position": {**position, "seconds": run.seconds, "cut_stage": run.cut_stage},
            "objects": objects,
            "chain": [(entry.name, entry.report) for entry in self.entries],
            "ranks": ranks.gather(share),
            "round": writer.store(storable_part(run.metrics_buffer.round), "the round's summaries"),
            "history": self._recorder.state_dict(),
            "directions": dict(self._recorder.history._directions),
            "script": {
                "stages": self._stages,
                "arguments": self._arguments.record(),
                "layers": self._layers.record(),
                "data": self._data(),
                "hparams": recorded_hparams(self.hparams),
                "schedules": {each.optimizer.name: each.record() for each in rates_of(self.objects, self._nodes)},
                "parameters": list(map(self.objects.name_of, parameters)),
            },
        }
        state |= {key: writer.store(extra.state_dict(), key) for key, extra in self.extras.items()}
        if self._keeps_ending:
            state["ending"] = writer.store(self._finalization.state_dict(), "the end of the run")
        if writer.shards:
            state["shards"] = writer.shards
        return state

    def _operators(self, writer: Writer, numbered: dict[Any, int]) -> list[Any]:
        """This rank's part of the entries' states."""
        operators = []
        for index, entry in enumerate(self.entries):
            shards_before = len(writer.shards)
            known = numbered if entry.may_hold_parameters else None
            stored = writer.store(entry.holder.state_dict(), f"{entry.name} (#{index})", numbered=known)
            is_kept = ranks.rank() == 0 or entry.per_rank or len(writer.shards) > shards_before
            operators.append(stored if is_kept else None)
        return operators

    def restore(
        self, state: Mapping[str, Any], verify: Callable[[], Any], copy: bool = False, allow_changes: bool = False
    ) -> list[str]:
        """Load a checkpoint whole, or raise and change nothing. Returns the script's edits that were let in.

        ``verify`` runs once the operators are loaded and before the modules are, and may still refuse.
        """
        check_format(state)
        state = upgraded(state)
        if state.get("leaves out frozen"):
            raise CheckpointError(
                "This checkpoint does not hold its frozen weights.", "Give its path to tp.RunDir(..., start_from=path)."
            )
        edits = Edits(allow_changes)
        script = state.get("script", {})
        loading = Loading(state, self.objects, self._nodes, self.entries, edits, copy)
        with contextlib.ExitStack() as undo:
            loading.begin(undo)
            verify()
            loading.plan_rates()
            changed = self._arguments.compare(script.get("arguments", {}), edits)
            put_back = self._layers.compare(script.get("layers", {}), edits)
            if "hparams" in script:
                compare_hparams(script["hparams"], recorded_hparams(self.hparams), edits)
            position = self._position_from(state, changed, edits)
            edits.settle()
            undo.pop_all()
        loading.finish()
        for restore_setting in put_back:
            restore_setting()
        self._load_run(state, position, loading)
        share = state["ranks"][ranks.rank() % len(state["ranks"])]
        self.run.evaluations = share.get("evaluations", 0)
        self.variables.load_state_dict(loading.reader.read(share.get("variables", {}), self.objects.device))
        if loading.join_late():
            self.objects.find(self._nodes)
        rng_state.set_state(share["generators"])
        return ranks.share(edits.taken)

    def _position_from(self, state: Mapping[str, Any], changed: set[str], edits: Edits) -> dict[str, Any]:
        """``changed`` are the classes of the operators that are edited or gone."""
        position = {"cut_stage": None, **state["position"]}
        stages = state.get("script", {}).get("stages", self._stages)
        if position["cut_stage"] is not None:
            position["cut_stage"] = min(moved_stage(position["cut_stage"], stages, self._stages), len(self._stages) - 1)
        if position["stage"]:
            position["stage"] = moved_stage(position["stage"], stages, self._stages)
        reason = position["stop_reason"]
        # The built-in operators begin a reason with their name.
        if reason is not None and reason.partition(":")[0] in changed:
            edits.note(f"the run carries on past its stop ({reason})")
            position["stop_reason"] = None
        return position

    def _load_run(self, state: Mapping[str, Any], position: Mapping[str, Any], loading: Loading) -> None:
        run, reader = self.run, loading.reader
        for name in (*_COUNTERS, "cut_stage"):
            setattr(run, name, position[name])
        run.earlier_seconds = position["seconds"]
        run.stopping = run.stop_reason is not None
        run.metrics_buffer.round = reader.read(state["round"])
        if run.stage and run.stage >= len(self._stages):  # all that was left of the round is gone from the script
            run.stage = 0
            run.epoch += 1
            run.metrics_buffer.round = {}
        self._recorder.load_state_dict(state["history"])
        self._recorder.history._directions = {name: each for name, each in state.get("directions", {}).items() if each}
        self._recorder.history.stop_reason = run.stop_reason
        if "ending" in state:
            finalization = reader.read(state["ending"])
            # Its weights go by the positions of the modules.
            self._finalization.load_state_dict(
                finalization if loading.has_same_modules else {**finalization, "weights": None}
            )
        for key, extra in self.extras.items():
            extra.load_state_dict(reader.read(state.get(key), self.objects.device))


def _stored(tracked: Tracked, writer: Writer) -> dict[str, Any]:
    about = {"type": tracked.kind, "roles": list(dict.fromkeys(tracked.roles)), "found": tracked.is_found}
    if not tracked.is_left_out:
        try:
            stored: dict[str, Any] = writer.store(about | tracked.state(), tracked.name, tracked.goes_to_device)
            return stored
        except _TakenAgain:
            if not tracked.is_found:
                raise
            tracked.is_left_out = True  # what such an object holds is found on its own
        except Exception as error:
            error.add_note(f"torchpipe: in the state of {tracked.name}, which each checkpoint holds")
            raise
    return about | {"left out": True}


def _check_no_hidden_chain(node: Node[Any]) -> None:
    for name, value in vars(node.op).items() if node.traits.is_opaque else ():
        if name not in node.branch_names and any(map(_keeps_state, operators_in(value))):
            raise CheckpointError(
                f"{node} holds a chain with running state in {name!r}, which no checkpoint would hold.",
                "Hold it in a subclass of tp.Stateful, where it is a branch.",
            )


def _keeps_state(op: Operator) -> bool:
    nodes = [part.__make_node__() for part in op.__parts__()]
    return any(node.traits.keeps_state or any(map(_keeps_state, branch_operators(node))) for node in nodes)
