"""The note on how a fit trains."""

from dataclasses import dataclass, field

from memcallbacks.store.notes.base import Note

SWITCHED = ""  # stands for the layers that Hugging Face's own switch recomputes


@dataclass(frozen=True, kw_only=True)
class Setup(Note):
    """What decides the changes that are open to a fit, and cannot be read from a trace.

    `repeats` has the names of the modules of each class that the model repeats. Those that are mere
    `Sequential`s are listed under their parent's name and a dot.
    """

    kind = "setup"
    fit: int = 0
    framework: str | None = None  # "lightning", "fastai" or "transformers"
    repeats: dict[str, list[str]] = field(default_factory=dict)
    chain: list[str] = field(default_factory=list)  # the layers of the longest `Sequential`
    lacks_bfloat16: bool = False  # the model's device has no fast kernels for it
    is_sharded: bool = False
    checkpointed: str | None = None  # the first module in which checkpointing is switched on
    is_evaluating: bool = False  # a module with such a switch is in `eval()` mode, where that does nothing
    switch: str = "gradient_checkpointing"  # what this release of transformers calls it
    optimizer: str | None = None  # the class's name, if there is one optimizer and it is torch's
    state_copies: int = 0  # of each trained parameter, if that is known
    is_foreach: bool = False
    is_fused: bool = False
    trained_bytes: dict[str, int] = field(default_factory=dict)  # by device
