"""A queue's own Service Bus keys and the SNS signing key stay out of everything that shows it."""

import base64

import pytest

from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.azure_settings import AUTHORIZATION_RULES
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.servicebus import authorization_rules
from tests.support.cli import qrt
from tests.support.native import call
from tests.support.server import ServerThread
from tests.support.stores import sql

SECRET = "never-to-be-shown"
RULE = authorization_rules.AuthorizationRule("sender", [Right.SEND], SECRET, SECRET)
SETTINGS = authorization_rules.stored_in(Settings(), [RULE])
FORMS = SECRET, base64.b64encode(SETTINGS.protocol_data[AUTHORIZATION_RULES]).decode(), "PRIVATE"


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_no_view_of_a_queue_shows_a_secret(store, tmp_path, request):
    url = f"sqlite:///{tmp_path}/q.db"
    if store == "postgresql":
        url = request.getfixturevalue("postgres_url")
    with ServerThread(database=url) as server:
        engine = server.context.engine
        server.run(engine.create_queue("orders", SETTINGS))
        server.run(engine.signer.certificate())
        events = str(server.run(sql(url, "SELECT event FROM qrt_events")))
        shown = [
            events,
            *(str(call(server, "GET", f"/v1/queues/orders{p}").json) for p in ("", "/history")),
            qrt("log", "orders", "--json", "--url", server.url).text,
            qrt("export", "--url", server.url).text,
            qrt("migrate", "--from", server.url, "--to", "memory://", "--dry-run").text,
        ]
    assert "lock_ms" in events
    assert "BEGIN CERTIFICATE" in events
    assert [form for form in FORMS for text in shown if form in text] == []
