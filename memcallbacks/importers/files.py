"""Reads a file that may be huge, packed or damaged. An error is a sentence that lacks its path in front."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any

from memcallbacks.errors import FormatError
from memcallbacks.units import GIB, MIB, format_bytes

MAX_STEPS, MAX_DEVICES, MAX_SIZE = 10_000, 128, 2**56
MAX_BYTES = 4 * GIB
MAX_DEPTH = 100  # of modules, and of the user's calls
MAX_RATIO, _RATIO_FROM = 200, 64 * MIB  # real traces unpack to about 20 times their size

_CHUNK = 4 * MIB
WHAT_OPENS = (
    "Pass a run's folder, a trace from `export_chrome_trace()` or a snapshot from `_dump_snapshot()`."
)


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise FormatError(f"is not a regular file. {WHAT_OPENS}")
        _check_size(path.stat().st_size)
        with open(path, "rb") as file:
            is_packed = file.read(2) == b"\x1f\x8b"
        data = _unpacked(path) if is_packed else path.read_bytes()
    except EOFError:
        raise FormatError("is truncated: its gzip stream ends early. Copy or export it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"is a damaged gzip file ({error}). Copy or export it again.") from None
    except OSError as error:
        raise FormatError(f"cannot be read ({error.strerror}).") from None
    if not data or data.isspace():
        raise FormatError(f"is empty. {WHAT_OPENS}")
    return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise FormatError(f"is past the size limit of {format_bytes(MAX_BYTES)}. Record fewer steps.")


def _unpacked(path: Path) -> bytes:
    chunks, size = [], 0
    with open(path, "rb") as file, gzip.GzipFile(fileobj=file) as stream:
        while chunk := stream.read(_CHUNK):
            chunks.append(chunk)
            _check_size(size := size + len(chunk))
            if size > max(_RATIO_FROM, MAX_RATIO * file.tell()):
                raise FormatError(
                    f"unpacks to more than {MAX_RATIO} times its size, which is past the limit and unlike "
                    "any recording. If you trust it, unpack it first."
                )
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
