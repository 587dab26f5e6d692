"""Collecting all the state of a run into the dict that a checkpoint stores. ``loading.py`` is the inverse."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from torchpipe.core.context import Run
from torchpipe.core.node import Node, Operator, branch_operators, operators_in
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import ProcessGroup
from torchpipe.state.description import Script
from torchpipe.state.entries import entries_of, is_pass, nodes_of, stage_names
from torchpipe.state.objects import Objects
from torchpipe.state.tracked import Tracked
from torchpipe.state.variables import Variables
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import tie
from torchpipe.utils.state_dicts import TAG, HasState, encode, is_sharded, storable_part
from torchpipe.utils.version import __version__

FORMAT = "torchpipe-checkpoint"
VERSION = 3
POSITION = ("stage", "epoch", "step", "evaluated", "skipped", "stop_reason", "diverged", "cut_stage")


class _RecursiveState(CheckpointError):
    """An object's ``state_dict`` has called that of the Loop which is saving it."""


class RunEnding(HasState, Protocol):
    """What a checkpoint needs from ``loop/finalization.py``."""

    is_applied: bool
    has_stages: bool

    def apply(self) -> None: ...

    def undo(self) -> None: ...


def check_format(state: Any) -> None:
    """Raise unless ``state`` is a checkpoint that this release can read."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise CheckpointError("This is not a torchpipe checkpoint. For plain weights, use tp.models.load_weights.")
    if state["version"] > VERSION:
        raise CheckpointError(
            f"This checkpoint has format version {state['version']}, which is newer than this torchpipe's {VERSION}. "
            f"Upgrade torchpipe to {state.get('torchpipe', 'a later release')}."
        )


class Snapshot:
    """The state tree of one run.

    Attributes:
        recorder: The Recorder of the Loop's History.
        hparams: The Loop's hyperparameters.
        script: The script's settings. It is empty until ``note_script``, and so are the next two.
        variables: The plain values in the user's code.
        data: For each Epoch, the DataDescription with the checksums of its data.
        schedules: For each optimizer, the classes of its schedulers.
        extras: Further parts of the run, by their key in a checkpoint.
    """

    def __init__(self, stages: list[Plan], run: Run, recorder: Any, ending: RunEnding) -> None:
        self.run = run
        self.recorder = recorder
        self.ending = ending
        self.nodes = [node for stage in stages for node in nodes_of(stage)]
        self.entries = [entry for node in self.nodes for entry in entries_of(node)]
        self.stage_names = stage_names(stages)
        self.objects = Objects()
        self.hparams: Mapping[str, Any] = {}
        self.script = Script([], {}, {})
        self.variables = Variables([], self.objects)
        self.data: dict[str, Any] = {}
        self.schedules: dict[str, list[str]] = {}
        self.extras: dict[str, HasState] = {"history": recorder}
        self._is_collecting = False

    @property
    def process_group(self) -> ProcessGroup:
        return self.nodes[0].scope.process_group

    def note_script(self) -> None:
        """Record how the script has built the run. Call this before anything is loaded or trained."""
        self.script = Script(self.nodes, self.objects.modules(), self.hparams)
        self.variables = Variables(self.nodes, self.objects)
        self.data = {node.plan.scope.name: node.cursor.describe() for node in self.nodes if is_pass(node)}

    def describe(self) -> dict[str, dict[str, Any]]:
        """The description of the script: see ``description.py``."""
        return self.script.describe() | self.objects.describe()

    def check_storable(self) -> None:
        """Raise if the run has state that no checkpoint would hold."""
        for node in self.nodes:
            _check_no_hidden_chain(node)
        with self._collecting():
            self._collect(_Encoder(copy=False))

    @contextlib.contextmanager
    def taken(self, copy: bool = False) -> Iterator[dict[str, Any]]:
        """The checkpoint. Without ``copy`` it refers to live tensors, and is valid inside the block only."""
        with self._collecting(), contextlib.ExitStack() as stack:
            if self.ending.is_applied:  # a run that is extended continues from the state before `end_run`
                self.ending.undo()
                stack.callback(self.ending.apply)
            yield self._collect(_Encoder(copy))

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        if self._is_collecting:
            problem = "An object in this Loop holds the Loop's own state in its state_dict."
            raise _RecursiveState(problem, "Leave that out.")
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False

    def _collect(self, encoder: "_Encoder") -> dict[str, Any]:
        run, tracked, group = self.run, self.objects.named, self.process_group
        names, parameters = self.objects.parameter_names(), self.objects.parameters()
        operators = self._operator_states(encoder, {parameter: number for number, parameter in enumerate(parameters)})
        objects = {name: _object_state(each, encoder) for name, each in tracked.items()}
        for name, module in self.objects.modules().items():
            objects[name]["weights"] = tie(objects[name]["weights"], module)
        of_this_rank = {
            "generators": rng_state.get_state(),
            "operators": operators,
            "objects": {name: objects[name] for name in tracked if group.data_rank and tracked[name].per_rank},
            "variables": encoder.encode(self.variables.state_dict(), "a variable"),
            "evaluations": run.evaluations,
            "stopped by": [name for name, node in self.script.nodes.items() if node in run.stopped_by],
        }
        state = {
            "format": FORMAT,
            "version": VERSION,
            "torchpipe": __version__,
            "position": {name: getattr(run, name) for name in (*POSITION, "seconds", "first_dropped")}
            | {"updates": run.attempts},
            "objects": objects,
            "trains": self.objects.trained_modules(),
            "chain": [(entry.name, entry.log) for entry in self.entries],
            "ranks": group.gather(of_this_rank),
            "round": encoder.encode(storable_part(run.metrics_buffer.epoch_values), "the epoch's summaries"),
            "directions": self.recorder.known_directions(),
            "script": {
                "settings": self.describe(),
                "stages": self.stage_names,
                "data": {name: description.unchanged() for name, description in self.data.items()},
                "schedules": self.schedules,
                "parameters": list(map(names.of.get, parameters)),
            },
        }
        extras = self.extras | ({"ending": self.ending} if self.ending.has_stages else {})
        state |= {key: encoder.encode(extra.state_dict(), key) for key, extra in extras.items()}
        return state | ({"shards": encoder.shards} if encoder.shards else {})

    def _operator_states(self, encoder: "_Encoder", numbers: dict[Tensor, int]) -> list[Any]:
        """The state of each entry. Other ranks have None where rank 0's state serves for all."""
        states = []
        for index, entry in enumerate(self.entries):
            shards_before = len(encoder.shards)
            parameters = numbers if entry.may_hold_parameters else None
            state = encoder.encode(entry.holder.state_dict(), f"{entry.name} (#{index})", numbered=parameters)
            is_needed = self.process_group.data_rank == 0 or entry.per_rank or len(encoder.shards) > shards_before
            states.append(state if is_needed else None)
        return states


