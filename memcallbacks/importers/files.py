"""Reads a file that may be huge, packed or damaged. An error is a sentence that lacks its path in front."""

import json
import re
from typing import Any

import pyarrow as pa

from memcallbacks.errors import FormatError
from memcallbacks.store.folders import Folder
from memcallbacks.units import GIB, MIB, format_bytes

MAX_STEPS, MAX_DEVICES, MAX_SIZE = 10_000, 128, 2**56
MAX_BYTES = 4 * GIB
MAX_DEPTH = 100  # of modules, and of the user's calls
MAX_RATIO, _RATIO_FROM = 200, 64 * MIB  # real traces unpack to about 20 times their size

_CHUNK = 4 * MIB
_PACKINGS = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
WHAT_OPENS = (
    "Pass a run's folder, a trace from `export_chrome_trace()` or a snapshot from `_dump_snapshot()`."
)


def read_bytes(file: Folder) -> bytes:
    try:
        _check_size(file.size() or 0)
        data = file.read()
    except (FormatError, MemoryError):
        raise
    except Exception as error:  # each storage client has errors of its own
        raise FormatError(f"cannot be read ({error}). Check the path and its permissions.") from None
    if packing := next((name for name, magic in _PACKINGS.items() if data.startswith(magic)), None):
        data = _unpacked(data, packing)
    _check_size(len(data))  # a server need not tell it beforehand
    if not data or data.isspace():
        raise FormatError(f"is empty. {WHAT_OPENS}")
    return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise FormatError(f"is past the size limit of {format_bytes(MAX_BYTES)}. Record fewer steps.")


def _unpacked(data: bytes, packing: str) -> bytes:
    chunks, size, packed = [], 0, pa.BufferReader(data)
    try:
        with pa.CompressedInputStream(packed, packing) as stream:
            while chunk := stream.read(_CHUNK):
                chunks.append(chunk)
                _check_size(size := size + len(chunk))
                if size > max(_RATIO_FROM, MAX_RATIO * packed.tell()):
                    raise FormatError(
                        f"unpacks to more than {MAX_RATIO} times its size, which is past the limit and "
                        "unlike any recording. If you trust it, unpack it first."
                    )
    except OSError as error:
        is_short = "Truncated" in str(error)
        fault = (
            f"truncated: its {packing} stream ends early"
            if is_short
            else f"a damaged {packing} file ({error})"
        )
        raise FormatError(f"is {fault}. Copy or export it again.") from None
    return b"".join(chunks)


def parse_json(data: bytes) -> Any:
    # Torch writes names that are not valid UTF-8: https://github.com/pytorch/pytorch/issues/121219
    text = data.decode("utf-8-sig", "replace")
    if text[:4096].lstrip()[:1] not in ("{", "[", ""):
        raise FormatError(f"is neither JSON in UTF-8 nor a snapshot's pickle. {WHAT_OPENS}")
    try:
        return json.loads(text, strict=False, parse_constant=_refuse_constant)
    except RecursionError:
        raise FormatError(f"is nested past Python's recursion limit. {WHAT_OPENS}") from None
    except json.JSONDecodeError as error:
        never_closes = error.msg != "Extra data" and not re.search(r"[{}\]]", text[error.pos :])
        if never_closes or error.msg.startswith("Unterminated"):
            raise FormatError("is truncated: its JSON ends early. Copy or export it again.") from None
        raise FormatError(f"is not valid JSON in UTF-8 ({error}). Export it again.") from None


def _refuse_constant(_: str) -> None:
    """NaN and Infinity occur in fields that we do not read, and must not pass for numbers in those we do."""


def whole(value: Any, what: str, lowest: int = 0, highest: int = MAX_SIZE) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not lowest <= value <= highest:
        shown = repr(value)[:40] if isinstance(value, int | float | str | None) else type(value).__name__
        raise FormatError(f"is damaged: {what} is {shown}, not a number from {lowest} to {highest}.")
    return value
