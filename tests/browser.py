"""Drives the playground in the system's Chromium or Firefox."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

TIMEOUT_MS = 120_000
DESKTOP = {"width": 1440, "height": 860}
PHONE = {"width": 390, "height": 760}
PROGRAMS = {
    "chromium": ["chromium", "chromium-browser", "google-chrome"],
    "firefox": ["firefox", "firefox-esr"],
}


@contextmanager
def browser_named(name):
    """Chromium or Firefox. The variable CHROMIUM or FIREFOX may name its program."""
    programs = [os.environ.get(name.upper(), ""), *PROGRAMS[name]]
    path = next(filter(None, map(shutil.which, programs)), None)
    assert path, f"install {name}, or name it in {name.upper()}"
    with sync_playwright() as playwright:
        if name == "firefox":  # this channel drives a stock build, through WebDriver BiDi
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@contextmanager
def open_playground(browser, url, key):
    """Yields the page. Fails if it throws, breaks its policy or loads from outside `url`'s root."""
    context = browser.new_context(viewport=DESKTOP)
    context.set_default_timeout(TIMEOUT_MS)
    faults, root = [], url.rpartition("/aici")[0]
    context.on("weberror", lambda thrown: faults.append(thrown.error))
    context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith(root) or faults.append(sent.url))
    page = context.new_page()
    page.on("dialog", lambda dialog: dialog.accept())
    try:
        page.goto(url)
        sign_in(page, key)
        yield page
    finally:
        context.close()
    assert faults == []


def type_in(page, selector, text):
    """As `page.fill`, which in Firefox fires no change event and leaves a number as it was."""
    page.press(selector, "Control+a")
    page.keyboard.type(text)


def sign_in(page, key):
    page.wait_for_selector(".entry")
    type_in(page, "#key", key)
    page.press("#key", "Enter")
    page.wait_for_selector("#controllers option", state="attached")


def write_program(page, source, entry=0):
    page.locator(".program").nth(entry).click()
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(source)


def program(page, entry=0):
    return page.locator(".program").nth(entry).evaluate("node => ace.edit(node).getValue()")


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


def joined(page, selector):
    return "".join(texts(page, selector))


def table(page, id):
    return dict(zip(texts(page, f"#{id} dt"), texts(page, f"#{id} dd"), strict=True))


def copy_as(page, format):
    page.click("#share")
    page.select_option("#format", format)
    text = page.input_value("#snippet")
    page.keyboard.press("Escape")
    return text


def paste(page, format, key, stdin=""):
    """Run a snippet as it is, and return what it prints."""
    text = copy_as(page, format)
    assert key not in text
    command = ["bash" if format == "curl" else sys.executable, "-c", text]
    environment = {**os.environ, "AICI_API_KEY": key}
    done = subprocess.run(
        command, env=environment, input=stdin, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, f"{text}\n{done.stderr}"
    return done.stdout
