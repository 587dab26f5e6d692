"""Recording the files that are opened while a cache is built, so that the cache can tell when one of them changes.

Python reports opened files only to audit hooks, which can never be removed. So the functions that open files are
wrapped instead, for the duration of the build. A wrapper records the path, and changes no argument or result.
"""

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

SERVER = "\0server"  # recorded in place of a path for a network connection
# (module, function). tarfile and IPython keep `open` under names of their own.
_OPENERS = (
    *(("builtins", "open"), ("io", "open"), ("os", "listdir"), ("os", "scandir")),
    *(("tarfile", "bltn_open"), ("IPython.core.interactiveshell", "io_open")),
)
# For each build in progress: the recorded paths, and the threads to ignore. Overlapping builds share the wrappers.
_builds: dict[object, tuple[set[str], set[threading.Thread]]] = {}
_wrappers = contextlib.ExitStack()
_lock = threading.RLock()


@contextlib.contextmanager
def recording(paths: set[str]) -> Iterator[None]:
    """Add to ``paths`` the files and folders that Python code opens for reading during the block.

    Threads that are already running, such as a logger's, are ignored.
    """
    build = object()
    try:
        with _lock:
            _builds[build] = paths, set(threading.enumerate()) - {threading.current_thread()}
            if len(_builds) == 1:
                _install_wrappers()
        yield
    finally:
        with _lock:
            _builds.pop(build, None)
            if not _builds:
                _wrappers.close()


def _record(path: str) -> None:
    for paths, ignored in list(_builds.values()):  # none, if a module kept a wrapper that it imported during a build
        if threading.current_thread() not in ignored:
            paths.add(path)


def _recording_open(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("file", kwargs.get("path"))
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if isinstance(path, (str, bytes, os.PathLike)) and "r" in str(mode):
        _record(os.fsdecode(path))
    return function(*args, **kwargs)


def _install_wrappers() -> None:
    original = socket.socket.connect

    def connect(self: socket.socket, address: Any) -> None:
        if self.family in (socket.AF_INET, socket.AF_INET6):  # workers send tensors over Unix sockets
            _record(SERVER)
        original(self, address)

    _wrap(socket.socket, "connect", connect)
    for module, name in _OPENERS:
        if (function := getattr(sys.modules.get(module), name, None)) is not None:
            _wrap(sys.modules[module], name, functools.partial(_recording_open, function))


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    original = vars(owner).get(name)  # None for an inherited method

    @_wrappers.callback
    def restore() -> None:
        if vars(owner).get(name) is wrapper:  # otherwise other code has patched it since, and that patch stays
            delattr(owner, name) if original is None else setattr(owner, name, original)

    setattr(owner, name, wrapper)


def unobserved_folders(folders: Iterable[str], files: Iterable[str]) -> list[str]:
    """The folders that contain none of ``files``. A C library may have read anything in them.

    The working directory and its parents are left out: "." and "/" occur in too many strings.
    """
    nearest = {Path(os.path.abspath(parent)) for parent in {*map(os.path.dirname, files), os.curdir}}
    known = nearest.union(*(path.parents for path in nearest))
    return sorted(folder for folder in folders if Path(os.path.abspath(folder)) not in known)


def version(files: Iterable[str], folders: Iterable[str], cache: Path) -> str:
    """Hash the sizes and modification times of ``files``, and of all files under ``folders`` except the cache's."""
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
