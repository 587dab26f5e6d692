"""The files that loading samples depends on, so that a cache can tell when one of them changes."""

import contextlib
import functools
import hashlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

SERVER = "\0server"  # among paths, it stands for a connection
# By module. tarfile and IPython keep `open` under names of their own.
_OPENERS = (
    *(("builtins", "open"), ("io", "open"), ("os", "listdir"), ("os", "scandir")),
    *(("tarfile", "bltn_open"), ("IPython.core.interactiveshell", "io_open")),
)


@contextlib.contextmanager
def noting(paths: set[str]) -> Iterator[None]:
    """Add to ``paths`` the files and folders that Python code opens for reading during the block.

    An audit hook could do this without wrapping the functions, but can never be removed from the process.
    """
    live = [paths]  # emptied at the end, since a module that is imported meanwhile may keep a wrapper
    others = set(threading.enumerate()) - {threading.current_thread()}  # such as a logger's

    def add(path: str) -> None:
        if live and threading.current_thread() not in others:
            paths.add(path)

    def note(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path, mode = args[0] if args else kwargs.get("file"), args[1] if args[1:] else kwargs.get("mode", "r")
        if isinstance(path, (str, bytes, os.PathLike)) and "r" in mode:
            add(os.fsdecode(path))
        return function(*args, **kwargs)

    def connect(self: socket.socket, address: Any, function: Any = socket.socket.connect) -> Any:
        if self.family in (socket.AF_INET, socket.AF_INET6):  # workers send tensors over other sockets
            add(SERVER)
        return function(self, address)

    with contextlib.ExitStack() as undo:
        undo.callback(live.clear)
        wrappers: list[tuple[Any, str, Any]] = [(socket.socket, "connect", connect)]
        for module, name in _OPENERS:
            if (function := getattr(sys.modules.get(module), name, None)) is not None:
                wrappers.append((sys.modules[module], name, functools.partial(note, function)))
        for owner, name, wrapper in wrappers:
            restore = (setattr, owner, name, vars(owner)[name]) if name in vars(owner) else (delattr, owner, name)
            undo.callback(*restore)
            setattr(owner, name, wrapper)
        yield


def unaccounted(folders: Iterable[str], files: Iterable[str]) -> list[str]:
    """The folders that hold none of ``files``. A library that is written in C may have read anything in them.

    The working directory is left out, and so are its parents: "." and "/" are in too many strings.
    """
    nearest = {Path(os.path.abspath(parent)) for parent in {*map(os.path.dirname, files), os.curdir}}
    known = nearest.union(*(path.parents for path in nearest))
    return sorted(folder for folder in folders if Path(os.path.abspath(folder)) not in known)


def version(files: Iterable[str], folders: Iterable[str], cache: Path) -> str:
    """A digest of the sizes and times of ``files``, and of all files under ``folders`` but those of the cache."""
    digest = hashlib.blake2b(digest_size=20)
    for path in [*files, *(path for folder in folders for path in _files_under(folder, cache))]:
        digest.update(ascii(path).encode())
        with contextlib.suppress(OSError):
            digest.update(ascii(((found := os.stat(path)).st_size, found.st_mtime_ns)).encode())
    return digest.hexdigest()


def _files_under(folder: str, cache: Path) -> Iterator[str]:
    seen = {os.path.realpath(cache)}
    for parent, inner, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        inner[:] = [] if real in seen else sorted(name for name in inner if not name.startswith("."))
        if real not in seen or parent == folder:
            yield from (os.path.join(parent, name) for name in sorted(names) if not name.endswith(".feed"))
        seen.add(real)
