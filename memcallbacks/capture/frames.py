"""Reads a function's variables, and leaves its frame exactly as it was.

Before Python 3.13, `f_locals` refills a dict that the frame shares with `locals()` and with debuggers. Left
full, it keeps every value alive; emptied, it makes pdb delete the variables. So the frame's slots are read.
"""

import ctypes
import inspect
import sys
from contextlib import suppress
from types import CellType, FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FIELDS_BEFORE_SLOTS = 9  # of `_PyInterpreterFrame`, in 3.11 and 3.12


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables, or of the globals that other code runs in."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return dict.copy(frame.f_globals)
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if sys.version_info >= (3, 11):
        # Indexing follows `f_frame` anew each time, and so is safe even if another thread moves the frame.
        slots: Any = ctypes.POINTER(ctypes.py_object).from_address(id(frame) + object.__basicsize__ + _WORD)
        first, cells = _FIELDS_BEFORE_SLOTS, [n for n in code.co_cellvars if n not in code.co_varnames]
    else:
        slots = ctypes.cast(id(frame) + FrameType.__basicsize__ - _WORD, ctypes.POINTER(ctypes.py_object))
        first, cells = 0, list(code.co_cellvars)
    variables = {}
    for index, name in enumerate((*code.co_varnames, *cells, *code.co_freevars), first):
        with suppress(ValueError):  # an empty slot or cell
            value = slots[index]
            is_cell = type(value) is CellType and (name in code.co_cellvars or name in code.co_freevars)
            variables[name] = value.cell_contents if is_cell else value
    return variables
