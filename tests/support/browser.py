"""A real Chromium, for the tests of HTML pages."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def launch_chromium():
    """Yield a headless browser, or skip the test if none is installed."""
    executable_path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable_path is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@contextmanager
def open_monitored_page(browser, base_url):
    """Yield a page, then assert that it had no script error, no CSP violation and no request outside `base_url`."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    errors = []

    def record_console_message(message):
        # The browser also logs each 4xx and 503 response of the API, which some tests expect.
        if not re.search(r"responded with a status of (4|503)", message.text):
            errors.append(message.text)

    def record_external_request(request):
        if not request.url.startswith((base_url, "data:")):
            errors.append(request.url)

    page.on("pageerror", errors.append)
    page.on("console", record_console_message)
    page.on("request", record_external_request)
    yield page
    page.close()
    assert errors == []


def list_clipped_elements(page):
    """Return the text of each element that extends past the window, and of each id that its container cuts off."""
    return page.evaluate("""() => {
        const getRight = (node) => node.getBoundingClientRect().right;
        const isClipped = (node) => [node, node.parentElement].some((box) => box.scrollWidth > box.clientWidth + 1);
        const outside = [...document.querySelectorAll("main *")].filter((node) => getRight(node) > innerWidth);
        return [...outside, ...[...document.querySelectorAll("bdi")].filter(isClipped)].map((node) => node.textContent);
    }""")
