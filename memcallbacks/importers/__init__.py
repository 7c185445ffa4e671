"""Opens torch's own memory recordings as runs. They go through the same decoder as live recordings."""

import gc

import pyarrow as pa

from memcallbacks.errors import FormatError
from memcallbacks.importers.files import parse_json, read_bytes
from memcallbacks.importers.pickles import is_pickle, parse_pickle
from memcallbacks.importers.profiler import read_profiler_trace
from memcallbacks.importers.snapshot import read_snapshot
from memcallbacks.importers.tables import assemble
from memcallbacks.store.folders import Folder
from memcallbacks.store.run_data import RunData

# Checking every field of a million events up front would cost more than reading them.
_SIGNS_OF_DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, pa.ArrowException)


def open_file(path: Folder) -> RunData:
    """A profiler trace or an allocator snapshot, packed or not. Its content tells which, whatever its name.

    Raises:
        FormatError: If it is neither, is damaged, or is past a limit.
    """
    collecting = gc.isenabled()
    gc.disable()  # the collector would walk the growing document again and again, and find nothing
    try:
        return _open(path)
    except FormatError as error:
        raise FormatError(f"{path} {error}") from None
    except MemoryError:
        raise FormatError(f"{path} does not fit in this machine's memory. Record fewer steps.") from None
    except _SIGNS_OF_DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FormatError(
            f"{path} is damaged: a field is not as torch writes it ({cause[:200]}). Export it again."
        ) from error
    finally:
        if collecting:
            gc.enable()


def _open(path: Folder) -> RunData:
    data = read_bytes(path)
    if is_pickle(data):
        return assemble(read_snapshot(parse_pickle(data), len(data)), path.address)
    document = parse_json(data)
    del data
    imported = read_profiler_trace(document)
    del document
    return assemble(imported, path.address)
