"""Files and folders at a URL, through fsspec."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from torchpipe.storage.files import PathLike, atomic, partial_beside
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.redaction import redact, redacting_errors

_URL = re.compile(r"(\w+::)*\w[\w+.-]+://")
_URL_AS_PATH = re.compile(r"(\w\w+):[/\\](.*)")  # pathlib drops the second slash
_PLAIN_PART = re.compile(r"[\w=,+-][\w.=,+-]{0,100}", re.ASCII)
# In these stores an upload is atomic already. They have no folders, and could rename a file only by copying it.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az"})


class MaybeRemote:
    """The base class of path-like objects, such as RunDir, whose local path may be the mirror of a URL."""

    _url: str | None = None


def url_of(path: PathLike) -> str | None:
    """``path`` as a URL, or None for a local path. Raises if the fsspec driver for the URL is not installed."""
    if isinstance(path, MaybeRemote):
        return path._url
    text = os.fspath(path)
    if not _URL.match(text):
        match = _URL_AS_PATH.fullmatch(text)
        if match is None or match[1] not in _fsspec().available_protocols():
            return None
        root = "/" if match[1] in ("file", "local") else ""
        text = f"{match[1]}://{root}{match[2].replace(os.sep, '/')}"
    redact(text)  # remembers the URL's password, in case a driver's error quotes the password alone
    for link in text.split("::"):
        _require_driver(link.partition("://")[0])
    return text.rstrip("/")


def join(folder: PathLike, name: str) -> PathLike:
    """The path or URL of the file ``name`` in ``folder``."""
    url = url_of(folder)
    return Path(folder, name) if url is None else f"{url}/{name}"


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
    """The local path of this machine's copy of ``url``. It is the same in every process."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    parts = [part for part in url.replace("://", "/", 1).split("/") if part]
    # Other parts are hashed: they may contain a password, or be invalid as a file name.
    names = [part if _PLAIN_PART.fullmatch(part) else _digest(part) for part in parts]
    return cache.joinpath("torchpipe", "mirrors", *names)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


@contextlib.contextmanager
def connection_errors(url: str) -> Iterator[None]:
    """Turn a driver's own exceptions, which seldom name the URL, into a CheckpointError."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"{url} could not be reached: {error!r}. Check the URL, the credentials and the network, and try again."
        ) from error


class RemoteFolder:
    """The folder at a URL. Files are named by their relative paths, with slashes. The name "" is the URL itself."""

    def __init__(self, url: str) -> None:
        self.url = url

    def _locate(self, name: str) -> tuple[Any, str]:
        # The file system object is not kept: it survives neither a fork nor pickling, and fsspec caches it anyway.
        filesystem, root = _fsspec().core.url_to_fs(self.url)
        # Another machine may have written since the driver last looked.
        filesystem.invalidate_cache()
        return filesystem, f"{root.rstrip('/')}/{name}" if name else root

    @redacting_errors()
    def is_file(self, name: str = "") -> bool:
        filesystem, path = self._locate(name)
        try:
            return bool(filesystem.info(path)["type"] == "file")
        except FileNotFoundError:
            return False

    @redacting_errors()
    def names(self, folder: str = "", recursive: bool = True) -> list[str]:
        """The files in ``folder``. Unlike fsspec's ``find``, this raises for an unreadable folder."""
        filesystem, path = self._locate(folder)
        try:
            entries = filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = []
        for entry in entries:
            full = entry["name"].rstrip("/")
            last = full.rpartition("/")[2]
            if full == path.rstrip("/") or last in ("", ".", "..") or os.sep in last:
                continue  # an object store allows keys that are not valid file names
            name = f"{folder}/{last}" if folder else last
            if entry["type"] != "directory":
                found.append(name)
            elif recursive:
                found += self.names(name)
        return sorted(found)

    @redacting_errors()
    def read(self, name: str) -> bytes | None:
        filesystem, path = self._locate(name)
        try:
            return bytes(filesystem.cat_file(path))
        except FileNotFoundError:
            return None

    @redacting_errors()
    def get(self, name: str, target: Path) -> None:
        """Download a file atomically."""
        filesystem, path = self._locate(name)
        with atomic(target) as temporary:
            filesystem.get_file(path, os.fspath(temporary))

    @redacting_errors()
    def put(self, source: Path, name: str) -> None:
        """Upload a file atomically."""
        filesystem, path = self._locate(name)
        protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
        if not _OBJECT_STORES.isdisjoint(protocols):
            filesystem.put_file(os.fspath(source), path)
            return
        folder = path.rpartition("/")[0]
        temporary = f"{folder}/{partial_beside(source).name}"
        filesystem.makedirs(folder, exist_ok=True)
        try:
            filesystem.put_file(os.fspath(source), temporary)
            filesystem.mv(temporary, path)
        except Exception:
            with contextlib.suppress(Exception):  # what broke the upload may break this too
                filesystem.rm_file(temporary)
            raise

    @redacting_errors()
    def delete(self, name: str) -> None:
        filesystem, path = self._locate(name)
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(path)


@contextlib.contextmanager
def readable(path: PathLike) -> Iterator[Path]:
    """Yield a local path from which the file can be read. A URL is downloaded to a temporary file."""
    url = url_of(path)
    if url is None:
        yield Path(path).expanduser()
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, PurePosixPath(url).name)
        RemoteFolder(url).get("", local)
        yield local


def read_bytes(path: PathLike) -> bytes:
    with readable(path) as local:
        return local.read_bytes()


@contextlib.contextmanager
def writable(path: PathLike) -> Iterator[Path]:
    """Like ``atomic``, but ``path`` may be a URL. The file is then uploaded at the end of the block."""
    url = url_of(path)
    if url is None:
        with atomic(path) as temporary:
            yield temporary
        return
    with tempfile.TemporaryDirectory() as folder:
        local = partial_beside(Path(folder, PurePosixPath(url).name))
        yield local
        RemoteFolder(url).put(local, "")
