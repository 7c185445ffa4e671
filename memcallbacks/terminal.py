"""The terminal's width, and the user's names made safe to print in it."""

import shutil
import sys
import textwrap

_NARROWEST, _WIDEST_PROSE = 60, 120


def width() -> int:
    """The terminal's columns, or 80 in a log. In a very narrow one, lines wrap so that no figure is cut."""
    return max(shutil.get_terminal_size().columns, _NARROWEST)


def prose_width() -> int:
    return min(width(), _WIDEST_PROSE)


def paragraph(text: object, most_lines: int | None = None) -> str:
    wrapper = textwrap.TextWrapper(prose_width(), subsequent_indent="  ", break_on_hyphens=False)
    wrapper.max_lines, wrapper.placeholder = most_lines, " ..."
    return wrapper.fill(printable(text))


class PrintedText(str):
    """Text that a REPL shows as it would print. As it is printed, what stdout cannot encode is escaped."""

    def __str__(self) -> str:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return self.encode(encoding, "backslashreplace").decode(encoding)

    __repr__ = __str__


def printable(text: object) -> str:
    """One line that cannot drive a terminal: control characters are spelled as escapes."""
    if (line := str(text)).isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
