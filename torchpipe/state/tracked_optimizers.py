"""Optimizers and schedulers in a checkpoint. Their states may hold functions, configurations and one another."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LambdaLR

from torchpipe.state.description import (
    TYPE,
    BuiltSettings,
    Edit,
    argument_names,
    edits_between,
    plain_among,
    scheduler_settings,
)
from torchpipe.state.edits import Edits
from torchpipe.state.parameter_groups import GroupMatch, copy_group
from torchpipe.state.rollback import Rollback, refill
from torchpipe.state.tracked import Saved, Tracked
from torchpipe.state.tracked_modules import Name, ParameterNames
from torchpipe.upgrade.checkpoints import scheduler_arguments
from torchpipe.utils.errors import CheckpointError, warn
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import keep_state_dtypes
from torchpipe.utils.nested import MAX_DEPTH, rebuild
from torchpipe.utils.rng_state import is_generator, set_state_of, state_of
from torchpipe.utils.sharding import shard_state_like_parameters, sharded_like
from torchpipe.utils.state_dicts import encode, has_state, is_optimizer, is_scheduler

# A run often sets these itself, but an edit of the script's values still counts.
_OFTEN_SET = ("lr", "weight_decay")
# With another value of these, torch's optimizers keep other tensors for each parameter.
_CHANGE_THE_STATE = ("amsgrad", "centered")

_AS_BUILT = "__torchpipe_as_built__"  # the placeholder for an object that the script builds again
_INNER = "__torchpipe_inner__"  # the key of an inner object's own state
_FIRST_USES = "__torchpipe_first_uses__"  # for each group of a LambdaLR, the first group with the same function
_CONTAINERS = (dict, list, tuple, collections.OrderedDict, collections.Counter, collections.defaultdict)
_MISSING: Any = object()


class TrackedOptimizer(Tracked):
    """Saves and loads an optimizer.

    Attributes:
        built_groups: Copies of its parameter groups as the script built them.
        groups: How its groups match the saved ones. ``fits`` sets this.
        edits: For each of the script's groups, how its settings differ from the saved ones.
        with_new_dtype: The parameters that have another dtype than in the checkpoint. Their state is cast too.
    """

    loads_to_device = per_rank = False
    groups: GroupMatch

    def __init__(self, value: Any, names: ParameterNames) -> None:
        super().__init__(value)
        self._names = names
        self.built_groups = [copy_group(group) for group in value.param_groups]
        self.built_settings = [_group_settings(group) for group in value.param_groups]
        self.built_members: list[list[Name | None]] | None = None  # set once all parameters have their names
        self.edits: list[list[Edit]] = []
        self.with_new_dtype: set[Tensor] = set()
        self._was_blank = not getattr(value, "state", None)
        self._placeholders = placeholders_in(value)

    def members(self) -> list[list[Name | None]]:
        return [list(map(self._names.of.get, group["params"])) for group in self.value.param_groups]

    def loose(self) -> dict[int, Tensor]:
        """By position, the parameters that are in no module of an operator, such as a learned temperature."""
        return {
            at: each for at, each in enumerate(parameters_of(self.value)) if each not in self._names.in_held_modules
        }

    def describe(self) -> dict[str, Any]:
        """Its settings as built, under keys such as ``0.lr`` for the first group."""
        groups = {f"{at}.{key}": value for at, group in enumerate(self.built_settings) for key, value in group.items()}
        return {TYPE: type(self.value).__name__, **groups}

    def state(self) -> dict[str, Any]:
        groups, loose = self.value.param_groups, self.loose()
        return {
            "state": restorable_state(self.value, self._placeholders),
            "shapes": [[None if is_lazy(each) else tuple(each.shape) for each in group["params"]] for group in groups],
            "loose": list(loose.values()),
            "loose at": list(loose),
            "members": self.members(),
            "built members": self.built_members,
            "settings": list(map(_group_settings, groups)),
        }

    def fits(self, saved: Saved, edits: Edits) -> bool:
        self.edits = []
        if not super().fits(saved, edits) or not self._match_groups(saved, edits):
            self.check_can_start_blank()
            return False
        self.edits = [self._edits_of(number, saved) for number in range(len(self.built_groups))]
        numbered = [(number, str(edit)) for number, found in enumerate(self.edits) for edit in found]
        for edit in dict.fromkeys(edit for _, edit in numbered):
            groups = [str(number) for number, other in numbered if other == edit]
            where = "" if len(groups) == len(self.built_groups) else f" in group {', '.join(groups)}"
            edits.conflict(f"{self.name} has {edit}{where}")
        return True

    def check_can_start_blank(self) -> None:
        """An optimizer such as Lookahead has copied the untrained weights, and would pull the model back to them."""
        if not self._was_blank and not self.is_found:
            raise CheckpointError(
                f"{self.name} cannot resume from the checkpoint, and has made its state from untrained weights.",
                "Load the weights with tp.load_checkpoint before you build it, and start a new run folder.",
            )

    def _match_groups(self, saved: Saved, edits: Edits) -> bool:
        self.groups = GroupMatch(self.value, self.built_groups, saved, self._names)
        if self.groups.match_unedited(self.name):
            return True
        self._conflict(f"{self.name} holds other parameters or groups than in the checkpoint", edits)
        return edits.are_allowed and self.groups.regroup()

    def _edits_of(self, number: int, saved: Saved) -> list[Edit]:
        source, own = self.groups.sources[number], self.built_settings[number]
        if source is None:
            return []
        at_checkpoint = saved["settings"][source]
        built = _built_settings(saved, source) or at_checkpoint
        set_by_run = {edit.key for edit in edits_between(built, at_checkpoint)}.difference(_OFTEN_SET)
        # An optimizer that has already run, as in a notebook, has the values that it was saved with.
        differing = {edit.key for edit in edits_between(at_checkpoint, own)}
        return [edit for edit in edits_between(built, own) if edit.key in differing - set_by_run]

    def snapshot_groups(self, rollback: Rollback) -> None:
        rollback.snapshot(self.value.param_groups)
        for group in self.value.param_groups:
            rollback.snapshot(group, group["params"], group.get("lr"))

    def reshape(self, saved: Saved, rollback: Rollback) -> None:
        self.snapshot_groups(rollback)
        groups, members = self.value.param_groups, self.groups.members
        del groups[len(members) :]
        for group, parameters in zip(groups, members):
            group["params"][:] = parameters
        for parameters in members[len(groups) :]:
            self.value.add_param_group({"params": list(parameters)})
        held = set(parameters_of(self.value))
        if isinstance(state := getattr(self.value, "state", None), dict):
            rollback.snapshot(state)
            for parameter in [key for key in state if isinstance(key, Tensor) and key not in held]:
                del state[parameter]

    def load(self, saved: Saved) -> None:
        state = self.groups.state()
        load_storable_state(self.value, state)
        keep_state_dtypes(self.value, state, self.with_new_dtype)
        shard_state_like_parameters(self.value)
        parameters = self.groups.saved_parameters()
        for position, values in zip(saved["loose at"], saved["loose"]):
            if (parameter := parameters[position]) is not None:
                parameter.detach().copy_(sharded_like(values, parameter))

    def apply_edits(self) -> None:
        """After loading, set the script's values where they were edited. ``LearningRates`` sets the learning rate."""
        for group, built, found in zip(self.value.param_groups, self.built_groups, self.edits):
            for edit in found:
                if edit.key != "lr" and edit.key in built:
                    group[edit.key] = built[edit.key]
                if edit.key in _CHANGE_THE_STATE:
                    for parameter in group["params"]:
                        self.value.state.pop(parameter, None)

    def keep_saved_settings(self, saved: Saved) -> None:
        """An optimizer that has run in this process no longer shows how it was built, but the checkpoint does."""
        self.built_settings = [_built_settings(saved, at) or own for at, own in enumerate(self.built_settings)]

    @contextlib.contextmanager
    def same_group_objects(self) -> Iterator[None]:
        """Keep the list of groups and its dicts, which loading replaces. A wrapper shares them with its optimizer."""
        groups = self.value.param_groups
        yield
        for group, loaded in zip(groups, [dict(group) for group in self.value.param_groups]):
            for key, own in group.items():
                # A learning rate that is a tensor was saved from the CPU, and a fused kernel needs it on its device.
                if isinstance(own, Tensor) and isinstance(loaded.get(key), Tensor):
                    loaded[key] = loaded[key].to(own.device)
            refill(group, loaded)
        if not isinstance(getattr(type(self.value), "param_groups", None), property):
            self.value.param_groups = groups


