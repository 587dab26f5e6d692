"""An optimizer in a checkpoint: its state, which parameters are in which group, and the groups' settings."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchpipe.optim.schedule import set_rate
from torchpipe.state.edits import Edits
from torchpipe.state.scheduler_states import load_stored_state, provided_by_script, restorable_state
from torchpipe.state.settings import Edit, edits_between, plain_among
from torchpipe.state.tracked import WEIGHTS_ONLY, Saved, Tracked
from torchpipe.state.tracked_modules import refill
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import keep_state_dtypes, parameters_of

Name = tuple[str, str]
"""A parameter's name: the object that holds it, and its key there."""
Group = dict[str, Any]

# A run often sets these itself, and the script's values are settings all the same.
_OFTEN_SET = ("lr", "weight_decay")
# With another value of these, torch's optimizers keep other tensors for each parameter.
_OF_THE_LAYOUT = ("amsgrad", "centered")


class Register(Protocol):
    """The names of all parameters in a run."""

    def name_of(self, parameter: Tensor) -> Name | None: ...

    def called(self, name: Name | None) -> Tensor | None:
        """The parameter that has this name in the checkpoint that is being loaded."""

    def is_loose(self, parameter: Tensor) -> bool:
        """Whether it is in none of the modules that the operators name."""


class TrackedOptimizer(Tracked):
    """An optimizer, and its groups as the script built them.

    Attributes:
        launched: Copies of those groups.
        edits: For each of them, how it differs from the saved group that it continues.
        is_regrouped: The script has put other parameters in its groups than the checkpoint's script did.
        recast: The parameters that have another dtype than in the checkpoint. Their state follows them.
    """

    goes_to_device = per_rank = False

    def __init__(self, value: Any, register: Register) -> None:
        super().__init__(value)
        self._register = register
        self.launched = [copy_of(group) for group in value.param_groups]
        self.edits: list[list[Edit]] = []
        self.is_regrouped = False
        self.recast: set[Tensor] = set()
        self._was_blank = not getattr(value, "state", None)
        self._provided = provided_by_script(value)
        self._built = [_settings(group) for group in value.param_groups]
        self._built_members: list[list[Name | None]] | None = None
        self._members: list[list[Tensor]] = []  # as the checkpoint has them
        self._sources: list[int | None] = []  # the saved group that each of its own continues

    def note_members(self) -> None:
        """All parameters have their names."""
        if self._built_members is None:
            self._built_members = self._names()

    def _names(self) -> list[list[Name | None]]:
        return [list(map(self._register.name_of, group["params"])) for group in self.value.param_groups]

    def loose(self) -> list[Tensor]:
        """Its parameters that are in no known module, such as a learned temperature."""
        return list(filter(self._register.is_loose, parameters_of(self.value)))

    def state(self) -> dict[str, Any]:
        optimizer = self.value
        parameters = enumerate(parameters_of(optimizer))
        return {
            "state": restorable_state(optimizer, self._provided),
            "shapes": _shapes(optimizer),
            "loose": self.loose(),
            "loose at": [position for position, parameter in parameters if self._register.is_loose(parameter)],
            "members": self._names(),
            "settings": [_settings(group) for group in optimizer.param_groups],
            "built": {"members": self._built_members, "settings": self._built},
        }

    def fits(self, saved: Saved, edits: Edits) -> bool:
        self.edits = []
        self.is_regrouped = False
        if not super().fits(saved, edits) or not self._finds_members(saved, edits):
            self.check_can_start_afresh()
            return False
        self.edits = [self._edits_of(number, saved) for number in range(len(self.launched))]
        numbered = [(number, str(edit)) for number, found in enumerate(self.edits) for edit in found]
        for edit in dict.fromkeys(edit for _, edit in numbered):
            groups = [str(number) for number, other in numbered if other == edit]
            where = "" if len(groups) == len(self.launched) else f" in group {', '.join(groups)}"
            edits.conflict(f"{self.name} has {edit}{where}")
        return True

    def check_can_start_afresh(self) -> None:
        """An optimizer such as Lookahead has copied the weights, and would pull the trained ones back to those."""
        if not self._was_blank and not self.is_found:
            raise CheckpointError(
                f"{self.name} cannot carry on from the checkpoint, and has made its state from untrained weights.",
                "Load the weights with tp.load_checkpoint before you build it, and start a new run folder.",
            )

    def _finds_members(self, saved: Saved, edits: Edits) -> bool:
        """Work out what its groups are to hold. False if its state cannot be carried over to them."""
        own = [list(group["params"]) for group in self.value.param_groups]
        difference = f"{self.name} holds other parameters or groups than in the checkpoint"
        self._members = own
        self._sources = list(range(len(own)))
        if "members" not in saved:
            if not _same_shapes(saved["shapes"], _shapes(self.value)):
                self._differs(difference, edits)
                return False
            return True
        members = self._resolved(saved["members"])
        launched = [set(group["params"]) for group in self.launched]
        if launched in (list(map(set, members)), list(map(set, self._resolved(saved["built"]["members"])))):
            self._members = [self._whole(group, number, saved) for number, group in enumerate(members)]
            self._sources = [number if number < len(members) else None for number in range(len(launched))]
            return True
        if _same_shapes(saved["shapes"], _shapes(self.value)) and not any(map(_any_known, members)):
            return True  # nothing but their positions tells these parameters apart
        self._differs(difference, edits)
        if not edits.are_allowed or not _is_by_number(saved["state"]):
            return False
        self._regroup(members, len(saved["built"]["members"]))
        return True

    def _resolved(self, names: list[list[Name | None]]) -> list[list[Tensor | None]]:
        return [list(map(self._register.called, group)) for group in names]

    def _whole(self, members: list[Tensor | None], number: int, saved: Saved) -> list[Tensor]:
        """One that has no name is the one at its position, as where the run has replaced a parameter by its like."""
        groups = self.value.param_groups
        own = groups[number]["params"] if number < len(groups) else []
        whole = []
        for position, (member, shape) in enumerate(zip(members, saved["shapes"][number])):
            if member is None and position < len(own) and tuple(own[position].shape) == shape:
                member = own[position]
            if member is None:
                raise CheckpointError(
                    f"The run has given {self.name} a parameter of shape {shape} that this script has not built yet.",
                    "Build it before the Loop, in a module or in a variable of the function that adds it. "
                    + WEIGHTS_ONLY,
                )
            whole.append(member)
        return whole

    def _regroup(self, members: list[list[Tensor | None]], built: int) -> None:
        """The script's groups, and after them what is left of those that the run has added."""
        self.is_regrouped = True
        homes = {parameter: number for number, group in enumerate(members) for parameter in group}
        self._members = [list(group["params"]) for group in self.launched]
        self._sources = [next((homes[p] for p in group if p in homes), None) for group in self._members]
        taken = set(itertools.chain(*self._members))
        for number, group in list(enumerate(members))[built:]:
            if rest := [parameter for parameter in group if parameter is not None and parameter not in taken]:
                self._members.append(rest)
                self._sources.append(number)

    def _edits_of(self, number: int, saved: Saved) -> list[Edit]:
        source = self._sources[number]
        if "built" not in saved:
            defaults = plain_among(getattr(self.value, "defaults", {}))
            return edits_between(saved["built with"], defaults)
        if source is None:
            return []
        now = saved["settings"][source]
        built = saved["built"]["settings"][source] if source < len(saved["built"]["settings"]) else now
        running = {edit.key for edit in edits_between(built, now)}.difference(_OFTEN_SET)
        # An optimizer that has already run, as in a notebook, has the values that it was saved with.
        new = {edit.key for edit in edits_between(now, self._built[number])}
        return [edit for edit in edits_between(built, self._built[number]) if edit.key in new - running]

    def reshape(self, saved: Saved, undo: contextlib.ExitStack) -> None:
        self.keep_groups(undo)
        groups = self.value.param_groups
        del groups[len(self._members) :]
        for group, members in zip(groups, self._members):
            group["params"][:] = members
        for members in self._members[len(groups) :]:
            self.value.add_param_group({"params": list(members)})
        held = set(parameters_of(self.value))
        if isinstance(state := getattr(self.value, "state", None), dict):
            undo.callback(refill, state, dict(state))
            for parameter in [key for key in state if isinstance(key, Tensor) and key not in held]:
                del state[parameter]

    def keep_groups(self, undo: contextlib.ExitStack) -> None:
        groups = self.value.param_groups
        undo.callback(groups.__setitem__, slice(None), list(groups))
        for group in groups:
            undo.callback(reset, group, copy_of(group))

    def load(self, saved: Saved) -> None:
        state = self._renumbered(saved) if self.is_regrouped else saved["state"]
        load_stored_state(self.value, state)
        keep_state_dtypes(self.value, state, self.recast)
        loose = self.loose()
        if self.is_regrouped or "loose at" in saved:
            members = list(itertools.chain(*(self._resolved(saved["members"]) if self.is_regrouped else self._members)))
            loose = [members[position] for position in saved["loose at"]]
        for parameter, loaded in zip(loose, saved["loose"]):
            if parameter is not None:
                parameter.detach().copy_(loaded)

    def _renumbered(self, saved: Saved) -> dict[str, Any]:
        """The saved state for the groups that it now has. A parameter that is new has none."""
        old_groups = saved["state"]["param_groups"]
        old = itertools.chain(*(group["params"] for group in old_groups))
        kept = dict(zip(itertools.chain(*self._resolved(saved["members"])), map(saved["state"]["state"].get, old)))
        groups = self.value.state_dict()["param_groups"]
        numbers = zip(parameters_of(self.value), itertools.chain(*(group["params"] for group in groups)))
        state = {number: kept[parameter] for parameter, number in numbers if kept.get(parameter) is not None}
        for group, source in zip(groups, self._sources):
            if source is not None:
                group |= {key: value for key, value in old_groups[source].items() if not key.startswith("param")}
        return {**saved["state"], "state": state, "param_groups": groups}

    def take_edits(self) -> None:
        """It is loaded. Give it the script's values where those were edited; the rate is for the schedules to set."""
        optimizer = self.value
        for group, launched, found in zip(optimizer.param_groups, self.launched, self.edits):
            for edit in found:
                if edit.key != "lr" and edit.key in launched:
                    group[edit.key] = launched[edit.key]
                if edit.key in _OF_THE_LAYOUT:
                    for parameter in group["params"]:
                        optimizer.state.pop(parameter, None)

    def keep_saved_settings(self, saved: Saved) -> None:
        """An optimizer that has run in this process no longer shows how it was built. The checkpoint does."""
        if "built" in saved:
            self._built[: len(saved["built"]["settings"])] = saved["built"]["settings"][: len(self._built)]

    @contextlib.contextmanager
    def groups_kept(self) -> Iterator[None]:
        """Loading replaces an optimizer's list of groups, which a wrapper may share with its inner optimizer."""
        groups = self.value.param_groups
        yield
        for group, loaded in zip(groups, [dict(group) for group in self.value.param_groups]):
            refill(group, loaded)
        if not isinstance(getattr(type(self.value), "param_groups", None), property):
            self.value.param_groups = groups


