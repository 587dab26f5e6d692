"""The public API and the direction of imports. ``python -m tests.test_package`` rewrites the pinned API."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchpipe as tp

PACKAGE = Path(tp.__file__).parent
PINNED = Path(__file__).with_name("public_api.txt")
LAYERS = [
    {"core"},
    {"steps", "flow", "pytorch", "accumulators", "metrics", "callbacks", "data", "loggers"},
    {"run", "distributed"},
    {"recipes", "losses", "layers", "models", "export", "detection", "testing", "demo"},
]
PUBLIC_MODULES = sorted(set().union(*LAYERS) - {"core", "run", "demo"})


def layer_of(name):
    """The top level counts as the highest layer."""
    part = name.split(".")[1:2]
    return next((index for index, layer in enumerate(LAYERS) if layer & set(part)), len(LAYERS) - 1)


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        assert name == "torchpipe.__init__" or any(name.split(".")[1] in layer for layer in LAYERS)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), f"{name} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                targets = [prefix + alias.name for alias in node.names]
                upward += [(name, t) for t in targets if t.startswith("torchpipe") and layer_of(t) > layer_of(name)]
    assert upward == []


def signature(value):
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters])
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>|<(\w+) object at \w+>", r"\1\2", str(bare))


def described(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name + ("" if issubclass(value, (BaseException, tp.Context)) else signature(value))
    ours = [base for base in value.__mro__ if base.__module__.startswith("torchpipe")]
    for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
        found = getattr(value, member)
        inherited = value is not tp.Operation and member in ("finish", "forward") and issubclass(value, tp.Operation)
        if isinstance(found, property):
            yield f"{name}.{member}"
        elif inspect.isroutine(found) and not inherited:
            yield f"{name}.{member}{signature(found)}"


def public_api():
    lines, seen = [], {}
    for module in [tp, *(importlib.import_module(f"torchpipe.{name}") for name in PUBLIC_MODULES)]:
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            first = seen.setdefault(id(value), full)
            lines += described(full, value) if first == full else [f"{full} is {first}"]
    return lines


def test_the_public_api_is_as_pinned():
    assert public_api() == PINNED.read_text().splitlines()


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Epochs'"):
        tp.Epochs  # noqa: B018


def test_importing_loads_no_optional_package_and_changes_nothing():
    script = """
import logging, random, signal, sys, threading, warnings
import numpy, torch, tqdm

def world():
    return (
        random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), list(warnings.filters),
        signal.getsignal(signal.SIGTERM), list(logging.root.handlers), threading.active_count(),
        torch.get_num_threads(),
    )

before, loaded = world(), set(sys.modules)
import torchpipe
assert world() == before
print(*{name if name.startswith("torchpipe.") else name.partition(".")[0] for name in set(sys.modules) - loaded})
"""
    new = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split())
    assert {name for name in new if "." not in name} - sys.stdlib_module_names <= {
        "torchpipe",
        "torch",
        "numpy",
        "tqdm",
    }
    assert not new & {f"torchpipe.{name}" for name in LAYERS[-1]}


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
