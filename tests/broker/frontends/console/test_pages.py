"""The console over plain HTTP: who may do what, and what the forms change."""

import html
import http.client
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import pytest
from msgspec import structs

import queue_runtime as qr
from queue_runtime_broker.core.decisions import administration
from queue_runtime_broker.frontends.common.access import Access, Key
from queue_runtime_broker.frontends.console import (
    pages,  # noqa: F401
    session_cookie,
)
from queue_runtime_broker.frontends.console.page_request import PAGES
from queue_runtime_broker.server.config import load_config
from tests.support.documents import ROOT
from tests.support.native import ADMIN, KEYS, LISTENER, SENDER, TEAM, unique
from tests.support.server import ServerThread
from tests.support.services import missing

EVERY_PAGE = [(method, path) for path, methods in PAGES.items() for method in methods]


class Reply(NamedTuple):
    status: int
    text: str
    headers: Any

    def fields(self):
        found = re.findall(r'<input [^>]*name="(\w+)"(?: value="([^"]*)"|( checked))', self.text)
        return {name: "on" if ticked else html.unescape(value) for name, value, ticked in found}

    def next_page(self):
        found = re.search(r'rel="next" href="([^"]+)"', self.text)
        return found and html.unescape(found[1])


class Visitor:
    def __init__(self, server, key=None):
        self.server, self.cookie = server, ""
        if key is not None:
            reply = self.post("/console/sign-in", {"name": key.name, "secret": key.secret})
            self.cookie = reply.headers["Set-Cookie"].partition(";")[0]

    def request(self, method, path, form=None, **headers):
        headers = {"Cookie": self.cookie, "Origin": self.server.url} | headers
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=60)
        try:
            body = None if form is None else urlencode(form, doseq=True)
            connection.request(method, path, body, {k: v for k, v in headers.items() if v})
            response = connection.getresponse()
            return Reply(
                response.status, response.read().decode("utf-8", "replace"), response.headers
            )
        finally:
            connection.close()

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, form, **headers):
        return self.request("POST", path, form, **headers)


@pytest.fixture(scope="module")
def admin(server):
    return Visitor(server, ADMIN)


def at(queue, page=""):
    return f"/console/queues/{queue.name}/{page}"


@pytest.mark.parametrize(("method", "path"), EVERY_PAGE)
def test_every_page_needs_a_sign_in_and_its_right(server, make_queue, method, path):
    name = make_queue().name
    address, right = path.replace("{queue}", name), PAGES[path][method][1]
    refused = Visitor(server).request(method, address)
    assert (refused.status, "Sign in" in refused.text) == (401, True)
    assert "default-src 'none'" in refused.headers["Content-Security-Policy"]
    for key in KEYS:
        allowed = (right is None or right in key.rights) and (key is not TEAM or "{" not in path)
        if path == "/console/new":
            allowed = key is ADMIN or (key is TEAM and method == "GET")
        reply = Visitor(server, key).request(method, address)
        assert (reply.status != 403, reply.status < 500) == (allowed, True), key


def test_a_key_sees_only_its_queues_and_what_its_rights_cover(server, make_queue):
    mine, other = make_queue("team"), make_queue()
    overview = Visitor(server, TEAM).get("/").text
    assert (mine.name in overview, other.name in overview) == (True, False)

    other.send(qr.Message("private body", message_id="private-id"))
    assert "private" not in Visitor(server, SENDER).get(at(other)).text
    listener, page = Visitor(server, LISTENER), at(other, "message?sequence=1")
    assert "private body" in listener.get(page).text
    other.complete(other.receive()[0])
    assert "Completed" in listener.get(page).text
    assert "private body" not in listener.get(page).text
    assert listener.get(at(other, "body?sequence=1")).status == 404
    download = Visitor(server, ADMIN).get(at(other, "body?sequence=1"))
    assert download.text == "private body"
    assert download.headers["Content-Disposition"].startswith("attachment")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": None},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_form_from_another_site_changes_nothing(admin, make_queue, headers):
    queue = make_queue()
    assert admin.post(at(queue, "send"), {"body": "x"}, **headers).status == 403
    credentials = {"name": ADMIN.name, "secret": ADMIN.secret}
    assert admin.post("/console/sign-in", credentials, **headers).status == 403
    assert admin.get(at(queue, "dead-letters/delete?group=1")).status == 405
    assert queue.stats().active == 0


