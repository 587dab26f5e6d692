"""Private names that are also stored formats. Files that a release wrote hold them, so none may be renamed freely.

Checkpoints hold:

- the class name of each operator, in running order (``state/entries.py``);
- the names of the attributes in which operators hold modules and optimizers, such as ``optimizer`` and ``restore``;
- the keys that each ``state_dict`` spells out, those of the readers in ``data/`` among them;
- the attributes that an accumulator's ``reset`` assigns, such as ``summaries`` and ``batches``.

A Feed cache's file name is a digest of the class name and the attributes of ``data/table.py``'s ``Table``. Its key is
a digest of the transform: for an operator, of its module path, class name and attributes.

A pickled chain holds the module path, class name and attributes of each operator. A pickled Feed holds those of
``Settings``, ``Passes``, ``Transfer`` and ``Table``, and the fields of ``Settings`` in their order. Pickled models and
recipes name ``layers.blocks``, ``losses``, ``models.surgery._stay_in_eval``, ``recipes.steps`` and ``detection``.

The tests open files of each kind. Where a name has to change, add it to a table below.
"""

import importlib
import sys
import types
from typing import Any

# The attributes that torchpipe keeps on every operator. No attribute of a user's own is named like this.
WRITTEN = "__written__"
RUNNER = "__runner__"
NODE = "__node__"
ARGUMENTS = "__arguments__"

# Each module path in the pickles of an earlier release, with the modules that hold its names now.
_MOVED_MODULES = {
    "base": (),
    "base.blocks": ("state.packed_list",),
    "base.codec": ("utils.state_dicts",),
    "base.errors": ("utils.errors",),
    "base.nested": ("utils.nested",),
    "checkpoint": (),
    "checkpoint.folder": ("storage.run_folder",),
    "conditions": ("ops.wrappers",),
    "core.accumulator": ("ops.accumulators",),
    "core.errors": ("utils.errors",),
    "core.place": ("core.node",),
    "core.state": ("utils.state_dicts",),
    "loggers.table": ("loggers.local",),
    "loggers.tensorboard": ("loggers.local",),
    "pytorch.averaging": ("pytorch",),
    "pytorch.gradients": ("pytorch",),
    "pytorch.optimize": ("pytorch",),
    "pytorch.per_update": ("pytorch",),
    "pytorch.schedule": ("pytorch",),
    "run": (),
    "run.epoch": ("loop.epoch",),
    "run.folder": ("storage.run_folder",),
    "run.history": ("report.history",),
    "run.loop": ("loop.loop",),
    "stages": ("ops.stages",),
    "stateful": ("core.stateful",),
}
# A cache key names the module of each operator in a Feed's transform by its first path.
_DIGESTED_MODULES = {
    "torchpipe.ops.flow": "torchpipe.flow",
    "torchpipe.optim.gradients": "torchpipe.pytorch.gradients",
    "torchpipe.core.stateful": "torchpipe.stateful",
}
_RENAMED_ATTRIBUTES = {
    "Operation": {"_written": WRITTEN},
    "Step": {"_forward": "_Step__forward", "_device": "_Step__device"},
}


def alias_moved_modules() -> None:
    """Let pickles find the classes that they name by an earlier path."""
    for earlier, homes in _MOVED_MODULES.items():
        sys.modules[f"torchpipe.{earlier}"] = _MovedModule(f"torchpipe.{earlier}", homes)

    vars(sys.modules["torchpipe.core.operation"])["_Skip"] = sys.modules["torchpipe.core.node"].Skip


class _MovedModule(types.ModuleType):
    def __init__(self, name: str, homes: tuple[str, ...]) -> None:
        super().__init__(name)
        self._homes = homes

    def __getattr__(self, name: str) -> Any:
        for home in () if name.startswith("__") else self._homes:
            if hasattr(module := importlib.import_module(f"torchpipe.{home}"), name):
                return getattr(module, name)
        raise AttributeError(name)


def digested_module(module: str) -> str:
    """The path under which a module counts in a cache key."""
    return _DIGESTED_MODULES.get(module, module)


def upgraded(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled operator's attributes under today's names."""
    if WRITTEN in attributes:
        return attributes
    renamed: dict[str, str] = {}
    for base in kind.__mro__:
        if base.__module__.startswith("torchpipe."):
            renamed |= _RENAMED_ATTRIBUTES.get(base.__name__, {})
    return {renamed.get(name, name): value for name, value in attributes.items()}


def as_digested(attributes: dict[str, Any]) -> list[tuple[str, Any]]:
    """An object's attributes as a cache's key has them."""
    kept = ((name, value) for name, value in attributes.items() if name not in (RUNNER, ARGUMENTS))
    return [("_written" if name == WRITTEN else name, value) for name, value in kept]
