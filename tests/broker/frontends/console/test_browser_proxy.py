"""The console on PostgreSQL, with two nodes behind a proxy that ends TLS and adds a path."""

import socket

import psycopg
import pytest
from playwright.sync_api import expect

import queue_runtime as qr
from tests.broker.frontends.console.test_browser_on_call import follow, halt, press
from tests.broker.frontends.console.test_removal import texts
from tests.support.browser import sign_in
from tests.support.haproxy import haproxy
from tests.support.native import ADMIN, KEYS
from tests.support.postgres import free_port
from tests.support.server import ServerThread
from tests.support.sqs_frontend import eventually

PREFIX = "/ops/queues"

# Requests go to the nodes in turn. One gets the path as it is, and the other without the prefix.
_PROXY = """
global
    maxconn 50
    nbthread 1
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
frontend outside
    bind 127.0.0.1:{port} ssl crt {certificate}
    http-request deny deny_status 404 unless {{ path_beg {prefix} }}
    http-request set-var(proc.turn) var(proc.turn,0),add(1)
    use_backend stripping if {{ var(proc.turn),odd }}
    default_backend passing
backend passing
    server node 127.0.0.1:{first}
backend stripping
    http-request replace-path {prefix}/?(.*) /\\1
    server node 127.0.0.1:{second}
"""


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def database(postgres_server):
    return postgres_server.create_database()


@pytest.fixture(scope="module")
def server(database):
    with node(database) as running:
        yield running


def node(database):
    return ServerThread(database=database, keys=KEYS, config={"console": {"path_prefix": PREFIX}})


@pytest.fixture(scope="module")
def address(server, database):
    port, path = free_port(), server.data_dir / "haproxy.cfg"
    certificate = server.data_dir / "tls" / "private.pem"
    with node(database) as second:
        places = {"port": port, "first": server.port, "second": second.port}
        path.write_text(_PROXY.format(prefix=PREFIX, certificate=certificate, **places))
        with haproxy(path, lambda: listens(port)):
            yield f"https://127.0.0.1:{port}{PREFIX}"


@pytest.fixture
def page(browser, address):
    """Fails the test if a request leaves the prefix or is not served."""
    faults = []
    with browser.new_page(ignore_https_errors=True) as page:
        page.set_default_timeout(60_000)
        page.goto(address)
        sign_in(page, ADMIN)
        expect(page.get_by_role("heading", name="Queues", exact=True)).to_be_visible()
        page.on("response", lambda reply: reply.status > 401 and faults.append(reply.url))
        yield page
    assert faults == []


def test_every_link_and_the_cookie_stay_under_the_prefix(page, address, make_queue):
    halt(make_queue(sessions=True, halt_sessions=True), "o1")
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["secure"]) == (PREFIX, True)
    seen, waiting = set(), [f"{address}/"]
    while waiting:
        link = waiting.pop()
        if (path := link.partition("?")[0]) in seen or path.endswith("/body"):
            continue
        seen.add(path)
        page.goto(link)
        waiting += page.evaluate("[...document.links].map((link) => link.href.split('#')[0])")
        targets = page.evaluate(
            """[...document.querySelectorAll("[src], [href], [action], [formaction]")]
            .map((each) => each.src || each.href || each.formAction || each.action)"""
        )
        assert [each for each in targets if not each.startswith(address)] == []
    assert len(seen) >= 12
    press(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.context.cookies() == []


def test_a_halted_session_is_seen_live_redriven_and_erased(page, make_queue):
    queue = make_queue("team/orders", sessions=True, halt_sessions=True)
    halt(queue, "o1")
    follow(page, "1 halted")
    follow(page, "Halted at #1")
    press(page, "Redrive")
    expect(page.get_by_role("status")).to_contain_text("Moved 1")
    assert texts(queue) == ["o1-paid", "o1-shipped"]
    follow(page, "o1")
    press(page, "Erase session")
    press(page, "Erase")
    expect(page.get_by_role("status")).to_contain_text("Erased 2 messages")
    assert texts(queue) == []


def test_a_form_outlasts_its_sign_in(page, address):
    follow(page, "New queue")
    page.get_by_label("Name", exact=True).fill("kept")
    page.context.clear_cookies()
    press(page, "Create queue")
    sign_in(page, ADMIN)
    press(page, "Create queue")
    expect(page).to_have_url(f"{address}/console/queues/kept?done=created")


def test_a_refused_outbox_message_is_retried(page, client, database, make_queue):
    queue = make_queue()
    with psycopg.connect(database) as connection:
        qr.outbox.send(connection, queue.name, qr.Message("late", message_id="m"))
        connection.execute("UPDATE qrt_outbox SET queue = 'renamed'")
    refused = page.get_by_role("link", name="1 refused by renamed")
    eventually(lambda: follow(page, "Outbox") or refused.count())
    refused.click()
    client.create_queue(qr.QueueDefinition("renamed"))
    press(page, "Retry")
    assert [message.text for message in client.queue("renamed").receive(wait=60)] == ["late"]
