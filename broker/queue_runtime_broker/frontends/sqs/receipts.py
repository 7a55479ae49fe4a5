"""Receipt handles: a lock token, with the queue it belongs to and the time it was issued."""

import functools
import struct
import zlib
from typing import NamedTuple

from queue_runtime_broker.core.tokens import TOKEN_BYTES
from queue_runtime_broker.frontends.aws.errors import AwsError, echo

_VERSION = 1
_LAYOUT = struct.Struct(f">BIQ{TOKEN_BYTES}s")


class Receipt(NamedTuple):
    token: bytes
    received_at: int
    """Zero if unknown."""


@functools.lru_cache(maxsize=1_024)
def _queue_checksum(queue: str) -> int:
    # This only detects a handle that is used on the wrong queue. The token is the secret.
    return zlib.crc32(queue.encode())


def handle_of(queue: str, token: bytes, received_at: int) -> str:
    return _LAYOUT.pack(_VERSION, _queue_checksum(queue), received_at, token).hex()


def read(queue: str, handle: str) -> Receipt:
    try:
        version, mark, received_at, token = _LAYOUT.unpack(bytes.fromhex(handle))
    except (ValueError, struct.error):
        version = None
    if version != _VERSION:
        message = f'The input receipt handle "{echo(handle)}" is not a valid receipt handle.'
        raise AwsError("ReceiptHandleIsInvalid", message)
    if mark != _queue_checksum(queue):
        raise AwsError("ReceiptHandleIsInvalid", "The receipt handle belongs to another queue.")
    return Receipt(token, received_at)
