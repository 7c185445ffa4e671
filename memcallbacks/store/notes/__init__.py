"""The facts about a fit that fit no table. Watchers write them, and `diagnosis` reads them.

A reader ignores kinds and fields that it does not know, so every field needs a default.
"""

from memcallbacks.store.notes.base import (
    CAUGHT,
    DOUBT,
    FAULT,
    LEAK,
    LEAK_SEARCH,
    NO_WORKSPACE,
    OTHER_PATH,
    STORE,
    Closed,
    Message,
    Note,
    Opened,
    Status,
    only,
)
from memcallbacks.store.notes.graphs import NeedlessGraph
from memcallbacks.store.notes.growth import Form, Growth, Verdict
from memcallbacks.store.notes.holding import Holding
from memcallbacks.store.notes.host import HostSample
from memcallbacks.store.notes.oom import LiveStorage, Oom, OomFacts
from memcallbacks.store.notes.setup import Setup

_ALL = (Opened, Closed, Setup, Message, HostSample, Growth, Holding, NeedlessGraph, Oom)
KINDS = {each.kind: each for each in _ALL}
