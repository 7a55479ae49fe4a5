"""What the console removes or moves is what it asked about."""

import html
import re
import sqlite3
from contextlib import closing

import pytest

import queue_runtime as qr
from tests.broker.frontends.console.test_pages import Visitor, at
from tests.support.native import ADMIN, KEYS, LISTENER, TEAM, unique
from tests.support.server import ServerThread


@pytest.fixture(scope="module")
def admin(server):
    return Visitor(server, ADMIN)


def agree(visitor, address, question=None):
    question = question or visitor.post(address, {})
    return visitor.post(address, question.fields() | {"confirmed": "yes"})


def kill(queue, reasons):
    queue.send_batch(reasons)
    for message in queue.receive(len(reasons)):
        queue.dead_letter(message, message.text)


def texts(source):
    return [message.text for message in source.peek(1000)]


def test_a_purge_spares_dead_letters_and_what_was_sent_after_the_question(admin, make_queue):
    queue = make_queue()
    kill(queue, ["dead"])
    queue.send_batch(["a", "b"])
    question = admin.post(at(queue, "purge"), {})
    assert "Purge 2 messages" in question.text
    queue.send("later")
    agree(admin, at(queue, "purge"), question)
    assert (texts(queue), texts(queue.dead_letters)) == (["later"], ["dead"])


def test_a_queue_is_deleted_unless_it_was_replaced_after_the_question(admin, client):
    definition = qr.QueueDefinition(unique())
    client.create_queue(definition)
    question = admin.post(at(definition, "delete"), {})
    client.delete_queue(definition.name)
    client.create_queue(definition)
    assert agree(admin, at(definition, "delete"), question).status == 400
    assert definition in client.list_queues()
    agree(admin, at(definition, "delete"))
    assert definition not in client.list_queues()


def test_a_group_with_the_same_count_and_other_members_is_asked_about_again(admin, make_queue):
    queue = make_queue()
    queue.send_batch(["asked", "other"])
    asked, other = queue.receive(2)
    queue.dead_letter(asked, "Bad")
    delete = at(queue, "dead-letters/delete?group=1&reason=Bad")
    question = admin.post(delete, {})
    queue.dead_letters.complete(queue.dead_letters.receive()[0])
    queue.dead_letter(other, "Bad")
    assert agree(admin, delete, question).status == 409
    assert texts(queue.dead_letters) == ["other"]


def test_reasons_that_start_alike_are_deleted_apart(admin, make_queue):
    queue, start = make_queue(), "x" * 128
    kill(queue, [start + "a", start + "b", start, start + "a"])
    assert admin.post(at(queue, f"dead-letters/delete?group=1&reason={start}"), {}).status == 400
    query = re.search(r'\?(reason=x+&amp;digest=\w+)"', admin.get(at(queue, "dead-letters")).text)
    delete = at(queue, f"dead-letters/delete?group=1&{html.unescape(query[1])}")
    assert f"{start}a" in admin.post(delete, {}).text
    agree(admin, delete)
    assert texts(queue.dead_letters) == [start + "b", start]


def test_reasons_beyond_those_counted_are_listed_and_redriven_with_their_group(admin, make_queue):
    queue = make_queue()
    kill(queue, [*map(str, range(253)), "late", "unrelated"])
    page = admin.get(at(queue, "dead-letters?unlabelled=1")).text
    assert "Other reasons" in page and "reason=unrelated" in page
    agree(admin, at(queue, "dead-letters/delete?group=1&reason=0"))
    kill(queue, ["late"])
    agree(admin, at(queue, "dead-letters/redrive?group=1&reason=late"))
    assert texts(queue) == ["late", "late"]


def test_a_locked_dead_letter_is_marked_and_its_redrive_warns_on_the_same_list(admin, make_queue):
    queue = make_queue()
    kill(queue, ["Bad"])
    queue.dead_letters.receive()
    reply = admin.post(at(queue, "dead-letters/redrive?reason=Bad"), {"sequence": 1})
    assert "reason=Bad" in reply.headers["Location"]
    page = admin.get(reply.headers["Location"]).text
    assert ">Locked<" in page and "Did not move 1 dead letter" in page and "Moved" not in page


def test_refused_outbox_messages_are_shown_retried_and_deleted_by_those_who_may(tmp_path):
    url = f"sqlite:///{tmp_path}/app.db"
    with qr.sync.connect(url) as client:
        client.create_queue(qr.QueueDefinition("old"))
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection, connection:
        for message_id in ("first", "second"):
            qr.outbox.send(connection, "old", qr.Message(message_id, message_id=message_id))
        connection.execute("UPDATE qrt_outbox SET queue = 'renamed'")
    with (
        ServerThread(database=url, keys=KEYS) as server,
        qr.sync.connect(server.url_for(ADMIN)) as client,
    ):
        admin, page = Visitor(server, ADMIN), "/console/outbox?queue=renamed"
        while "second" not in admin.get(page).text:
            pass
        assert "second" not in Visitor(server, TEAM).get(page).text
        for key, status in [(TEAM, 404), (LISTENER, 403)]:
            assert Visitor(server, key).post("/console/outbox/retry", {"id": 1}).status == status
        agree(admin, "/console/outbox/delete", admin.post("/console/outbox/delete", {"id": 1}))
        client.create_queue(qr.QueueDefinition("renamed"))
        admin.post("/console/outbox/retry", {"id": 2})
        assert [m.text for m in client.queue("renamed").receive(9, wait=60)] == ["second"]
        assert "first" not in admin.get(page).text