class _Encoder:
    """Encodes states with their tensors on the CPU, so that the file opens on any machine.

    Attributes:
        shards: The sharded tensors. They are kept apart, so that each rank can write its own part.
    """

    def __init__(self, copy: bool) -> None:
        self._copy = copy
        self.shards: dict[str, Tensor] = {}
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # the source is kept, to keep its address

    def encode(self, value: Any, owner: str, to_device: bool = True, numbered: dict[Tensor, int] | None = None) -> Any:
        """With ``to_device``, loading moves the tensors that were on a device back to it."""
        numbers = itertools.count()

        def tensor(found: Tensor) -> Any:
            if is_sharded(found):
                key = f"{owner}/{next(numbers)}"
                self.shards[key] = found.clone() if self._copy else found
                return {TAG: "shard", "key": key, "shape": tuple(found.shape), "dtype": found.dtype}
            on_cpu = self._on_cpu(found)
            return {TAG: "on device", "value": on_cpu} if to_device and not found.is_cpu else on_cpu

        return encode(value, owner, tensor, numbered)

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        """A tensor that has several names, as a tied weight does, is copied once."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.to("cpu", copy=self._copy)
        if tensor.is_cpu and not self._copy:
            return tensor
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
        if key not in self._copies:
            self._copies[key] = tensor, tensor.to("cpu", copy=True)
        return self._copies[key][1]


def header_of(tracked: Tracked) -> dict[str, Any]:
    """The keys by which an object is recognised in a checkpoint."""
    return {
        "type": type(tracked.value).__name__,
        "roles": list(dict.fromkeys(tracked.roles)),
        "found": tracked.is_found,
    }


def _object_state(tracked: Tracked, encoder: _Encoder) -> Any:
    if not tracked.is_left_out:
        try:
            return encoder.encode(header_of(tracked) | tracked.state(), tracked.name, tracked.loads_to_device)
        except _RecursiveState:
            if not tracked.is_found:
                raise
            tracked.is_left_out = True  # the objects inside it are found on their own
        except Exception as error:
            error.add_note(f"torchpipe: in the state of {tracked.name}, which each checkpoint holds")
            raise
    return header_of(tracked) | {"left out": True}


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
