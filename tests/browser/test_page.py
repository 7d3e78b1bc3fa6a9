"""The report and the evaluation page in headless Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import neuron_po
from tests.support import tiny

HOSTILE = "</script><img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextmanager
def opened(browser, path):
    """It must load nothing else, and raise no error."""
    page, errors, requests = browser.new_page(), [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert errors == [] and requests == [path.as_uri()]


def test_charts_are_drawn_offline_and_users_text_stays_text(job, browser):
    held_out = [row | {"prompt": HOSTILE} for row in tiny.rows("kto", 3)]
    with opened(browser, neuron_po.train(job("kto", dataset__eval=held_out, output_dir="<b>run")).report) as page:
        charts = page.locator(".chart").all()
        assert len(charts) == 11 and all(chart.locator(".trace path").count() for chart in charts)
        assert HOSTILE in page.inner_text("body") and page.inner_text("h1") == "<b>run"


def test_an_evaluation_draws_its_intervals_and_sets_answers_side_by_side(job, browser):
    run, judge = neuron_po.train(job(output_dir="<b>run")), neuron_po.train(job("reward", output_dir="judge"))
    rows = [row | {"topic": HOSTILE} for row in tiny.rows(count=12, seed=1)]
    rows[0]["prompt"] = HOSTILE
    result = neuron_po.evaluate(
        run, data={HOSTILE: rows}, by="topic", judge=judge, max_new_tokens=3, output="page.html"
    )
    with opened(browser, Path(result["page"])) as page:
        assert page.inner_text("h2") == HOSTILE and "<b>run" in page.inner_text(".verdict")
        figure = page.locator(".figure", has=page.get_by_text("Accuracy", exact=True)).first
        drawn = figure.locator("svg").evaluate(
            "svg => ['.axis', '.range'].map(name => svg.querySelector(name).getBBox()).map(box => [box.x, box.width])"
        )
        (_, axis), (left, width) = drawn
        accuracy = result["runs"][0]["sets"][HOSTILE]["accuracy"]
        assert [left / axis, (left + width) / axis] == pytest.approx([accuracy["low"], accuracy["high"]], abs=0.01)
        prompt, answer, *_ = page.locator(".answers").first.locator("pre").all()
        assert prompt.inner_text() == HOSTILE and prompt.bounding_box()["y"] == answer.bounding_box()["y"]
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
