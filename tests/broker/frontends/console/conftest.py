import pytest
from playwright.sync_api import expect

import queue_runtime as qr
from tests.support.browser import chromium, sign_in
from tests.support.native import ADMIN, KEYS, unique
from tests.support.server import ServerThread

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    with ServerThread(keys=KEYS) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with qr.sync.connect(server.url_for(ADMIN)) as connected:
        yield connected


@pytest.fixture
def make_queue(client):
    made = []

    def make(prefix="q", **settings):
        made.append(unique(prefix))
        client.create_queue(qr.QueueDefinition(made[-1], **settings))
        return client.queue(made[-1])

    yield make
    for name in made:
        client.delete_queue(name)


@pytest.fixture(scope="module")
def browser():
    """It lasts for one module only, because no async test can run while it is open."""
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def signed_in(browser, server):
    page = browser.new_page(base_url=server.url)
    page.set_default_timeout(60_000)
    page.goto("/console/connect")
    sign_in(page, ADMIN)
    expect(page.get_by_role("heading", name="Connect")).to_be_visible()
    return page


@pytest.fixture
def page(signed_in, server):
    """Fails the test on a script error, a breach of the policy, or a request to anywhere else."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(str(error)),
        "console": lambda note: "Policy" in note.text and faults.append(note.text),
        "request": lambda sent: sent.url.startswith(server.url) or faults.append(sent.url),
    }
    for event, listener in listeners.items():
        signed_in.on(event, listener)
    yield signed_in
    signed_in.goto("/console/connect")
    for event, listener in listeners.items():
        signed_in.remove_listener(event, listener)
    assert faults == []
