"""Folders at a URL, through fsspec, and their mirrors on this machine."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from torchpipe.storage.files import PathLike, atomic, partial_beside
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.redaction import redact, redacting_errors

_URL = re.compile(r"(\w+::)*\w[\w+.-]+://")
_URL_AS_PATH = re.compile(r"(\w\w+):[/\\](.*)")  # pathlib drops the second slash
_PLAIN_PART = re.compile(r"[\w=,+-][\w.=,+-]{0,100}", re.ASCII)
# These show a file only once all of it has arrived. They have no folders, and could rename only by copying.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az"})

Stamp = tuple[int, ...]


class Located:
    """The base of paths that may be the mirror of a URL."""

    _url: str | None = None


def url_of(path: PathLike) -> str | None:
    """``path`` as a URL whose driver is installed, or None for a local path."""
    if isinstance(path, Located):
        return path._url
    text = os.fspath(path)
    if not _URL.match(text):
        match = _URL_AS_PATH.fullmatch(text)
        if match is None or match[1] not in _fsspec().available_protocols():
            return None
        root = "/" if match[1] in ("file", "local") else ""
        text = f"{match[1]}://{root}{match[2].replace(os.sep, '/')}"
    redact(text)  # so that its password is known when a driver quotes that alone
    for link in text.split("::"):
        _require_driver(link.partition("://")[0])
    return text.rstrip("/")


def _fsspec() -> Any:
    import fsspec

    return fsspec


def _require_driver(protocol: str) -> None:
    try:
        _fsspec().get_filesystem_class(protocol)
    except ValueError:
        raise PipelineError(
            f"fsspec knows no URL that starts with {protocol}://.",
            "Check the spelling, or install the package that provides this protocol.",
        ) from None
    except ImportError as error:
        package = (getattr(error.__cause__, "name", None) or protocol).partition(".")[0]
        raise ModuleNotFoundError(
            f"A URL that starts with {protocol}:// needs the package {package}. fsspec says: {error}", name=package
        ) from error


def mirror_of(url: str) -> Path:
    """Where this machine keeps its copy of what is at ``url``. It is the same for every launch and every rank."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    parts = [part for part in url.replace("://", "/", 1).split("/") if part]
    # Any other part may hold a password, or be no name that a disk takes.
    names = [part if _PLAIN_PART.fullmatch(part) else _digest(part) for part in parts]
    return cache.joinpath("torchpipe", "mirrors", *names)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


class Store:
    """The folder at a URL. Its files go by their names below it, with slashes. The name "" is the URL itself."""

    def __init__(self, url: str) -> None:
        self.url = url

    def _locate(self, name: str) -> tuple[Any, str]:
        # A file system object survives neither a fork nor pickling, and fsspec keeps one for each process anyway.
        system, root = _fsspec().core.url_to_fs(self.url)
        # Another machine may have written since the driver last looked.
        system.invalidate_cache()
        return system, f"{root.rstrip('/')}/{name}" if name else root

    @redacting_errors()
    def is_file(self, name: str = "") -> bool:
        system, path = self._locate(name)
        try:
            return bool(system.info(path)["type"] == "file")
        except FileNotFoundError:
            return False

    @redacting_errors()
    def names(self, folder: str = "", deep: bool = True) -> list[str]:
        """The files in ``folder``. Unlike with fsspec's ``find``, one that cannot be read does not pass for empty."""
        system, path = self._locate(folder)
        try:
            entries = system.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = []
        for entry in entries:
            full = entry["name"].rstrip("/")
            last = full.rpartition("/")[2]
            if full == path.rstrip("/") or last in ("", ".", "..") or os.sep in last:
                continue  # an object store allows keys that are no file names
            name = f"{folder}/{last}" if folder else last
            if entry["type"] != "directory":
                found.append(name)
            elif deep:
                found += self.names(name)
        return sorted(found)

    @redacting_errors()
    def read(self, name: str) -> bytes | None:
        system, path = self._locate(name)
        try:
            return bytes(system.cat_file(path))
        except FileNotFoundError:
            return None

    @redacting_errors()
    def get(self, name: str, target: Path) -> None:
        system, path = self._locate(name)
        with atomic(target) as temporary:
            system.get_file(path, os.fspath(temporary))

    @redacting_errors()
    def put(self, source: Path, name: str) -> None:
        """Upload a file. It appears under its name whole or not at all."""
        system, path = self._locate(name)
        protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
        if not _OBJECT_STORES.isdisjoint(protocols):
            system.put_file(os.fspath(source), path)
            return
        folder = path.rpartition("/")[0]
        temporary = f"{folder}/{partial_beside(source).name}"
        system.makedirs(folder, exist_ok=True)
        try:
            system.put_file(os.fspath(source), temporary)
            system.mv(temporary, path)
        except Exception:
            with contextlib.suppress(Exception):  # what broke the upload may break this too
                system.rm_file(temporary)
            raise

    @redacting_errors()
    def delete(self, name: str) -> None:
        system, path = self._locate(name)
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(path)


@contextlib.contextmanager
def readable(path: PathLike) -> Iterator[Path]:
    """A file as a local path. One at a URL is downloaded for the block."""
    url = url_of(path)
    if url is None:
        yield Path(path).expanduser()
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, PurePosixPath(url).name)
        Store(url).get("", local)
        yield local


@contextlib.contextmanager
def writable(path: PathLike) -> Iterator[Path]:
    """Like ``atomic``, for a file that may be at a URL. The block ends once it is there."""
    url = url_of(path)
    if url is None:
        with atomic(path) as temporary:
            yield temporary
        return
    with tempfile.TemporaryDirectory() as folder:
        local = partial_beside(Path(folder, PurePosixPath(url).name))
        yield local
        Store(url).put(local, "")


def stamp_of(path: Path) -> Stamp | None:
    """What changes whenever a file does. None if it is not there."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


class Mirror:
    """A local folder whose files are sent to a Store when they change.

    Attributes:
        sent: For each file that the store has from here, or that came from there, its stamp at that time.
    """

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        self.path = mirror_of(url)
        self.sent: dict[str, Stamp | None] = {}

    def fetch(self, name: str) -> None:
        self.store.get(name, self.path / name)
        self.sent[name] = stamp_of(self.path / name)

    def send(self, names: Iterable[str]) -> None:
        """Upload, in this order, those of the files that have changed by now."""
        stamps = {name: stamp_of(self.path / name) for name in names}
        for name, stamp in stamps.items():
            if stamp is None or stamp == self.sent.get(name):
                continue
            try:
                self.store.put(self.path / name, name)
            except FileNotFoundError:
                if (self.path / name).exists():
                    raise
                continue  # the run has dropped it meanwhile
            self.sent[name] = stamp

    def drop(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.store.delete(name)
            self.sent.pop(name, None)
