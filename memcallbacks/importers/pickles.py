"""Unpickles plain data and nothing else."""

import io
import pickle
import pickletools
import re
from typing import Any, NoReturn

from memcallbacks.errors import FormatError
from memcallbacks.importers.files import WHAT_OPENS

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_TRUNCATED = "is truncated: its pickle ends early. Copy or dump it again."


def _one_of(*opcodes: bytes) -> bytes:
    return b"[%b]" % re.escape(b"".join(opcodes))


def _counted(longest: int) -> bytes:
    """A byte that gives a length, and that many bytes."""
    return b"(?:%b)" % b"|".join(b"\\x%02x.{%d}" % (length, length) for length in range(longest + 1))


_INTEGER = b"(?:K.|M..|J....|\x8a%b)" % _counted(16)
_BARE = (
    *(pickle.MEMOIZE, pickle.EMPTY_DICT, pickle.EMPTY_LIST, pickle.EMPTY_TUPLE, pickle.NONE, pickle.NEWTRUE),
    *(pickle.NEWFALSE, pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS),
)
_FRAME = b"(?:\x95.{8})?"
# Refusing globals stops code, but not a crash: hashing nested tuples recurses, and a memo index or a length
# is trusted with an allocation. So a tuple may hold only integers, and large numbers are checked below.
_PLAIN_RUN = re.compile(
    b"(?:%b){0,4096}"
    % b"|".join(
        [
            _one_of(pickle.BINGET, pickle.BINPUT, pickle.PROTO) + b".",
            pickle.LONG_BINGET + b"....",
            _one_of(*_BARE),
            b"(?:%b%b){2}%b" % (_INTEGER, _FRAME, pickle.TUPLE2),
            _INTEGER,
            re.escape(pickle.MARK) + b"(?:%b{1,8}%b)?" % (_INTEGER, pickle.TUPLE),
            pickle.LONG_BINPUT + b"...\x00",
            _one_of(pickle.BINFLOAT, pickle.FRAME) + b".{8}",
            pickle.SHORT_BINUNICODE + _counted(255),
        ]
    ),
    re.DOTALL,
)


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that refuses every global."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise FormatError(
            f"refers to the global {f'{module}.{name}'[:100]!r}, and a snapshot is plain data. Loading it "
            f"could run code, so it was refused. {WHAT_OPENS}"
        )


def is_pickle(data: bytes) -> bool:
    """Whether the data is a pickle. The oldest protocols have no header, so their usual openings count."""
    return data.startswith(pickle.PROTO) or bool(re.match(rb"c[\w.]+\n[\w.]+\n|\(dp0\n|}q\x00", data[:300]))


def parse_pickle(data: bytes) -> Any:
    _check_opcodes(data)
    # With all of it in view, a wrong frame length cannot make the unpickler skip bytes that were checked.
    stream = io.BufferedReader(io.BytesIO(data), len(data))
    try:
        return _PlainUnpickler(stream).load()
    except (pickle.UnpicklingError, EOFError) as error:
        is_short = isinstance(error, EOFError) or "truncated" in str(error)
        raise FormatError(_TRUNCATED if is_short else f"is a damaged pickle ({error}).") from None


def _check_opcodes(data: bytes) -> None:
    position = 0
    while position < len(data):
        run = _PLAIN_RUN.match(data, position)
        if run and run.end() > position:
            position = run.end()
            continue
        opcode = data[position : position + 1]
        number = int.from_bytes(data[position + 1 : position + 5], "little")
        if opcode in (pickle.STOP, pickle.GLOBAL, pickle.STACK_GLOBAL):  # the unpickler goes no further
            return
        if opcode == pickle.BINUNICODE:
            position += 5 + number
        elif opcode == pickle.LONG_BINPUT and number < len(data):
            position += 5
        else:
            _refuse(data, position)
    raise FormatError(_TRUNCATED)


def _refuse(data: bytes, position: int) -> NoReturn:
    opcode, rest = _OPCODES.get(data[position]), data[position + 1 : position + 258]
    if opcode and opcode.arg and len(rest) <= 256:
        try:
            opcode.arg.reader(io.BytesIO(rest))
        except ValueError:
            raise FormatError(_TRUNCATED) from None
    raise FormatError(
        f"is damaged, or holds more than a snapshot's plain data: it has {opcode.name if opcode else 'junk'} "
        f"at byte {position}. {WHAT_OPENS}"
    )