def test_signing_in_and_out(server):
    visitor = Visitor(server)
    wrong = visitor.post("/console/sign-in", {"name": "admin", "secret": "not-it"})
    assert (wrong.status, "Set-Cookie" in wrong.headers, "not-it" in wrong.text) == (
        401,
        False,
        False,
    )
    for wanted, landed in [("/console/new", "/console/new"), ("//elsewhere.example", "/")]:
        form = {"name": "admin", "secret": ADMIN.secret, "next": wanted}
        reply = visitor.post("/console/sign-in", form)
        assert reply.headers["Location"] == landed
        assert "HttpOnly" in reply.headers["Set-Cookie"]
    visitor = Visitor(server, ADMIN)
    assert ADMIN.secret not in visitor.cookie + visitor.get("/console/connect").text
    visitor.post("/console/sign-out", {})
    assert visitor.get("/").status == 401


def test_a_sign_out_holds_on_every_server_of_the_database(tmp_path):
    # Servers behind one address give their cookies one name.
    shared = {"database": f"sqlite:///{tmp_path}/q.db", "config": {"public_url": "http://q.test"}}
    with ServerThread(keys=KEYS, **shared) as first, ServerThread(keys=KEYS, **shared) as second:
        leaving, staying, elsewhere = Visitor(first, ADMIN), Visitor(first, ADMIN), Visitor(second)
        leaving.post("/console/sign-out", {})
        for visitor, status in ((leaving, 401), (staying, 200)):
            elsewhere.cookie = visitor.cookie
            assert elsewhere.get("/").status == status


def test_a_cookie_holds_only_unaltered_in_time_and_under_the_same_secret(monkeypatch):
    cookie = session_cookie.SessionCookies(Access(KEYS)).issue(SENDER)
    elsewhere = session_cookie.SessionCookies(Access(KEYS))
    assert elsewhere.key_of(cookie) is SENDER
    assert elsewhere.key_of(cookie.replace("sender", "admin")) is None
    assert session_cookie.SessionCookies(Access([Key("sender", "changed")])).key_of(cookie) is None
    later = time.time() + session_cookie.LIFETIME_SECONDS + 1
    monkeypatch.setattr(session_cookie.time, "time", lambda: later)
    assert elsewhere.key_of(cookie) is None


def test_without_keys_it_is_open_unless_it_is_turned_off():
    for enabled, status in [(True, 200), (False, 404)]:
        with ServerThread(config={"console": {"enabled": enabled}}) as server:
            assert Visitor(server).get("/").status == status


def test_saving_settings_writes_only_what_was_edited(admin, client, make_queue):
    queue = make_queue(sessions=True, ttl=90, lock_duration=1.5)
    form = admin.get(at(queue, "settings")).fields()
    meanwhile = replace(client.get_queue(queue.name), max_delivery_count=3)
    client.update_queue(meanwhile)

    bad = admin.post(at(queue, "settings"), form | {"lock_duration": "soon"})
    assert (bad.status, bad.fields()["lock_duration"]) == (400, "soon")
    del form["dead_letter_on_expiry"], form["sessions"]
    assert admin.post(at(queue, "settings"), form | {"ttl": "", "max_bytes": "2MiB"}).status == 303
    edited = replace(meanwhile, ttl=None, max_bytes=2**21, dead_letter_on_expiry=False)
    assert client.get_queue(queue.name) == edited


def test_creating_a_queue(admin, client):
    form = admin.get("/console/new").fields() | {"name": unique(), "duplicate_window": "10m"}
    assert admin.post("/console/new", form).status == 303
    assert client.get_queue(form["name"]) == qr.QueueDefinition(form["name"], duplicate_window=600)
    assert admin.post("/console/new", form).status == 409
    assert "is not a queue name" in admin.post("/console/new", form | {"name": "a b"}).text


