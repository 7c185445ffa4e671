"""The note on a variable that holds memory which is no part of the model or the step."""

from dataclasses import dataclass

from memcallbacks.store.notes.base import Note


@dataclass(frozen=True, kw_only=True)
class Holding(Note):
    """What one variable held of the category `other` at one time."""

    kind = "holding"
