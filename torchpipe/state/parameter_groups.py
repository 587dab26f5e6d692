"""Matching an optimizer's parameter groups with those in a checkpoint. Both the run and an edit may change them."""

import itertools
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchpipe.state.tracked import WEIGHTS_ONLY, Saved
from torchpipe.state.tracked_modules import ParameterNames
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.gradients import parameters_of

Group = dict[str, Any]


class GroupMatch:
    """Which parameters each of an optimizer's groups is to hold, so that the saved state fits.

    Attributes:
        members: The parameters of each group.
        sources: For each group, the number of the saved group that it continues.
        is_regrouped: The script has put other parameters in the groups than the checkpoint's script did.
    """

    def __init__(self, optimizer: Any, built_groups: list[Group], saved: Saved, names: ParameterNames) -> None:
        self._optimizer = optimizer
        self._saved = saved
        self._built = [list(group["params"]) for group in built_groups]
        self._saved_members = [list(map(names.parameter, group)) for group in saved["members"]]
        self._saved_built = [list(map(names.parameter, group)) for group in saved["built members"]]
        self.members = [list(group["params"]) for group in optimizer.param_groups]
        self.sources: list[int | None] = list(range(len(self.members)))
        self.is_regrouped = False

    def match_unedited(self, owner: str) -> bool:
        """Take the saved groups, if the script has built the same groups as the checkpoint's script."""
        saved = self._saved_members
        if list(map(set, self._built)) in (list(map(set, saved)), list(map(set, self._saved_built))):
            self.members = [self._completed(number, owner) for number in range(len(saved))]
            self.sources = [number if number < len(saved) else None for number in range(len(self._built))]
            return True
        # If no parameter is known by name, only their positions tell them apart.
        return all(member is None for member in itertools.chain(*saved)) and self._has_saved_shapes()

    def _completed(self, number: int, owner: str) -> list[Tensor]:
        """A saved group. An unknown parameter is taken by its position, as when the run has replaced a parameter."""
        own = self.members[number] if number < len(self.members) else []
        members = []
        for position, (member, shape) in enumerate(zip(self._saved_members[number], self._saved["shapes"][number])):
            if member is None and position < len(own) and tuple(own[position].shape) == shape:
                member = own[position]
            if member is None:
                raise CheckpointError(
                    f"The run has given {owner} a parameter of shape {shape} that this script has not built yet.",
                    "Build it before the Loop, in a module or in a variable of the function that adds it. "
                    + WEIGHTS_ONLY,
                )
            members.append(member)
        return members

    def _has_saved_shapes(self) -> bool:
        shapes = self._saved["shapes"]
        pairs = zip(itertools.chain(*self.members), itertools.chain(*shapes))
        has_same_lengths = list(map(len, shapes)) == list(map(len, self.members))
        return has_same_lengths and all(is_lazy(own) or tuple(own.shape) == shape for own, shape in pairs)

    def regroup(self) -> bool:
        """Take the script's groups, then what is left of those that the run added. False if the state cannot follow."""
        state = self._saved["state"]
        has_torchs_layout = isinstance(state, dict) and state.keys() == {"state", "param_groups"}
        has_names = any(itertools.chain(*self._saved["members"]))
        if not (has_names and has_torchs_layout and all(isinstance(key, int) for key in state["state"])):
            return False
        self.is_regrouped = True
        homes = {parameter: number for number, group in enumerate(self._saved_members) for parameter in group}
        self.members = list(self._built)
        self.sources = [next((homes[p] for p in group if p in homes), None) for group in self.members]
        taken = set(itertools.chain(*self.members))
        for number, group in list(enumerate(self._saved_members))[len(self._saved_built) :]:
            if rest := [parameter for parameter in group if parameter is not None and parameter not in taken]:
                self.members.append(rest)
                self.sources.append(number)
        return True

    def saved_parameters(self) -> list[Tensor | None]:
        """The parameter at each position of the saved optimizer."""
        return list(itertools.chain(*(self._saved_members if self.is_regrouped else self.members)))

    def state(self) -> Any:
        """The saved state, renumbered for the optimizer's present groups. A new parameter has no state."""
        saved = self._saved["state"]
        if not self.is_regrouped:
            return saved
        old_numbers = itertools.chain(*(group["params"] for group in saved["param_groups"]))
        kept = dict(zip(self.saved_parameters(), map(saved["state"].get, old_numbers)))
        groups = self._optimizer.state_dict()["param_groups"]
        numbers = zip(parameters_of(self._optimizer), itertools.chain(*(group["params"] for group in groups)))
        state = {number: kept[parameter] for parameter, number in numbers if kept.get(parameter) is not None}
        for group, source in zip(groups, self.sources):
            if source is not None:
                group |= {
                    key: each for key, each in saved["param_groups"][source].items() if not key.startswith("param")
                }
        return {"state": state, "param_groups": groups}


def copy_group(group: Group) -> Group:
    """A copy that later changes to the group do not reach. A learning rate in a tensor is copied as a number."""
    rate = {"lr": float(group["lr"])} if isinstance(group.get("lr"), Tensor) else {}
    return {**group, **rate, "params": list(group["params"])}
