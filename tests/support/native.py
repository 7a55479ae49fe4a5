"""Calling the native API in tests."""

import asyncio
import http.client
import json
import time
import uuid
from base64 import b64encode
from typing import Any, NamedTuple

from queue_runtime_broker.frontends.common.access import Key

ADMIN = Key("admin", "s3cret/with:odd@characters")
SENDER = Key("sender", "sender-secret", ["send"])
LISTENER = Key("listener", "listener-secret", ["listen"])
TEAM = Key("team", "team-secret", ["manage"], ["team-*"])
KEYS = [ADMIN, SENDER, LISTENER, TEAM]


class Reply(NamedTuple):
    status: int
    json: Any
    headers: Any


def unique(prefix="q"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def basic(key):
    return "Basic " + b64encode(f"{key.name}:{key.secret}".encode()).decode()


def call(server, method, path, body=None, *, key=None, headers=None, tls=None):
    """One HTTP request. A body that is not bytes is sent as JSON."""
    if tls is None:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    else:
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, timeout=60, context=tls)
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    headers = ({"Authorization": basic(key)} if key else {}) | (headers or {})
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        data = response.read()
    finally:
        connection.close()
    is_json = response.headers.get_content_type() == "application/json"
    return Reply(response.status, json.loads(data) if is_json else None, response.headers)


def load_of(server):
    return server.server.frontends["native"].load


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
