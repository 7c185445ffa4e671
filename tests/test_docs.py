"""The manual is true: its Python blocks run, its links lead somewhere, and its reference is complete."""

import re

import pytest

from tests import test_public as public
from tests.support import HAS_TORCHSCRIPT, ROOT, run_python

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

BLOCKS = {
    page.name: blocks
    for page in MANUAL
    if page.name != "walkthrough.md"  # tests/test_examples.py follows it
    and (
        blocks := [code for language, code in FENCED.findall(page.read_text("utf-8")) if language == "python"]
    )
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
    torch.nn.Linear(8, 8)(torch.ones({})).sum().backward()
"""
GIVEN = {
    "README.md": A_MODULE,
    "budget.md": A_MODULE,
    "checking.md": A_RUN.format("before", "4096, 8") + A_RUN.format("after", 8),
    "distributed.md": A_MODULE,
    "format.md": A_RUN.format("memory", 8),
    "reports.md": A_RUN.format("lightning_logs/version_0/memory", 8),
    "tracking.md": A_MODULE,
}
WARNS = {"memory-grows.md": "`outputs`"}
FASTAIS_TABLE = "peak_mib(?s:.*)" if HAS_TORCHSCRIPT else ""
PRINTS = {
    "budget.md": r"the step fits as it is(?s:.*)None(?s:.*)Checkpoint plan at module level, for 28\.0 MiB",
    "checking.md": r"\(-\d+",
    "distributed.md": r"Peak: .* of rank",
    "memory-grows.md": r"`outputs` .*one 256\.0 KiB tensor a step, made at script\.py:\d+",
    "out-of-memory.md": r"0 +checkpointing(?s:.*)apply_activation_checkpointing\(model",
    "reports.md": r"Stored in lightning_logs(?s:.*)Peak: .* in aten::",
    "tracking.md": rf"Stored in lightning_logs(?s:.*)Stored in out/memory(?s:.*){FASTAIS_TABLE}10 steps",
    "will-it-fit.md": r"\d+ \d+\n\{'0': 0, .*'3': 1\}",
}


@pytest.mark.parametrize("page", BLOCKS)
def test_the_blocks_of_a_page_run(page):
    blocks = [code for code in BLOCKS[page] if HAS_TORCHSCRIPT or "from fastai" not in code]
    script = "\n".join([GIVEN.get(page, ""), *blocks])
    result = run_python(script, warns=WARNS.get(page), env={"MPLBACKEND": "agg"})
    assert re.search(PRINTS.get(page, ""), result.stdout), result.stdout


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, file):
    path, _, anchor = link.partition("#")
    target = file.parent / path if path else file
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_resolve():
    pages = [ROOT / "CHANGELOG.md", *MANUAL]
    links = [(link, page) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = [f"{page.name}: {link}" for link, page in links if not resolves(link, page)]
    assert links
    assert not broken, "\n".join(broken)


def test_pages_that_the_source_names_exist():
    named = {
        link
        for folder in ("memcallbacks", "examples", "benchmarks")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".c", ".h", ".js", ".html")
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8"))
    }
    assert named
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_every_public_name_is_in_the_reference():
    text = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("reference", "format"))
    written = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    names = [*public.SIGNATURES, *public.COLUMNS.values(), *public.FLAGS, *public.FLAGS.values()]
    names += [re.sub(r"=\S+", "", arguments) for arguments in public.SIGNATURES.values()]
    wanted = {name.removeprefix("self_") for name in re.findall(r"[\w-]+", " ".join(names))}
    assert wanted - written - {"self", "__init__"} == set()
