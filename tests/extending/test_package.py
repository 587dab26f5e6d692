"""The example package stands apart from torchpipe."""

import ast
import importlib.metadata
import types
from pathlib import Path

import pytest

import torchpipe as tp


def private_uses(source):
    """Underscored names, and any way into torchpipe other than ``tp.<a name in __all__>``."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                for alias in names:
                    if alias.name.startswith("torchpipe") and (alias.name, alias.asname) != ("torchpipe", "tp"):
                        yield alias.name
            case ast.ImportFrom(module=str(module)) if module.startswith("torchpipe"):
                yield module
            case ast.Attribute(value=ast.Name(id="tp"), attr=name) if name not in tp.__all__:
                yield name
            case ast.Attribute(value=ast.Attribute(value=ast.Name(id="tp"), attr=module), attr=name) if isinstance(
                getattr(tp, module, None), types.ModuleType
            ):
                if name not in getattr(getattr(tp, module), "__all__", ()):
                    yield name
            case ast.Attribute(value=ast.Call(func=ast.Attribute(attr="context")), attr=name):
                if name.startswith("_") or name not in dir(tp.Context(None)):
                    yield name
            case ast.Attribute(attr=name) | ast.FunctionDef(name=name) | ast.Constant(value=str(name)):
                if name.startswith("_") and name != "__init__":
                    yield name


def test_it_is_installed_apart_and_does_not_ask_for_the_name_on_pypi(kit, site):
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert Path(kit.__file__).parent == site / "trainkit"
    assert distribution.requires == ["torch"]


def test_it_touches_no_private_name(site):
    found = {file.name: list(private_uses(file.read_text())) for file in site.glob("trainkit/**/*.py")}
    assert found == {f"{name}.py": [] for name in ("__init__", "average", "noise", "patience", "prune")}


@pytest.mark.parametrize(
    "source",
    [
        "import torchpipe.core.node",
        "from torchpipe.core.stateful import StatefulNode",
        "tp.core.plan",
        "tp.pytorch.per_update",
        "tp.context().team",
        "self.__node__",
        "getattr(self, '_scope')",
        "def __make_place__(self): pass",
    ],
)
def test_a_private_name_would_be_found(source):
    assert list(private_uses(source))