def test_a_new_session_queue_does_not_take_the_name_of_a_fifo_queue(admin, client):
    form = admin.get("/console/new").fields() | {"name": unique(), "sessions": "on"}
    fifo = f"{form['name']}.fifo"
    client.create_queue(qr.QueueDefinition(fifo, sessions=True))
    refused = admin.post("/console/new", form)
    assert (refused.status, fifo in refused.text) == (409, True)
    assert form["name"] not in [queue.name for queue in client.list_queues()]


def test_a_double_click_sends_once_and_a_bad_form_keeps_its_text(admin, make_queue):
    queue = make_queue()
    form = admin.get(at(queue, "send")).fields() | {"body": "é", "properties": '{"n": 1}'}
    for sent in (form, form, form | {"body": "edited"}):
        assert admin.post(at(queue, "send"), sent).status == 303
    assert [(m.text, m.properties) for m in queue.peek(5)] == [
        ("é", {"n": 1}),
        ("edited", {"n": 1}),
    ]
    bad = admin.post(at(queue, "send"), form | {"properties": "[", "body": "keep me"})
    assert (bad.status, "keep me" in bad.text, "JSON object" in bad.text) == (400, True, True)


def listed(admin, address):
    ids = []
    while address:
        reply = admin.get(address)
        assert reply.status == 200
        ids += re.findall(r"<bdi>(m\d+)</bdi></a>", reply.text)
        address = reply.next_page()
    return ids


def test_browsing_reaches_everything_once_and_locks_nothing(admin, make_queue):
    queue, ids = make_queue(sessions=True), [f"m{n}" for n in range(60)]
    bodies = [b"\xff\0", b"", "é".encode() * 40_000, b"[" * 100_000, b'{"a":1}', b"x" * 900_000]
    queue.send_batch(
        qr.Message(bodies[n % 6], message_id=i, session_id=i) for n, i in enumerate(ids)
    )
    assert listed(admin, at(queue, "messages")) == ids
    assert sorted(listed(admin, at(queue, "sessions"))) == sorted(ids)
    for sequence, kind in enumerate(["Binary", "Text", "Text", "Text", "JSON", "Text"], 1):
        text = admin.get(at(queue, f"message?sequence={sequence}")).text
        assert (f">{kind} ·" in text, len(text) < 100_000) == (True, True)
    assert {(m.state, m.delivery_count) for m in queue.peek(60)} == {("active", 0)}


def test_a_group_of_dead_letters_is_listed_and_changed_alone(admin, make_queue, monkeypatch):
    monkeypatch.setattr(administration, "_SEARCHED_FOR_REASON", 2)
    queue = make_queue()

    def kill(numbers):
        queue.send_batch([qr.Message("", message_id=f"m{n}") for n in numbers])
        for n, message in zip(numbers, queue.receive(100), strict=True):
            queue.dead_letter(message, "odd\n& rare" if n % 2 else "even")

    kill(range(60))
    odd = urlencode({"reason": "odd\n& rare"})
    assert listed(admin, at(queue, f"dead-letters?{odd}")) == [f"m{n}" for n in range(1, 60, 2)]
    assert admin.post(at(queue, "dead-letters/delete"), {"confirmed": "yes"}).status == 400

    delete = at(queue, f"dead-letters/delete?group=1&{odd}")
    question = admin.post(delete, {})
    assert "Delete 30 dead letters?" in question.text
    kill([61])
    agreed = question.fields() | {"confirmed": "yes"}
    admin.post(delete, agreed)
    admin.post(at(queue, "dead-letters/redrive?group=1&reason=even"), agreed)
    assert [m.message_id for m in queue.peek(100)] == [f"m{n}" for n in range(0, 60, 2)]
    assert [m.message_id for m in queue.dead_letters.peek(100)] == ["m61"]


