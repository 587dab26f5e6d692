"""Whether a class or a function is the user's, torchpipe's, or from an installed package."""

import functools
import os
import site
import sys
import sysconfig


def is_built_in(definition: object) -> bool:
    """Whether a class or function is torchpipe's own."""
    return _module_of(definition).startswith("torchpipe.")


def is_users(definition: object) -> bool:
    """Whether a class or function was written in the user's own code, and not in an installed package."""
    return is_users_module(_module_of(definition))


@functools.cache
def is_users_module(name: str) -> bool:
    """Whether the module of this name belongs to no installed package."""
    package = name.partition(".")[0]
    if package in ("torchpipe", "torch") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or not file or is_users_file(file)


def is_users_file(file: str) -> bool:
    return not file.startswith(_library_folders()) and {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(folder + os.sep for folder in (*folders, site.getusersitepackages()))


def _module_of(definition: object) -> str:
    return getattr(definition, "__module__", None) or "builtins"
