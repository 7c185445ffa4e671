"""A folder on this machine or at any fsspec URL, and the manifest that makes it a run."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import fsspec

from memcallbacks.errors import FormatError, UsageError
from memcallbacks.store.schema import FORMAT, VERSION
from memcallbacks.units import MIB

MANIFEST = "manifest.json"

Address = Path | str  # a string is a URL

_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")
# These have no folders, and their clients take a request for one as a request for a new bucket.
_OBJECT_STORE = re.compile(r"(\w+::)*(s3a?|gc?s|abfss?|az|oss|oci)://")
_MOST_REMEMBERED_BYTES = 64 * MIB


def address_of(place: str | os.PathLike[str]) -> Address:
    text = os.fspath(place).removeprefix("file://")
    return text.rstrip("/") if _URL.match(text) else Path(os.path.expanduser(text)).absolute()


def real_address(place: str | os.PathLike[str]) -> Address:
    """The address with its links followed."""
    address = address_of(place)
    return address.resolve() if isinstance(address, Path) else address


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` at the end of the block, unless that fails."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


class Folder:
    """A local or remote folder, or a file. Names inside it are relative, with `/` between their parts."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self.address = address_of(place)
        self.is_remote = isinstance(self.address, str)
        if isinstance(self.address, Path):  # as a URL, a path that holds `::` would be taken apart
            self._fs, self._root = fsspec.filesystem("file"), self.address.as_posix()
            return
        try:
            self._fs, self._root = fsspec.core.url_to_fs(self.address)
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"{self.address} cannot be opened ({error}). Check the URL, and install the fsspec "
                "package for its protocol."
            ) from None

    def __str__(self) -> str:
        return str(self.address)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self}/{name}")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else str(self._root)

    def exists(self, name: str = "") -> bool:
        self._fs.invalidate_cache()  # other ranks write here too
        return bool(self._fs.exists(self._path(name)))

    def is_file(self) -> bool:
        # A web server answers for a folder with a page of links.
        return bool(self._fs.isfile(self._root)) and self._fs.info(self._root).get("mimetype") != "text/html"

    def size(self) -> int | None:
        size: int | None = self._fs.size(self._root)
        return size

    def names(self, inside: str = "") -> list[str]:
        """What is directly in the folder, or in one of its own; nothing if that is not there."""
        self._fs.invalidate_cache()
        path = self._path(inside)
        try:
            found = self._fs.ls(path, detail=False) if self.is_remote else os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(each.rstrip("/").rpartition("/")[2] for each in found if each.rstrip("/") != path)

    def folders(self) -> list["Folder"]:
        # fsspec passes over links to folders.
        walk = self._fs.walk(self._root, maxdepth=1) if self.is_remote else os.walk(self._root)
        found: list[str] = next(walk, ("", [], []))[1]
        return [self / name for name in sorted(found)]

    def files(self, inside: str) -> list[str]:
        """The files at any depth in one of its folders."""
        path = self._path(inside)
        if not self.is_remote:
            found = (Path(top, name) for top, _, names in os.walk(path, followlinks=True) for name in names)
            return sorted(each.relative_to(path).as_posix() for each in found)
        self._fs.invalidate_cache()
        return [each[len(path) + 1 :] for each in self._fs.find(path)]

    def read(self, name: str = "") -> bytes:
        return bytes(self._fs.cat_file(self._path(name)))

    def read_from(self, name: str, start: int) -> bytes:
        """What a growing file has after its first `start` bytes."""
        self._fs.invalidate_cache()
        path = self._path(name)
        size = self._fs.size(path)
        if size is None:  # a web server need not say
            return self.read(name)[start:]
        if size <= start:  # an object store would refuse the range
            return b""
        data = bytes(self._fs.cat_file(path, start=start, end=size))
        return data[start:] if len(data) >= size else data  # a web server may ignore the range

    def write(self, name: str, data: bytes, mode: str = "wb") -> None:
        path = self._path(name)
        if not _OBJECT_STORE.match(str(self)) and not self._fs.isdir(parent := path.rpartition("/")[0]):
            with suppress(FileExistsError):
                self._fs.makedirs(parent, exist_ok=True)
        with self._fs.open(path, mode) as file:
            file.write(data)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it is there already. Of several processes that try at once, one succeeds."""
        if self.exists(name):
            return False
        try:
            self.write(name, data, "xb")
        except FileExistsError:
            return False
        except (NotImplementedError, ValueError):  # this file system cannot do it in one step
            self.write(name, data)
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def ranks(self) -> list[int]:
        names = (re.fullmatch(r"rank(0|[1-9][0-9]*)", name) for name in self.names())
        return sorted(int(name[1]) for name in names if name)

    def view(self) -> "Folder":
        """The folder for the length of one question, which asks for the same things many times."""
        return _RemoteView(self.address) if self.is_remote else self


class _RemoteView(Folder):
    """A remote folder that repeats no request, and lists each folder in it once, to any depth."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        super().__init__(place)
        live = Folder(place)
        self._exists, self._names, self._files = cache(live.exists), cache(live.names), cache(live.files)
        self._contents: dict[str, bytes] = {}
        self._room = _MOST_REMEMBERED_BYTES

    def exists(self, name: str = "") -> bool:
        return self._exists(name)

    def names(self, inside: str = "") -> list[str]:
        top, _, rest = inside.partition("/")
        if not rest:
            return self._names(inside)
        below = (name.removeprefix(f"{rest}/") for name in self._files(top) if name.startswith(f"{rest}/"))
        return sorted({name.partition("/")[0] for name in below})

    def read(self, name: str = "") -> bytes:
        if name in self._contents:
            return self._contents[name]
        data = super().read(name)
        if len(data) <= self._room:
            self._contents[name], self._room = data, self._room - len(data)
        return data

    def view(self) -> Folder:
        return self


def rank_name(rank: int) -> str:
    return f"rank{rank}"


def new_manifest(run_id: str | None = None, **facts: Any) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "run_id": run_id or uuid.uuid4().hex, **facts}


def encode_manifest(manifest: dict[str, Any]) -> bytes:
    return (json.dumps(manifest, indent=2) + "\n").encode()


def read_manifest(folder: Folder) -> dict[str, Any]:
    path = f"{folder}/{MANIFEST}"
    try:
        manifest = json.loads(folder.read(MANIFEST))
    except (OSError, ValueError, RecursionError) as error:
        raise FormatError(
            f"{path} cannot be read ({error}). Restore it from a copy of the run, or put "
            f"{json.dumps({'format': FORMAT, 'version': VERSION})} in it."
        ) from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FormatError(f"{path} is not the manifest of a memcallbacks run. Pass the run's own folder.")
    if not isinstance(version := manifest.get("version"), int | float):
        raise FormatError(f"{path} has {version!r} for its version. Put a number there, such as {VERSION}.")
    if version != VERSION:
        raise FormatError(
            f"{folder} has format version {version}, and this release reads version "
            f"{VERSION}. Upgrade memcallbacks to open it."
        )
    return manifest
