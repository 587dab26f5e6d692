"""Bringing checkpoints of formats 1 and 2 up to format 3."""

import io
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

State = Mapping[str, Any]


def upgraded(state: State, script: State) -> State:
    """``state`` as this release would have written it, as far as that can be known. ``state`` is not changed.

    ``script`` has facts about the run that resumes, which stand in for what format 1 did not record: its ``stages``,
    ``parameters`` and ``objects``, and whether it ``plans updates``.
    """
    if state["version"] == 1:
        state = _from_format_1(state, script)
    if state["version"] == 2:
        state = _from_format_2(state)
    return state


def scheduler_arguments(state: Any, names: Collection[str]) -> dict[str, Any]:
    """The arguments among ``names`` that a scheduler's state shows. Format 1 has no other record of its settings."""
    derived = ("base_lrs", "base_values", "last_epoch", "optimizer")
    return {name: state[name] for name in names if name in state and name not in derived} if type(state) is dict else {}


def _from_format_1(state: State, script: State) -> State:
    def schedule(old: State) -> State:
        ticks = (old["made"] or {}).get("last_epoch", 0)
        # fit(validate_every=...) planned whole epochs where it now plans updates, so the saved total has to stay.
        return {"ticks": ticks, "keeps_total": script["plans updates"], "built": None, "progress": None}

    additions: dict[str, Callable[[State], State]] = {
        "total made latest": schedule,
        "batch summary generators data buffers": lambda _: {"weighs_by_size": True, "capture": None},  # an Epoch
        "seen unit weight gradients scaler": lambda _: {"shortfall": None},  # an update
        "best seen written_at": lambda old: {"values": (*[None] * (len(old["written_at"]) - 1), old["best"])},  # a Save
    }
    objects = {name: _object_from_format_1(name, old, script["objects"]) for name, old in state["objects"].items()}
    # Objects in closures and containers were not saved, so their absence is no edit.
    found = {name: own for name, own in script["objects"].items() if own["found"] and name not in objects}
    objects |= {name: {**own, "left out": True} for name, own in found.items()}
    ranks = [{"objects": {}, **rank} for rank in state["ranks"]]
    return {
        "journal": None,
        "recovery": {"repeats": {}},
        "rates": {},
        **state,
        "version": 2,
        "position": {"cut_stage": None, **state["position"]},
        "objects": objects,
        "ranks": _with_operators(ranks, {keys: _adding(make) for keys, make in additions.items()}),
        "script": {"stages": script["stages"], "parameters": script["parameters"], "arguments": {}, "schedules": {}},
    }


def _object_from_format_1(name: str, old: State, objects: State) -> State:
    new: dict[str, Any] = {"roles": [name], "found": False}
    if "weights" in old:
        new |= {"resized": None, "masked": {}}
    elif "built with" in old:
        optimizers = (each for each in objects.values() if name in each["roles"] and "defaults" in each)
        own: State = next(optimizers, {"defaults": {}, "settings": [], "loose at": []})
        # Only the optimizer's defaults were recorded. A group that uses a default was built with the recorded one.
        defaults = {key: tuple(value) if type(value) is list else value for key, value in own["defaults"].items()}
        settings = [dict(group) for group in own["settings"]]
        for group in settings:
            for key in group.keys() & defaults.keys() & old["built with"].keys():
                if not torch.is_tensor(defaults[key]) and group[key] in (defaults[key], own["defaults"][key]):
                    group[key] = old["built with"][key]
        members = [[None] * len(shapes) for shapes in old["shapes"]]  # parameters had no names
        new |= {"members": members, "settings": settings, "loose at": own["loose at"]}
        new["built"] = {"members": members, "settings": settings}
    return {**new, **old}


def _from_format_2(state: State) -> State:
    script = dict(state["script"])
    settings: dict[str, Any] = {"hparams": script.pop("hparams")} if "hparams" in script else {}
    stopped_by = []
    for kind, operators in script.pop("arguments").items():
        for number, arguments in enumerate(operators, 1):
            name = f"{kind}#{number}" if number > 1 else kind
            # Accuracy's threshold was 0 by default, so a recorded 0 does not say that the script gave one.
            settings[name] = {key: value for key, value in arguments.items() if (key, value) != ("threshold", 0.0)}
            # Only the text of the reason tells which operator stopped the run. It begins with the class's name.
            if kind.rpartition("/")[2] == (state["position"]["stop_reason"] or "").partition(":")[0]:
                stopped_by.append(name)

    objects = {name: dict(old) for name, old in state["objects"].items()}
    for name, each in objects.items():
        if "built" in each and "shapes" in each:  # an optimizer
            built = each.pop("built")
            each["built members"] = built["members"]
            groups = enumerate(built["settings"])
            settings[name] = {f"{number}.{key}": value for number, group in groups for key, value in group.items()}
        elif "built" in each:  # a scheduler
            settings[name] = each.pop("built")

    changes = {
        "best misses best_weights": _adding(lambda _: {"best_others": None}),  # an EarlyStop
        "own others": _adding(lambda _: {"blocks": [], "learned": []}),  # a torchmetrics metric
        "batches on_cpu device_bytes": _with_sample_counts,  # a Collect
    }
    ranks = [{"variables": {}, "evaluations": 0, "stopped by": stopped_by, **rank} for rank in state["ranks"]]
    return {
        "directions": {},
        **state,
        "version": 3,
        "objects": objects,
        "ranks": _with_operators(ranks, changes),
        "script": {"data": {}, **script, "settings": settings},
    }


def _adding(make: Callable[[State], State]) -> Callable[[State], State]:
    return lambda old: {**make(old), **old}


def _with_operators(ranks: list[dict[str, Any]], changes: Mapping[str, Callable[[State], State]]) -> list[State]:
    """Apply each change to the dicts in the operators' states that have all its keys.

    An operator's name would not tell: a subclass has another name, and may nest its base's state in its own.
    """

    def changed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(changed, value))
        if type(value) is not dict:
            return value
        change = next((change for keys, change in changes.items() if value.keys() >= set(keys.split())), None)
        return {key: changed(item) for key, item in value.items()} if change is None else change(value)

    return [{**rank, "operators": changed(rank["operators"])} for rank in ranks]


def _with_sample_counts(collect: State) -> State:
    """Format 1 has entries ``(batch, rank, data)``. Format 2 keeps those of a pass that began in format 1."""

    def completed(entries: list[Any]) -> list[Any]:
        return [(*entry[:2], None, entry[2]) if len(entry) == 3 else entry for entry in entries]

    def repacked(block: State) -> State:
        entries, tensors = torch.load(io.BytesIO(block["packed"].numpy().tobytes()), weights_only=True)
        torch.save((completed(entries), tensors), file := io.BytesIO())
        return {**block, "packed": torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()}

    blocks = {"blocks": list(map(repacked, collect["blocks"]))} if "blocks" in collect else {}
    return {**collect, "batches": completed(collect["batches"]), **blocks}
