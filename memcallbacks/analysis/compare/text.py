"""A comparison's parts, as text for a terminal."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from memcallbacks import terminal
from memcallbacks.analysis.compare.changes import Change, Changes
from memcallbacks.names import abbreviated
from memcallbacks.terminal import paragraph, printable

_HEADERS = ["A", "B", "Change", ""]
_GAP = "  "


def as_text(sentences: Iterable[str], tables: Sequence[Changes]) -> str:
    """Sentences that each start a line, above tables whose columns line up."""
    opening = "\n".join(paragraph(sentence) for sentence in sentences if sentence)
    shown = {each.title: each.with_rest() for each in tables if each.rows}
    figures = [_HEADERS, *(row.figures() for rows in shown.values() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*figures, strict=True)]
    room = terminal.width() - sum(len(_GAP) + each for each in widths)
    labels = {title: _labels(rows, room) for title, rows in shown.items()}
    left = min(
        room, max((cell_len(label) for title in shown for label in (title, *labels[title])), default=0)
    )

    def line(label: str, cells: list[str]) -> str:
        # A name that cannot be cut takes a line of its own, so that the figures stay in their columns.
        padding = " " * (left - cell_len(label)) if cell_len(label) <= left else "\n" + " " * left
        return _GAP.join([label + padding, *map(str.rjust, cells, widths)]).rstrip()

    blocks = [
        "\n".join([line(title, _HEADERS), *map(line, labels[title], (row.figures() for row in rows))])
        for title, rows in shown.items()
    ]
    return "\n\n".join([opening, *blocks])


def _labels(rows: list[Change], width: int) -> list[str]:
    layers, labels = [printable(row.layer) for row in rows], []
    for place, row in enumerate(rows):
        room = width - cell_len(row.label("", printable(row.op))) - 1
        labels.append(row.label(abbreviated(layers, room)[place], printable(row.op)))
    return labels
