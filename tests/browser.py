"""Drives the playground in the system's Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

TIMEOUT_MS = 300_000


@contextmanager
def chromium():
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@contextmanager
def open_playground(browser, url, key):
    """Yields the page. Fails if it throws, breaks its policy or loads from outside `url`'s root."""
    page = browser.new_page(viewport={"width": 1440, "height": 860})
    page.set_default_timeout(TIMEOUT_MS)
    faults, root = [], url.rpartition("aici")[0]
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(root) or faults.append(sent.url))
    page.goto(url)
    page.wait_for_selector("optgroup[label=Library]", state="attached")
    page.fill("#key", key)
    yield page
    page.close()
    assert faults == []


def run(page, example=None):
    """Press Run, and return the status that the run ends with."""
    if example:
        page.select_option("#example", label=example)
    page.click("#run")
    return finish(page)


def finish(page):
    page.wait_for_selector("#run:enabled")
    return page.text_content("#status")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def table(page, id):
    return dict(zip(texts(page, f"#{id} dt"), texts(page, f"#{id} dd"), strict=True))
