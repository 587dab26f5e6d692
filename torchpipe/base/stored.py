"""Private names that are also stored formats. Files that a release wrote hold them, so none may be renamed freely.

Checkpoints hold:

- the class name of each operator, in running order (``checkpoint/snapshot.py``);
- the names of the attributes in which operators hold modules and optimizers, such as ``optimizer`` and ``restore``;
- the keys that each ``state_dict`` spells out, those of the readers in ``data/`` among them;
- the attributes that an accumulator's ``reset`` assigns, such as ``summaries`` and ``batches``.

A Feed cache's file name is a digest of the class name and the attributes of ``data/table.py``'s ``Table``. Its key is
a digest of the transform: for an operator, of its module path, class name and attributes.

A pickled chain holds the module path, class name and attributes of each operator. A pickled Feed holds those of
``Settings``, ``Passes``, ``Transfer`` and ``Table``, and the fields of ``Settings`` in their order.

The tests open files of each kind. Where a name has to change, add it to a table below.
"""

import importlib
import sys
from typing import Any

# The attributes that torchpipe keeps on every operator. No attribute of a user's own is named like this.
WRITTEN = "__written__"
RUNNER = "__runner__"
PLACE = "__place__"

_MOVED_MODULES = {
    "torchpipe.core.errors": "torchpipe.base.errors",
    "torchpipe.core.state": "torchpipe.base.codec",
    "torchpipe.run.folder": "torchpipe.checkpoint.folder",
    "torchpipe.run.history": "torchpipe.report.history",
}
_RENAMED_ATTRIBUTES = {
    "Operation": {"_written": WRITTEN},
    "Step": {"_forward": "_Step__forward", "_device": "_Step__device"},
}


def alias_moved_modules() -> None:
    """Let pickles find the classes that they name by an earlier path."""
    for earlier, now in _MOVED_MODULES.items():
        sys.modules[earlier] = importlib.import_module(now)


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
    return [("_written" if name == WRITTEN else name, value) for name, value in attributes.items() if name != RUNNER]