def _group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's plain values. ``lr`` is the learning rate from which any schedule starts."""
    settings = plain_among({key: value for key, value in group.items() if not key.startswith("param")})
    rate = group.get("initial_lr", group.get("lr"))
    settings.pop("initial_lr", None)
    return settings if rate is None else settings | {"lr": float(rate)}


def _built_settings(saved: Saved, group: int) -> dict[str, Any]:
    """The settings with which the checkpoint's script built a group. Empty if the run has added the group."""
    return {key.partition(".")[2]: value for key, value in saved["built"].items() if key.startswith(f"{group}.")}


class TrackedScheduler(Tracked):
    """Saves and loads a scheduler that the script has built.

    Attributes:
        edits: How its settings differ from the saved ones.
    """

    per_rank = False

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.settings = BuiltSettings(functools.partial(scheduler_settings, value))
        self.describe = self.settings.describe
        self.edits: list[Edit] = []
        self._placeholders = placeholders_in(value)

    def state(self) -> dict[str, Any]:
        return {"state": restorable_state(self.value, self._placeholders)}

    def fits(self, saved: Saved, edits: Edits) -> bool:
        self.edits = []
        if not super().fits(saved, edits):
            return False
        self.edits = self.settings.edits(saved_settings(saved["built"], saved["state"], self.value))
        return report_scheduler_edits(self.name, self.edits, edits)

    def load(self, saved: Saved) -> None:
        load_storable_state(self.value, saved["state"])
        self.settings.note_loaded(saved_settings(saved["built"], saved["state"], self.value))