def _any_known(members: list[Tensor | None]) -> bool:
    return any(member is not None for member in members)


def copy_of(group: Group) -> Group:
    """A copy that no change to the group reaches. A rate in a tensor is a number there."""
    rate = {"lr": float(group["lr"])} if isinstance(group.get("lr"), Tensor) else {}
    return {**group, **rate, "params": list(group["params"])}


def reset(group: Group, copy: Group) -> None:
    """Give a group the content of a copy, and keep its list of parameters and any tensor that holds its rate."""
    kept = {key: group[key] for key in ("params", "lr") if key in group}
    refill(group, copy | kept)
    group["params"][:] = copy["params"]
    if "lr" in copy:
        set_rate(group, copy["lr"])


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Its ``lr`` is the rate from which any schedule starts."""
    settings = plain_among({key: value for key, value in group.items() if not key.startswith("param")})
    rate = group.get("initial_lr", group.get("lr"))
    settings.pop("initial_lr", None)
    return settings if rate is None else settings | {"lr": float(rate)}


def _is_by_number(state: Any) -> bool:
    """Whether a state has the layout of torch's own optimizers."""
    has_keys = isinstance(state, dict) and state.keys() == {"state", "param_groups"}
    return has_keys and all(isinstance(key, int) for key in state["state"])


def _shapes(optimizer: Any) -> list[list[Any]]:
    return [[None if is_lazy(p) else tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def _same_shapes(saved: list[list[Any]], own: list[list[Any]]) -> bool:
    pairs = zip(itertools.chain(*saved), itertools.chain(*own))
    return list(map(len, saved)) == list(map(len, own)) and all(ours in (theirs, None) for theirs, ours in pairs)
