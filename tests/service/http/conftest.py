import pytest
from playwright.sync_api import expect

from support.browser import launch_chromium


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        expect.set_options(timeout=30_000)
        yield browser
