"""A blocking client of a testing server's controls.

It uses `http.client`, which ignores proxy variables and which HTTP mocking libraries seldom patch.
"""

import base64
import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from typing import Any
from urllib.parse import urlencode, urlsplit

from queue_runtime._model import properties, validation
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.validation import Duration
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.remote.dialing import Address
from queue_runtime.errors import ConnectionFailed, QueueNotFound, Unsupported, error_named

_TIMEOUT_SECONDS = 60


class Controls:
    def __init__(self, url: str, ca_file: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise Unsupported("the test controls need the http:// URL of `qrt serve --testing`")
        self._address = Address.parse(url, ProviderOptions(ca_file=ca_file))

    def reset(self) -> None:
        """Keep queues, topics, subscriptions and rules, clear all else, and send the seeds."""
        self._call("POST", "reset")

    def advance(self, seconds: Duration) -> None:
        """Move the broker's clock forward. All that falls due has happened when this returns."""
        self._call("POST", "advance", seconds=validation.seconds("seconds", seconds))

    def inject(
        self,
        kind: str,
        queue: str | None = None,
        times: int | None = None,
        *,
        operation: str | None = None,
        seconds: Duration | None = None,
    ) -> None:
        """Make the next `times` calls on a queue or topic suffer a fault.

        `kind` is throttle, error, lose_reply, duplicate, reorder, expire_locks, disconnect or
        latency, which lasts `seconds`. `operation` is send, receive or settle. Without `times`,
        disconnect and expire_locks happen once, and the others until a reset.
        """
        if seconds is not None:
            seconds = validation.seconds("seconds", seconds)
        fault = {"kind": kind, "queue": queue, "times": times, "operation": operation}
        self._call("POST", "inject", **fault, seconds=seconds)

    def sent(self, name: str) -> list[ReceivedMessage]:
        """All that a queue or topic has accepted since the last reset, even if it was consumed."""
        return list(self._messages(name, 0, everything=False))

    def _messages(self, name: str, first: int, *, everything: bool) -> Iterator[ReceivedMessage]:
        start: int | None = first
        while start is not None:
            page = self._call(
                "GET", "sent", queue=name, from_sequence_number=start, everything=everything
            )
            yield from map(_message_of, page["messages"])
            start = page["next"]

    def _call(self, method: str, control: str, **arguments: object) -> Any:
        query = urlencode({name: value for name, value in arguments.items() if value is not None})
        lack = "has no test controls: start it with `qrt serve --testing`"
        return self._json(method, f"/v1/testing/{control}?{query}", lack)

    def _json(self, method: str, path: str, lack: str) -> Any:
        """`lack` ends the error for a server that does not have the path."""
        status, body = self._request(method, path)
        if status == http.client.NO_CONTENT:
            return None
        try:
            reply = json.loads(body)
            if status == http.client.OK:
                return reply
            error = error_named(reply["error"])(reply["message"])
        except (ValueError, KeyError, TypeError):
            raise ConnectionFailed(f"{self._address.url} answered HTTP {status}") from None
        if status == http.client.NOT_FOUND and not isinstance(error, QueueNotFound):
            raise Unsupported(f"{self._address.url} {lack}")
        raise error

    def _request(self, method: str, path: str) -> tuple[int, bytes]:
        address, parts = self._address, urlsplit(self._address.url)
        connection = http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)
        if parts.scheme == "https":
            tls = address.tls if isinstance(address.tls, ssl.SSLContext) else None
            connection = http.client.HTTPSConnection(
                parts.netloc, timeout=_TIMEOUT_SECONDS, context=tls
            )
        headers = {"Authorization": address.authorization} if address.authorization else {}
        try:
            with closing(connection):
                connection.request(method, parts.path + path, headers=headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionFailed(f"cannot reach {address.url}: {error}") from None


class ToolControls(Controls):
    """Adds the calls that only `qrt` and the pytest plugin make."""

    def stored(self, name: str, first: int) -> Iterator[ReceivedMessage]:
        """Every message that the log has, from a sequence number on, whatever was reset."""
        return self._messages(name, first, everything=True)

    def nodes(self) -> Any:
        """Every server answers this one."""
        return self._json("GET", "/v1/nodes", "does not list nodes: upgrade it")["nodes"]

    def names(self) -> set[str]:
        return set(self._call("GET", "names"))

    def delete(self, names: set[str]) -> None:
        for name in names:
            self._call("POST", "delete", name=name)


def _message_of(fields: dict[str, Any]) -> ReceivedMessage:
    text, encoded = fields.pop("body", ""), fields.pop("body_base64", None)
    for name in ("enqueued_at", "scheduled_for"):
        fields[name] = fields[name] and datetime.fromisoformat(fields[name])
    fields["properties"] = properties.from_json(fields["properties"])
    body = text.encode() if encoded is None else base64.b64decode(encoded)
    return ReceivedMessage(body, delay=None, delivery_count=0, state="sent", **fields)