def saved_settings(built: Mapping[str, Any] | None, state: Any, scheduler: Any) -> Mapping[str, Any]:
    """A scheduler's saved settings. If none were recorded, the arguments that its state shows."""
    return built or plain_among(scheduler_arguments(state, argument_names(type(scheduler))))


def report_scheduler_edits(name: str, found: list[Edit], edits: Edits) -> bool:
    """Returns whether the scheduler is still of the same class."""
    for edit in found:
        if edit.key == TYPE:
            edits.conflict_now(f"{name} is {edit.new} here, and {edit.old} in the checkpoint")
            return False
        edits.conflict(f"{name} has {edit}")
    return True


def storable_state(holder: Any, _outer: tuple[Any, ...] = ()) -> Any:
    """``holder.state_dict()``, with placeholders for the objects that a checkpoint cannot store."""
    state = _storable(holder.state_dict(), (*_outer, holder))
    if isinstance(functions := getattr(holder, "lr_lambdas", None), list) and isinstance(state, dict):
        state[_FIRST_USES] = list(map(functions.index, functions))
    return state


def placeholders_in(holder: Any) -> set[Any]:
    """The paths at which a new scheduler or optimizer holds functions and other objects that the script builds."""
    return set(_placeholder_paths(storable_state(holder)))


def restorable_state(holder: Any, placeholders: set[Any]) -> Any:
    """``storable_state``, or an error if the run has added an object that the script would not build again."""
    state = storable_state(holder)
    for path in _placeholder_paths(state):
        if path not in placeholders:
            what = f"a new function for group {path[-1]}" if _FIRST_USES in path else f"an object under {path[-1]!r}"
            raise CheckpointError(
                f"The run has given its {type(holder).__name__} {what}, which no checkpoint can store.",
                "Give it that from the start. A parameter group can wait there with its parameters frozen.",
            )
    return state


