"""The Python blocks of each page run, in order, as one script."""

import re

import pytest

from tests.support import ROOT, run_python

BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))
}

# What a page takes its reader to have at hand.
A_MODULE = """
from functools import partial
import lightning
from tests.trainers import Regressor, loader

lightning.Trainer = Trainer = partial(lightning.Trainer, accelerator="cpu", max_epochs=1)
Regressor.train_dataloader = lambda self: loader()
model, train_loader, val_loader = Regressor(), loader(), loader()
"""
A_RUN = """
import memcallbacks, torch

with memcallbacks.MemoryTracker(dirpath={!r}):
    torch.nn.Linear(8, 8)(torch.ones(8)).sum().backward()
"""
GIVEN = {
    "README.md": A_MODULE,
    "budget.md": A_MODULE,
    "distributed.md": A_MODULE,
    "lightning.md": A_MODULE,
    "format.md": A_RUN.format("memory"),
    "reports.md": A_RUN.format("lightning_logs/version_0/memory"),
}
WARNS = {"memory-grows.md": "`outputs`"}
PRINTS = {
    "budget.md": r"the step fits as it is(?s:.*)None",
    "distributed.md": r"Peak: .* of rank",
    "findings.md": r"activation: .*\(-",
    "gpu.md": r"forward\.linear_1",
    "importing.md": r"Peak: .* in aten::",
    "leftovers.md": rf"resumed +{4 * 1024 * 1025} +If it is a checkpoint",
    "memory-grows.md": r"outputs\n.*script\.py:\d+\n.*one 256\.0 KiB tensor a step",
    "out-of-memory.md": rf"0 forward 1 .*script\.py:\d+ {4 * (8 + 2**50) * 4}",
    "planning.md": r"Checkpoint plan at module level, for 28\.0 MiB",
    "reference.md": r"524288 +activation .* aten::relu",
    "reports.md": r"Stored in lightning_logs",
    "savings.md": r"0 +checkpointing(?s:.*)apply_activation_checkpointing\(model",
    "transformers.md": r"memory/train/peak_mib(?s:.*)Stored in out/memory",
}


@pytest.mark.parametrize("page", BLOCKS)
def test_the_blocks_of_a_page_run(page):
    script = "\n".join([GIVEN.get(page, ""), *BLOCKS[page]])
    result = run_python(script, warns=WARNS.get(page), env={"MPLBACKEND": "agg"})
    assert re.search(PRINTS.get(page, ""), result.stdout), result.stdout