def test_deleting_a_group_never_takes_more_than_the_question_said(admin, make_queue):
    queue = make_queue()
    queue.send_batch(["a", "b", "c"])
    first, *backlog = queue.receive(3)
    queue.dead_letter(first, "Bad")
    delete = at(queue, "dead-letters/delete?group=1&reason=Bad")
    question = admin.post(delete, {})
    assert "Delete 1 dead letter?" in question.text
    for message in backlog:
        queue.dead_letter(message, "Bad")

    again = admin.post(delete, question.fields() | {"confirmed": "yes"})
    assert queue.stats().dead_lettered == 3
    assert (again.status, "Delete 3 dead letters?" in again.text) == (409, True)
    admin.post(delete, again.fields() | {"confirmed": "yes"})
    assert queue.stats().dead_lettered == 0


def test_no_odd_address_gives_a_server_error(admin, make_queue):
    queue = make_queue(sessions=True)
    names = ["q", "start", "from", "after", "session", "sequence", "id", "reason", "queue", "count"]
    names += ["trail", "state", "order", "list", "ticked", "message_id"]
    for value in ["", "%00", "%ff", "-1", "9" * 18, "9" * 400, "%C2%B2"]:
        query = "&".join(f"{name}={value}" for name in names)
        for method, path in EVERY_PAGE:
            address = f"{path.replace('{queue}', queue.name)}?{query}"
            assert admin.request(method, address).status < 500, address
        assert admin.get(f"/console/queues/{value}/messages").status in (400, 404)


@pytest.mark.parametrize("sessions", [False, True])
def test_the_snippets_run(admin, make_queue, sessions):
    queue = make_queue(sessions=sessions)
    page = admin.get(f"/console/connect?queue={queue.name}").text
    found = re.findall(r'<pre id="([\w-]+)"[^>]*>(.*?)</pre>', page, re.DOTALL)
    code = {name: html.unescape(text).replace("SECRET", ADMIN.secret) for name, text in found}
    for name in ("python", "boto3", "azure-python"):
        exec(code[name], {})
    assert queue.stats().active == 3

    node = ROOT / "tests/node"
    if not (shutil.which("curl") and shutil.which("node") and (node / "node_modules").exists()):
        missing("curl, Node.js and the packages of tests/node")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"check": True, "timeout": 120, "cwd": node, "env": os.environ | {"PATH": path}}
    subprocess.run(["sh", "-ec", code["shell"]], **options)
    both = f"{code['aws-js']}\n{code['azure-js']}"
    subprocess.run(["node", "--input-type=module", "-e", both], **options)
    assert queue.stats().active == 7


def test_connect_names_a_queue_that_exists_or_says_that_there_is_none(server, make_queue):
    assert "snippets fail" in Visitor(server, TEAM).get("/console/connect?queue=team-no").text
    name = make_queue("team-0").name
    page = Visitor(server, TEAM).get("/console/connect").text
    assert name in page and "snippets fail" not in page


def test_erasing_needs_the_manage_right_on_every_queue_that_it_reaches(server, make_queue):
    mine, other = make_queue("team"), make_queue()
    mine.send(qr.Message("kept", message_id="m"))
    forwards = partial(structs.replace, forward_dead_letters_to=other.name)
    server.run(server.context.engine.update_queue(mine.name, forwards))
    team, erase = Visitor(server, TEAM), at(mine, "erase?message_id=m")
    reply = team.post(erase, team.post(erase, {}).fields() | {"confirmed": "yes"})
    assert ("lacks the manage right" in reply.text, mine.stats().active) == (True, 1)
    replies = [reply, team.get(at(mine)), team.get(at(mine, "dead-letters"))]
    assert not any(other.name in each.text for each in replies)


@pytest.mark.parametrize("prefix", ["ops", "//elsewhere.example", "/a/../b", "/a?b", "/v1"])
def test_a_bad_path_prefix_is_refused(prefix):
    with pytest.raises(qr.errors.InvalidArgument, match="path_prefix"):
        load_config(None, {}, console={"path_prefix": prefix})


def test_the_prefix_may_be_the_consoles_own_path():
    with ServerThread(config={"console": {"path_prefix": "/console/"}}) as server:
        visitor = Visitor(server)
        for path in ("/console", "/console/", "/console/console/topics", "/console/topics"):
            assert 'href="/console/console/outbox"' in visitor.get(path).text
        made = visitor.post("/console/console/topics", {"name": "t"})
        assert made.headers["Location"] == "/console/console/topics/t?done=topic_created"