def _placeholder_paths(state: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The items of a list share one path, since such lists grow with the parameter groups."""
    if type(state) is str and state == _AS_BUILT:
        yield path
    elif isinstance(state, dict):
        yield from [path] * (_INNER in state)
        yield from ((*path, _FIRST_USES, group) for group in set(state.get(_FIRST_USES, ())))
        for key, item in state.items():
            yield from _placeholder_paths(item, (*path, key))
    elif type(state) in (list, tuple):
        for item in state:
            yield from _placeholder_paths(item, path)


def _storable(value: Any, holders: tuple[Any, ...], depth: int = 0) -> Any:
    if isinstance(value, (Tensor, str, bytes, int, float, range)) or value is None or depth > MAX_DEPTH:
        return value
    if isinstance(value, nn.Module) or is_optimizer(value) or any(value is holder for holder in holders):
        return _AS_BUILT  # these are saved on their own
    if is_generator(value):
        return {_INNER: state_of(value)}
    if is_scheduler(value) or (has_state(value) and not is_optimizer(holders[0])):
        return {_INNER: storable_state(value, holders)}
    if isinstance(value, Mapping):
        return _same_dict_type(value, {key: _storable(item, holders, depth + 1) for key, item in value.items()})
    if isinstance(value, Sequence) and not isinstance(value, collections.deque):
        items = [_storable(item, holders, depth + 1) for item in value]
        return tuple(items) if type(value) is tuple else rebuild(value, items) if hasattr(value, "_fields") else items
    try:
        encode(value, "")
    except CheckpointError:
        # Building an optimizer does not bring back what it keeps for its parameters, so that stays an error.
        return _AS_BUILT if callable(value) or not is_optimizer(holders[0]) else value
    return value


def _same_dict_type(mapping: Mapping[Any, Any], content: dict[Any, Any]) -> Any:
    if type(mapping) is collections.defaultdict:
        return collections.defaultdict(mapping.default_factory, content)
    kind: Any = type(mapping)
    return kind(content) if kind in _CONTAINERS else content


def load_storable_state(holder: Any, state: Any) -> None:
    """Load what ``storable_state`` returned."""
    if isinstance(state, dict) and _FIRST_USES in state:
        # A run that added groups has given its LambdaLR a function for each of them.
        state, functions = dict(state), holder.lr_lambdas
        first_uses = state.pop(_FIRST_USES)
        del functions[len(first_uses) :]
        for first in first_uses[len(functions) :]:
            if first == len(functions):
                _warn_lost(LambdaLR)
            functions.append(functions[min(first, len(functions) - 1)])
    holder.load_state_dict(_filled_in(state, holder.state_dict(), holder))


def _warn_lost(kind: type) -> None:
    warn(
        f"The {kind.__name__} held an object that is neither in the checkpoint nor in the script, and goes on without."
    )


def _filled_in(saved: Any, own: Any, holder: Any) -> Any:
    """``saved`` with its placeholders filled in from ``own``, which is the same part of the holder's present state."""
    if type(saved) is dict and _INNER in saved:
        if not (is_generator(own) or has_state(own)):
            return _filled_in(_AS_BUILT, _MISSING, holder)
        (set_state_of if is_generator(own) else load_storable_state)(own, saved[_INNER])
        return own
    if type(saved) is str and saved == _AS_BUILT:
        if own is _MISSING:
            _warn_lost(type(holder))
        return None if own is _MISSING else own
    if isinstance(saved, dict):
        known = own if isinstance(own, Mapping) else {}
        content = {key: _filled_in(item, known.get(key, _MISSING), holder) for key, item in saved.items()}
        return _same_config_type(_same_dict_type(saved, content), own)
    if type(saved) in (list, tuple):
        items = (_filled_in(item, other, holder) for item, other in zip(saved, _padded(own)))
        return _same_config_type(type(saved)(items), own)
    return saved


def _padded(own: Any) -> Iterator[Any]:
    """A list's items, and then its last item again, since such lists grow with the parameter groups."""
    last = _MISSING
    for last in own if isinstance(own, Sequence) and not isinstance(own, str) else ():
        yield last
    while True:
        yield last if isinstance(last, (dict, types.FunctionType)) else _MISSING


def _same_config_type(content: Any, own: Any) -> Any:
    """A configuration is a mapping or a list with a class of its own, whose attributes the holder may use."""
    if type(own) in _CONTAINERS or not isinstance(own, (Mapping, Sequence)) or isinstance(own, str):
        return content
    with contextlib.suppress(Exception):  # whatever that class raises, the plain content will do
        if isinstance(own, Mapping):
            if dict(own) == content:
                return own
            return rebuild(own, list(content.values())) if list(own) == list(content) else content
        return own if list(own) == list(content) else content
    return content
