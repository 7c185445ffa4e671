"""The HTML report, in a real browser."""

import os
import shutil
from pathlib import Path

import pytest

from memcallbacks.reports.page import data
from tests.reports.runs import LEVELS_AFTER_OPS, ODD_NAMES
from tests.support import MIB

OFFLINE = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in OFFLINE.split())]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def show(browser):
    """Opens a run's report. Any console message, error, dialog or request then fails the test."""
    page, trouble = browser.new_page(viewport={"width": 1200, "height": 900}), []
    address = Path("report.html").absolute().as_uri()
    page.set_default_timeout(60_000)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == address or trouble.append(request.url))

    def opened(run, **options):
        run.to_html("report.html", **options)
        page.goto(address)
        page.wait_for_selector("body[data-shown]")
        return page

    yield opened
    page.close()
    assert trouble == []


def drawn(page, chart, name):
    return page.evaluate(
        "([id, name]) => byId(id).data.find((trace) => trace.name === name).y", [chart, name]
    )


def column(page, table, number):
    return page.locator(f"#{table} td:nth-child({number})").all_inner_texts()


def point_at_op(page, op_index):
    page.locator("#step-chart").scroll_into_view_if_needed()
    box = page.locator("#step-chart .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * (op_index + 0.5) / 5, box["y"] + box["height"] / 2)


def hover_over_op(page, op_index):
    point_at_op(page, op_index)
    return page.locator("#step-chart .hovertext").text_content()


def test_the_peak_comes_first_and_everything_can_be_switched(made, show):
    page = show(made(ranks=2, devices=["cuda:0", "cuda:1"]))
    assert page.inner_text("#peak").startswith("Peak: 38.0 MiB on cuda:1 of rank 1 in step 5")
    order = ["#peak", "#findings", "#run-chart", "#step-chart", "#treemap", "#ops"]
    tops = [page.locator(part).bounding_box()["y"] for part in order]
    assert tops == sorted(tops)
    assert page.inner_text("#step-peak").startswith("Peak: 38.0 MiB")

    for switch, value, shown in (("rank", "0", "0 cuda:1 5"), ("device", "cuda:0", "0 cuda:0 5")):
        page.select_option(f"#{switch}", value)
        page.wait_for_selector(f'body[data-shown="{shown}"]')
    assert drawn(page, "run-chart", "peak") == [23] * 5 + [36] + [23] * 6
    page.select_option("#step", "0")
    page.wait_for_selector('body[data-shown="0 cuda:0 0"]')
    assert drawn(page, "step-chart", "allocated")[:-1] == LEVELS_AFTER_OPS
    treemap = page.evaluate("byId('treemap').data[0]")
    sizes = {label: size / MIB for label, size in zip(treemap["labels"], treemap["values"], strict=True)}
    assert sizes == {
        "everything": 23,
        "encoder": 23,
        "parameter": 10,
        "activation": 6,
        "temporary": 6,
        "workspace": 1,
    }

    page.locator("#run-chart").scroll_into_view_if_needed()
    ring = page.locator("#run-chart .xy .scatterlayer .trace").last.locator(".point").last.bounding_box()
    page.mouse.click(ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2, delay=50)
    page.wait_for_selector('body[data-shown="0 cuda:0 5"]')


def test_hover_zoom_sort_and_filter(made, show):
    page = show(made(), step=0)
    assert "allocates 4.0 MiB, workspace 3.0 MiB" in hover_over_op(page, 0)
    page.mouse.down()
    point_at_op(page, 2)
    page.mouse.up()
    page.wait_for_function("() => byId('step-chart').layout.xaxis.range[1] < 3")

    assert column(page, "ops", 2)[:3] == ["aten::mm", "aten::linear", "aten::relu"]
    page.click("#ops th:has-text('Workspace')")
    assert column(page, "ops", 8)[:2] == ["3.0 MiB", "1.0 MiB"]
    page.click("#ops th:has-text('Workspace')")
    assert column(page, "ops", 8)[-2:] == ["1.0 MiB", "3.0 MiB"]

    page = show(made("longer", repeats=10))
    page.fill("#ops input", "RELU")
    assert column(page, "ops", 2) == ["aten::relu"] * 10


def test_names_stay_text(made, show):
    name = " ".join([*ODD_NAMES[:4], "<!-- <a href='x'>é</a> &amp; %{x}"])
    note = {"kind": "message", "topic": "names", "message": name}
    page = show(made("<img src=x>", module=name, notes=[note]))
    for part in ("#peak", "#findings", "#step-peak", "#treemap", "#ops", "#modules", "#tensors", "#regions"):
        assert name in page.text_content(part), part
    assert name in hover_over_op(page, 0)
    assert "<img src=x>" in page.inner_text("h1")


def test_runs_with_little_in_them(bare_run, show):
    page = show(bare_run)
    assert page.inner_text("#peak") == str(bare_run.peak())
    assert page.is_visible("#run-chart") == (len(bare_run.steps()) > 0)
    assert not page.is_visible("#step-chart")


def test_a_million_steps_stay_small_and_keep_their_spike(million_steps, show):
    page = show(million_steps)
    assert Path("report.html").stat().st_size < 7e6
    assert max(drawn(page, "run-chart", "peak")) == 127


def test_when_room_runs_out_each_rank_keeps_its_highest_step(made, show, monkeypatch):
    monkeypatch.setattr(data, "_BYTES_OF_STEPS", 8000)
    page = show(made(ranks=2, traced=range(12)), step=7, global_rank=0)
    kept = page.evaluate("data.steps.map((step) => [step.rank, step.step])")
    assert kept[:3] == [[0, 7], [1, 5], [0, 5]]
    assert len(kept) < 8
    assert page.inner_text("#omitted").startswith(f"{24 - len(kept)} more traced steps")


def test_a_real_gpu_trace(v100, show):
    page = show(v100)
    assert max(drawn(page, "step-chart", "allocated")) * 2**30 == 6_629_508_096
    assert page.locator("#step option").count() == 5
