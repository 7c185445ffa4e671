"""Tables as plain text that fits a terminal's width."""

import io
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from memcallbacks import terminal
from memcallbacks.names import abbreviated
from memcallbacks.terminal import printable

_GAP = 2

_Column = tuple[str, list[str]]  # a header, and the cells below it


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    words: Collection[str],
    modules: str | None = None,
    spare: Sequence[str] = (),
) -> Table:
    """A table of numbers, but for the columns of `words`. Nothing is ever cropped.

    To fit the terminal it abbreviates the column of `modules`, then leaves out `spare` ones, and then wraps.
    """
    cells = zip_longest(*([*map(printable, row)] for row in [headers, *rows]), fillvalue="")
    columns = [(header, below) for header, *below in cells]
    for count in range(len(spare) + 1):
        shown = _abbreviated([column for column in columns if column[0] not in spare[:count]], modules)
        if _width(shown) <= terminal.width():
            break
    else:
        shown = [(header, list(map(_broken, below)) if header in words else below) for header, below in shown]
    made = Table(box=None, pad_edge=False)
    for header, _ in shown:
        is_words = header in words
        made.add_column(
            header, justify="left" if is_words else "right", overflow="fold", no_wrap=not is_words
        )
    for row in zip(*(below for _, below in shown), strict=True):
        made.add_row(*map(Text, row))  # as `Text`, "[bold]" is not markup
    return made


def _broken(name: str) -> str:
    """A long name in several lines, each of which ends at a dot or an underscore if it can."""
    most = max(terminal.width() * 2 // 5, len(name) // 3)
    return "\n".join(re.findall(rf".{{1,{most}}}$|.{{1,{most}}}[._ ]|.{{{most}}}", name))


def _width(columns: list[_Column]) -> int:
    return sum(max(map(cell_len, [header, *below])) + _GAP for header, below in columns) - _GAP


def _abbreviated(columns: list[_Column], modules: str | None) -> list[_Column]:
    room = terminal.width() - _width([column for column in columns if column[0] != modules]) - _GAP
    room = max(room, terminal.width() // 3)
    return [(header, abbreviated(below, room) if header == modules else below) for header, below in columns]


def rendered(*tables: Table) -> str:
    """Tables side by side where they fit, and else one below the other."""
    page = io.StringIO()
    plain: Any = {
        "color_system": None,
        "force_terminal": False,
        "force_jupyter": False,
        "legacy_windows": False,
    }
    console = Console(file=page, width=terminal.width(), height=1, **plain)
    if len(tables) > 1:
        if sum(console.measure(each).maximum + 2 * _GAP for each in tables) > console.width + 2 * _GAP:
            return "\n\n".join(map(rendered, tables))
        row = Table.grid(padding=(0, 2 * _GAP))
        row.add_row(*tables)
        tables = (row,)
    console.print(*tables)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
