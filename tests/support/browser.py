"""A real Chromium that can reach nothing but loopback."""

import shutil
from contextlib import contextmanager

from tests.support.services import missing

# The shell is the same browser without its user interface, and opens a page much sooner.
_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """Playwright's blocking API occupies the thread's event loop until the block is left."""
    from playwright.sync_api import sync_playwright

    if (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)) is None:
        missing("Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


def sign_in(page, key):
    page.get_by_label("Key name").fill(key.name)
    page.get_by_label("Secret").fill(key.secret)
    page.keyboard.press("Enter")
