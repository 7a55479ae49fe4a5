"""AWS JSON 1.0, which SDKs have used since late 2023."""

import functools
import json
from collections.abc import Awaitable
from typing import Any, TypeVar

import msgspec

from queue_runtime._protocols.sqs import text
from queue_runtime_broker.frontends.aws.errors import AwsError, echo
from queue_runtime_broker.frontends.aws.shapes import Reply, Shape
from queue_runtime_broker.frontends.common.http import has_more_values
from queue_runtime_broker.frontends.common.long_text import json_pieces

CONTENT_TYPE = "application/x-amz-json-1.0"

# Far more than any valid request has, so that a large batch still gets AWS's own error.
_MAX_VALUES = 100_000

S = TypeVar("S", bound=Shape)

_encode = msgspec.json.Encoder().encode


@functools.cache
def _decoder(shape: type[Shape]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape)


def decode(body: bytes, shape: type[S]) -> S:
    if has_more_values(body, _MAX_VALUES):
        raise AwsError("SerializationException", f"Malformed request: over {_MAX_VALUES} values.")
    try:
        try:
            decoded: S = _decoder(shape).decode(body or b"{}")
        except msgspec.ValidationError:
            raise
        except ValueError:
            decoded = _decoder(shape).decode(_with_valid_unicode(body))
    except (ValueError, RecursionError) as error:
        raise AwsError("SerializationException", f"Malformed request: {echo(error)}") from None
    return decoded


def _with_valid_unicode(body: bytes) -> str:
    """Replace broken Unicode, so that the field which holds it is refused with its own error."""
    document = json.loads(body.decode(errors="surrogateescape"))
    return text.without_surrogates(json.dumps(document, ensure_ascii=False))


def encode(reply: Reply | None) -> Awaitable[list[bytes]]:
    return json_pieces(reply or {})


def encode_error(error: AwsError, namespace: str) -> bytes:
    message = text.made_legal(error.message)
    return _encode({"__type": f"{namespace}#{error.shape}", "message": message})
