"""Real Chromium for the tests of pages. Import `browser` and `tab` into a conftest."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

PHONE = {"width": 360, "height": 740}
HOSTILE = "<img src=x onerror=alert(1)>{{7*7}}</td>&amp;\"'$x^2$"
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.*, EXCLUDE *localhost",
]


def launch_options():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chrome")
    if not path:
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    return {"executable_path": path, "args": _QUIET}


@pytest.fixture(scope="module")
def browser():
    """For one module: while it lives, Playwright holds this thread's event loop."""
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(**launch_options())
        yield chromium
        chromium.close()


@pytest.fixture
def tab(browser):
    context = browser.new_context()
    yield context.new_page()
    context.close()


def check_page(tab):
    """The open page fits a phone, follows dark mode, and names each of its controls."""
    tab.set_viewport_size(PHONE)
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    colours = set()
    for scheme in "dark", "light":
        tab.emulate_media(color_scheme=scheme)
        colours.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    nameless = """[...document.querySelectorAll('input:not([type=hidden]), select, button')]
        .filter(e => !(e.labels.length || e.ariaLabel || e.innerText)).map(e => e.outerHTML)"""
    assert tab.evaluate(nameless) == []
    assert tab.locator("h1").count() == 1
    assert tab.locator("script").count() == 0
