"""Files and folders at a URL, through fsspec."""

import contextlib
import errno
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Concatenate, ParamSpec, TypeVar

from torchpipe.storage.files import PathLike, atomic, partial_beside
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.redaction import redact, redacting_errors

P = ParamSpec("P")
T = TypeVar("T")

_REPLACED = ".replaced-"  # the prefix of a remote file while a newer one takes its name
_URL = re.compile(r"(\w+::)*\w[\w+.-]+://")
_URL_AS_PATH = re.compile(r"(\w\w+):[/\\](.*)")  # pathlib drops the second slash
_PLAIN_PART = re.compile(r"[\w=,+-][\w.=,+-]{0,100}", re.ASCII)
# In these stores an upload is atomic already. They have no folders, and could rename a file only by copying it.
_NO_RENAME = frozenset({"s3", "gs", "gcs", "abfs", "az", "http"})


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
    return Path(folder, name) if url is None else _below(url, name)


def split_query(url: str) -> tuple[str, str]:
    """A web address without its query, and the query, which may be a signature. Elsewhere "?" is part of a name."""
    address, mark, query = url.partition("?")
    return (address, mark + query) if re.match(r"(\w+::)*https?://", url) else (url, "")


def _below(url: str, name: str) -> str:
    address, query = split_query(url)
    return f"{address.rstrip('/')}/{name}{query}" if name else url


def _fsspec() -> Any:
    import fsspec

    return fsspec


def files_in(folder: PathLike) -> list[str]:
    """The relative paths of all files below a folder or a URL."""
    if (url := url_of(folder)) is not None:
        return RemoteFolder(url).names()
    root = Path(folder).expanduser()
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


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


def _connected(
    method: Callable[Concatenate["RemoteFolder", Any, P], T],
) -> Callable[Concatenate["RemoteFolder", P], T]:
    """Give a method its file system, and a new one for a second try. Some drivers never connect again by themselves.

    A driver's own exceptions seldom name the URL, and become a CheckpointError.
    """

    @functools.wraps(method)
    def call(folder: "RemoteFolder", /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            with redacting_errors():
                filesystem = folder.connect()
                with contextlib.suppress(Exception):
                    return method(folder, filesystem, *arguments, **options)
                filesystem.clear_instance_cache()
                return method(folder, folder.connect(), *arguments, **options)
        except (PipelineError, MemoryError):
            raise
        except Exception as error:
            raise CheckpointError(
                f"{folder.url} could not be reached: {error!r}.",
                "Check the URL, the credentials, the network and the disk space, and try again.",
            ) from error

    return call


class RemoteFolder:
    """The folder at a URL. Files are named by their relative paths, with slashes. The name "" is the URL itself."""

    root = ""

    def __init__(self, url: str) -> None:
        from fsspec.implementations.cached import CachingFileSystem

        # Behind one of fsspec's caches, a file that has changed would still be read as it was.
        while "::" in url and issubclass(_fsspec().get_filesystem_class(url.partition(":")[0]), CachingFileSystem):
            url = url.partition("::")[2]
        self.url = url

    def connect(self) -> Any:
        # The file system object is not kept: it survives neither a fork nor pickling, and fsspec caches it anyway.
        filesystem, self.root = _fsspec().core.url_to_fs(self.url)
        # Another machine may have written since the driver last looked.
        filesystem.invalidate_cache()
        return filesystem

    @_connected
    def is_file(self, filesystem: Any) -> bool:
        return _is_file(filesystem, self.root)

    @_connected
    def names(self, filesystem: Any, folder: str = "", recursive: bool = True) -> list[str]:
        """The files in ``folder``. Unlike fsspec's ``find``, this raises for an unreadable folder."""
        path = _below(self.root, folder)
        try:
            entries = filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = set()
        for entry in entries:
            full = entry["name"].rstrip("/")
            last = full.rpartition("/")[2].removeprefix(_REPLACED)
            if full == path.rstrip("/") or last in ("", ".", "..") or os.sep in last:
                continue  # an object store allows keys that are not valid file names
            name = f"{folder}/{last}" if folder else last
            if entry["type"] != "directory":
                found.add(name)
            elif recursive:
                found.update(self.names(name))
        return sorted(found)

    @_connected
    def read(self, filesystem: Any, name: str) -> bytes | None:
        for path in _places(filesystem, _below(self.root, name)):
            with contextlib.suppress(FileNotFoundError):
                return bytes(filesystem.cat_file(path))
        return None

    @_connected
    def get(self, filesystem: Any, name: str, target: Path) -> bool:
        """Download a file atomically, if it exists. Returns False unless it lay under its own name."""
        for number, path in enumerate(_places(filesystem, _below(self.root, name))):
            with contextlib.suppress(FileNotFoundError), atomic(target) as temporary:
                filesystem.get_file(path, os.fspath(temporary))
                return number == 0
        return False

    @_connected
    def put(self, filesystem: Any, source: Path, name: str) -> None:
        """Upload a file atomically."""
        path, *others = _places(filesystem, _below(self.root, name))
        if not others:
            filesystem.put_file(os.fspath(source), path)
            return
        folder = path.rpartition("/")[0]
        temporary = f"{folder}/{partial_beside(source).name}"
        filesystem.makedirs(folder, exist_ok=True)
        try:
            filesystem.put_file(os.fspath(source), temporary)
            _replace(filesystem, temporary, path, others[0])
        except Exception:
            with contextlib.suppress(Exception):  # what broke the upload may break this too
                filesystem.rm_file(temporary)
            raise

    @_connected
    def delete(self, filesystem: Any, name: str) -> None:
        for path in reversed(_places(filesystem, _below(self.root, name))):
            _remove(filesystem, path)


def _places(filesystem: Any, path: str) -> list[str]:
    """Where a file may lie: at ``path``, or beside it if a process died in ``_replace``."""
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    folder, _, name = path.rpartition("/")
    return [path, f"{folder}/{_REPLACED}{name}"] if _NO_RENAME.isdisjoint(protocols) else [path]


def _replace(filesystem: Any, source: str, target: str, aside: str) -> None:
    """Rename a file over another. For that, SMB's rename raises, and WebHDFS's does nothing and says nothing."""
    try:
        filesystem.mv(source, target)
    except Exception:
        if not _is_file(filesystem, target):
            raise
    if _is_file(filesystem, source):
        _remove(filesystem, aside)
        filesystem.mv(target, aside)
        filesystem.mv(source, target)
        if _is_file(filesystem, source):
            raise OSError(f"The store did not rename a file to {target}.")
    _remove(filesystem, aside)


def _is_file(filesystem: Any, path: str) -> bool:
    """fsspec's ``isfile`` also says False if the store cannot be reached."""
    try:
        return bool(filesystem.info(path)["type"] == "file")
    except FileNotFoundError:
        return False


def _remove(filesystem: Any, path: str) -> None:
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
        local = Path(folder, "download")
        RemoteFolder(url).get("", local)
        if not local.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact(url))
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
        local = partial_beside(Path(folder, PurePosixPath(split_query(url)[0]).name))
        yield local
        RemoteFolder(url).put(local, "")
