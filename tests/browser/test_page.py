"""report.html in headless Chromium."""

import shutil

from playwright.sync_api import sync_playwright

import neuron_po
from tests.support import tiny

HOSTILE = "</script><img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def test_charts_are_drawn_offline_and_users_text_stays_text(job):
    held_out = [row | {"prompt": HOSTILE} for row in tiny.rows("kto", 3)]
    report = neuron_po.train(job("kto", dataset__eval=held_out, output_dir="<b>run")).report
    browser_path, errors, requests = shutil.which("chromium") or shutil.which("chromium-browser"), [], []
    assert browser_path, "chromium is not on PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path, args=QUIET).new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        charts = page.locator(".chart").all()
        assert len(charts) == 10 and all(chart.locator(".trace path").count() for chart in charts)
        assert HOSTILE in page.inner_text("body") and page.inner_text("h1") == "<b>run"
    assert errors == [] and requests == [report.as_uri()]
