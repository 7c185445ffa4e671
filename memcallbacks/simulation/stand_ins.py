"""Stand-ins for checkpoints: files in a scratch folder, which Python's file functions use in their place.

A script reads back what it saved, and the user's own checkpoints are not written, replaced, moved or removed.
"""

import atexit
import builtins
import io
import os
import pathlib
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from memcallbacks.capture.patch import intercept

Call = Callable[..., Any]

# A `.bin` or a `.pkl` may as well be a data set or a compiler's cache, so its name has to say more.
_CHECKPOINT_NAME = re.compile(
    r"(\.(pt|pth|pt2|ckpt|safetensors|distcp|onnx)|(model|checkpoint|ckpt|weights)[^/]*\.(bin|pkl|tar))"
    r"(\.(tar|gz|zip|tmp|bak|old|\d+))*$"
)
# How the zip file of `torch.save` begins, and its older format.
_CHECKPOINT_START = re.compile(rb"PK\x03\x04.*/data\.pkl|\x80.{1,10}\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.S)

_is_guarded = ContextVar("is_guarded", default=True)


def unguarded(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call in which the file functions are Python's own."""
    token = _is_guarded.set(False)
    try:
        return call(*args, **kwargs)
    finally:
        _is_guarded.reset(token)


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def has_checkpoint_name(path: Any) -> bool:
    path = os.fsdecode(path)
    return bool(_CHECKPOINT_NAME.search(path)) and "/site-packages/" not in path  # pip has its own `.pth`


class StandIns:
    """The stand-ins in a folder, each under the whole path of its file. A job's processes share them."""

    def __init__(self, folder: str) -> None:
        self._folder = _absolute(folder)
        self._made: set[str] = set()  # real files and folders that are new, and so not the user's work
        self._spared: set[str] = set()  # the script thinks that it has removed these

    def divert(self, path: Any) -> str:
        """Where to write, in place of this path."""
        stand_in = self._stand_in(path)
        unguarded(os.makedirs, os.path.dirname(stand_in), exist_ok=True)
        return stand_in

    def divert_folder(self, path: Any) -> str:
        """The same for a folder. The real one is made too, since scripts put files of their own there."""
        if "://" not in os.fsdecode(path):
            os.makedirs(path, exist_ok=True)
        unguarded(os.makedirs, self._stand_in(path), exist_ok=True)
        return self._stand_in(path)

    def find(self, path: Any) -> Any:
        """Where to read this path: from its stand-in, if it has one."""
        has_stand_in = is_path(path) and unguarded(os.path.isfile, self._stand_in(path))
        return self._stand_in(path) if has_stand_in else path

    def guard(self) -> None:
        """Wrap Python's file functions, for the rest of the process."""
        guards: list[tuple[Any, str, Call]] = [
            (builtins, "open", self._open),
            (io, "open", self._open),
            (os, "open", self._open_descriptor),
            (os, "stat lstat access chmod utime", self._look_up),
            (os, "mkdir", self._make_folder),
            (os, "remove unlink rmdir", self._remove),
            (shutil, "rmtree", self._remove),
            (os, "rename replace link symlink", self._transfer),
            (shutil, "move copy copy2 copyfile", self._transfer),
        ]
        for owner, names, around in guards:
            for name in names.split():
                _wrap(owner, name, around)
        atexit.register(unguarded, self._tidy)

    def _stand_in(self, path: Any) -> str:
        path = _absolute(path)
        return path if path.startswith(self._folder + os.sep) else self._folder + path

    def _is_users(self, path: Any) -> bool:
        """Whether this is a real checkpoint, or a folder with one in it."""
        path = _absolute(path)
        if path in self._made or path == self._stand_in(path) or not os.path.lexists(path):
            return False
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        return _is_checkpoint(path) or any(map(_is_checkpoint, inside))

    def _to_write(self, path: Any, *, truncates: bool) -> Any:
        if os.path.isdir(path) or os.path.isfile(self._stand_in(path)):
            return self.find(path)
        if has_checkpoint_name(path) or self._is_users(path):
            if not truncates and os.path.isfile(path):
                shutil.copyfile(path, self.divert(path))
            return self.divert(path)
        if not os.path.lexists(path):
            self._made.add(_absolute(path))
        return path

    def _open(self, call: Call, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = set(mode) & set("wax+")
        path = self._to_write(path, truncates="w" in mode) if writes else self.find(path)
        return call(path, mode, *args, **kwargs)

    def _open_descriptor(self, call: Call, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_CREAT and flags & os.O_EXCL:  # a temporary file, which overwrites nothing
            descriptor = call(path, flags, *args, **kwargs)
            self._made.add(_absolute(path))
            return descriptor
        writes = flags & (os.O_WRONLY | os.O_RDWR)
        path = self._to_write(path, truncates=bool(flags & os.O_TRUNC)) if writes else self.find(path)
        return call(path, flags, *args, **kwargs)

    def _look_up(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self.find(path), *args, **kwargs)

    def _make_folder(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        if _absolute(path) not in self._spared:
            call(path, *args, **kwargs)
            self._made.add(_absolute(path))

    def _remove(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        if has_stand_in := os.path.isfile(self._stand_in(path)):
            os.remove(self._stand_in(path))
        if self._is_users(path):
            self._spared.add(_absolute(path))
        elif os.path.lexists(path) or not has_stand_in:
            call(path, *args, **kwargs)

    def _transfer(self, call: Call, source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        """A move, a copy or a link."""
        verb, origin, goal = call.__name__, _absolute(source), _absolute(target)
        moves = verb in ("rename", "replace", "move")
        if verb == "symlink":
            origin = _absolute(os.path.join(os.path.dirname(goal), os.fsdecode(source)))
        elif verb in ("move", "copy", "copy2") and os.path.isdir(goal):
            goal = os.path.join(goal, os.path.basename(origin))
        is_saved = os.path.isfile(self._stand_in(origin))
        is_new = origin in self._made
        is_garbage = (
            is_new and os.path.isfile(origin) and (has_checkpoint_name(goal) or _is_checkpoint(origin))
        )

        if not (is_saved or is_garbage or self._is_users(goal) or (moves and self._is_users(origin))):
            result = call(source, target, *args, **kwargs)
            if is_new:
                self._made.add(goal)
            if moves and os.path.isdir(self._stand_in(origin)):
                shutil.rmtree(self._stand_in(goal), ignore_errors=True)
                os.rename(self._stand_in(origin), self.divert(goal))
            return result

        if os.path.isfile(self.find(origin)) and self._stand_in(origin) != self._stand_in(goal):
            pathlib.Path(self._stand_in(goal)).unlink(missing_ok=True)
            # A copy would fill a stand-in's holes, and a link would let later writes into a real file.
            (os.link if is_saved else shutil.copyfile)(self.find(origin), self.divert(goal))
        if moves:
            is_folder = os.path.isdir(origin) and not os.path.islink(origin)
            self._remove(shutil.rmtree if is_folder else os.remove, origin)
        return goal if call.__module__ == "shutil" else None

    def _tidy(self) -> None:
        """Remove the new folders that got only stand-ins, and links to those. A resume would choose them."""
        for path in sorted(self._made, reverse=True):
            if os.path.isdir(self._stand_in(path)):
                with suppress(OSError):
                    os.rmdir(path)
        for path in self._made:
            if os.path.islink(path) and not os.path.exists(path):
                os.remove(path)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path).removeprefix("file://"))


def _is_checkpoint(path: str) -> bool:
    if has_checkpoint_name(path):
        return True
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path):  # reading a pipe or a file in /proc may block
            with open(path, "rb") as file:
                return bool(_CHECKPOINT_START.match(file.read(320)))
    return False


def _wrap(owner: Any, name: str, around: Call) -> None:
    original = getattr(owner, name)
    intercept(owner, name, partial(_on_paths, around))
    wrapper = getattr(owner, name)
    wrapper.__module__ = owner.__name__  # where pickle looks for it
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(wrapper)
    accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 has bound the functions there
    if getattr(accessor, name, None) is original:
        setattr(accessor, name, staticmethod(wrapper))


def _on_paths(around: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Hand a call to `around` if it is given plain paths, which then come first."""
    args += tuple(kwargs.pop(name) for name in ("file", "path", "src", "dst") if name in kwargs)
    # An opener comes back through `os.open`. `rmtree`, which uses `dir_fd`, was judged as a whole.
    is_indirect = any(kwargs.get(name) for name in ("opener", "dir_fd", "src_dir_fd", "dst_dir_fd"))
    if _is_guarded.get() and args and is_path(args[0]) and not is_indirect:
        return unguarded(around, call, *args, **kwargs)
    return call(*args, **kwargs)
