"""How commands show a message."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from queue_runtime import ReceivedMessage
from queue_runtime._model import body_text, properties
from queue_runtime_broker.cli.support import output

PREVIEW_CHARACTERS = 60

# A receipt is a secret, and is no longer valid once the message has been printed.
_HIDDEN = ("body", "receipt", "delay")
_FIELDS = [
    field.name
    for field in fields(ReceivedMessage)
    if field.name not in _HIDDEN and not field.name.startswith("_")
]
# DEL is escaped too, because terminals act on it.
_ESCAPED = body_text.JSON_CONTROLS + b"\x7f"


def document(message: ReceivedMessage) -> dict[str, Any]:
    """The message under the API's field names. A body that is not text is in `body_base64`."""
    found = {name: getattr(message, name) for name in _FIELDS}
    found["properties"] = properties.to_json(message.properties)
    text, is_base64 = body_text.text_or_base64(message.body, _ESCAPED)
    found["body_base64" if is_base64 else "body"] = text
    return found


def json_lines(messages: Sequence[ReceivedMessage]) -> bytes:
    return b"".join(output.encoded_json(document(message)) for message in messages)


def exact_lines(messages: Sequence[ReceivedMessage]) -> bytes:
    return b"".join(message.body + b"\n" for message in messages)


def terminal_lines(messages: Sequence[ReceivedMessage]) -> bytes:
    return b"".join(output.encoded_line(_as_text(message.body)) for message in messages)


def preview(message: ReceivedMessage) -> str:
    return shortened(_as_text(message.body[: 4 * (PREVIEW_CHARACTERS + 1)]))


def shortened(text: str, longest: int = PREVIEW_CHARACTERS) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."


def _as_text(body: bytes) -> str:
    return body.decode(errors="backslashreplace")
