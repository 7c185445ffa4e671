"""Makes the user's names safe to print."""

import sys


class PrintedText(str):
    """Text that a REPL shows as it would print. As it is printed, what stdout cannot encode is escaped."""

    def __str__(self) -> str:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return self.encode(encoding, "backslashreplace").decode(encoding)

    __repr__ = __str__


def printable(text: object) -> str:
    """One line that cannot drive a terminal: control characters are spelled as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
