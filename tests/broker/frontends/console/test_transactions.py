"""A transaction in the console's timeline and recent events."""

import pytest

import queue_runtime as qr
from tests.broker.frontends.console.test_pages import Visitor
from tests.support.native import ADMIN, TEAM


@pytest.mark.parametrize("page", ["", "/message?sequence=1"])
def test_another_queue_is_named_only_to_a_key_that_covers_it(server, client, make_queue, page):
    own, other = make_queue("team"), make_queue()
    with client.transaction() as tx:
        tx.send(own, "a")
        tx.send(other, qr.Message("b", message_id="elsewhere"))
    path = f"/console/queues/{own.name}{page}"
    assert f"send elsewhere to {other.name}" in Visitor(server, ADMIN).request("GET", path).text
    limited = Visitor(server, TEAM).request("GET", path).text
    assert "1 more not shown" in limited
    assert other.name not in limited and "elsewhere" not in limited
