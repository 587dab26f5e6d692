"""The public API and the direction of imports. ``python -m tests.test_package`` rewrites the pinned API."""

import ast
import graphlib
import importlib
import inspect
import operator
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import torchpipe as tp
from tests.paths import paths
from torchpipe.utils import torchtraining_names

PACKAGE = Path(tp.__file__).parent
PINNED = Path(__file__).with_name("public_api.txt")
FACADES = {"accumulators", "callbacks", "flow", "metrics", "pytorch", "steps", "testing"}
TOOLBOXES = {"recipes", "losses", "layers", "models", "export", "detection", "demo"}
LOWER = "upgrade utils core distributed state storage data optim loggers report ops slicing compile loop diagnose"
LAYERS = [*({name} for name in LOWER.split()), TOOLBOXES | FACADES | {"sweeps"}]
OF_EVERY_OPERATOR = ("finish", "forward", "find", "replace", "without")
PUBLIC_MODULES = sorted({"data", "distributed", "loggers", *FACADES, *TOOLBOXES} - {"demo"})


def layer_of(name):
    """The top level counts as the highest layer."""
    part = name.split(".")[1:2]
    return next((index for index, layer in enumerate(LAYERS) if layer & set(part)), len(LAYERS) - 1)


def imports():
    """The package's files that each file imports, also in functions and for type checkers."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                targets = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name] |= {target if target in paths else node.module for target in targets} & paths.keys()
    return found


def test_imports_point_down():
    graph = imports()
    assert all(any(name.split(".")[1] in layer for layer in LAYERS) for name in graph.keys() - {"torchpipe"})
    assert [(name, other) for name in graph for other in graph[name] if layer_of(other) > layer_of(name)] == []


def test_no_files_import_each_other_in_a_circle():
    graph = imports()
    assert "torchpipe.compile" in graph["torchpipe.loop.epoch_node"]  # an import inside a function counts
    graphlib.TopologicalSorter(graph).prepare()


def test_no_loose_module_holds_logic():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", *FACADES}
    for name in FACADES:
        tree = ast.parse((PACKAGE / f"{name}.py").read_text())
        assert {type(statement) for statement in tree.body} == {ast.Expr, ast.ImportFrom, ast.Assign}


def test_a_batch_and_a_checkpoint_pass_through_few_files(tmp_path):
    batch, checkpoint = paths(tmp_path)
    assert "core/plan.py" in batch and "storage/checkpoint_files.py" in checkpoint
    assert len(batch) <= 19  # with the guard, the undo and the item count; the aim is 12
    assert len(checkpoint) <= 22


def test_the_tools_subclass_no_loop():
    tp.check, tp.testing  # noqa: B018
    assert [kind for kind in tp.Loop.__subclasses__() if kind.__module__.startswith("torchpipe")] == []


def test_fit_lists_each_option_of_recipe_for_editors():
    options = typing.get_args(inspect.signature(tp.fit).parameters["options"].annotation)[0]
    own = inspect.signature(tp.fit).parameters
    expected = {name: p.annotation for name, p in inspect.signature(tp.recipe).parameters.items() if name not in own}
    assert options.__annotations__ == expected


def signature(value):
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters])
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>|<(\w+) object at \w+>", r"\1\2", str(bare))


def documented_attributes(kind, bases):
    """Those of an instance that hold an argument, or that the docstring names."""
    sources = [ast.parse(inspect.getsource(base)) for base in bases]
    targets = (node for source in sources for node in ast.walk(source) if isinstance(node, ast.Attribute))
    found = {node.attr for node in targets if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    found |= {name for base in bases for name in inspect.get_annotations(base)}
    text = inspect.getdoc(kind) or ""
    listed = set(re.findall(r"^    (\w+):", text.partition("Attributes:")[2].partition("\n\n")[0], re.MULTILINE))
    assert listed <= found | set(dir(kind)), f"{kind.__name__} documents an attribute that it lacks"
    arguments = () if issubclass(kind, BaseException) else inspect.signature(kind).parameters
    return found & {*listed, *arguments, *re.findall(r"``(?:self\.)?(\w+)``", text)}


def described(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name + ("" if issubclass(value, (BaseException, tp.Context)) else signature(value))
    ours = [base for base in value.__mro__ if base.__module__.startswith("torchpipe")]
    attributes = documented_attributes(value, ours)
    members = attributes | {member for base in ours for member in vars(base)}
    for member in sorted(member for member in members if not member.startswith("_")):
        found = getattr(value, member, None)
        inherited = value is not tp.Operation and member in OF_EVERY_OPERATOR and issubclass(value, tp.Operation)
        inherited |= (
            value is not tp.Stateful and found is getattr(tp.Stateful, member, None) and value is not tp.Operation
        )
        if isinstance(found, property) or (member in attributes and not inspect.isroutine(found)):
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


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("iterations", "tp.Epoch"),
        ("epochs", "tp.Loop"),
        ("IfElse", "tp.If"),
        ("callbacks.EarlyStopping", 'tp.EarlyStop, with mode="max"'),
        ("accumulators.List", "tp.Collect"),
        ("metrics.classification", "tp.Metric"),
    ],
)
def test_a_name_of_torchtrainings_is_an_attribute_error_that_names_ours(theirs, ours):
    with pytest.raises(AttributeError, match=f"no attribute '{theirs.split('.')[-1]}'.*{ours}"):
        operator.attrgetter(theirs)(tp)


def test_what_is_offered_for_torchtrainings_names_exists():
    for theirs in torchtraining_names.OURS:
        with pytest.raises(AttributeError) as caught:
            getattr(tp, theirs)
        for ours in re.findall(r"tp\.(\w+(?:\.\w+)*)", str(caught.value)):
            operator.attrgetter(ours)(tp)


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
    assert not new & {f"torchpipe.{name}" for name in (*TOOLBOXES, "testing", "compile", "sweeps")}


def test_what_outlives_the_package_at_exit_goes_quietly():
    script = """
import os, sys, torch, torchpipe as tp

def kept():
    net, feed = torch.nn.Linear(2, 1), tp.Feed((torch.zeros(8, 2), torch.zeros(8, 1)), batch_size=4)
    chain = tp.Step(torch.nn.MSELoss()) ** tp.Select("loss")
    chain(net, next(iter(feed)))
    loop = tp.Loop(tp.Epoch(chain ** tp.Mean() ** tp.Log("loss"), net, feed), epochs=1, progress=False)
    loop.run()
    return loop, chain, tp.Feed(range(4), batch_size=2)

os.kept = kept()
sys.kept = list(sys.modules.values())  # Python empties the modules that stay alive, from the last imported to the first
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
