"""From a URL to an open WebSocket, with errors that say what stood in the way."""

import base64
import os
import ssl
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

import aiohttp

from queue_runtime._protocols.native import records
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    QueueError,
    Throttled,
    Unauthorized,
    Unsupported,
)

HEARTBEAT_SECONDS = 15

_URL_FORM = "http(s)://[name:secret@]host:port, with any '/', '?' or '#' in the secret %-encoded"


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    """Without credentials, so that errors may show it."""
    authorization: str | None = field(repr=False)
    tls: ssl.SSLContext | bool

    @classmethod
    def parse(cls, url: str, options: ProviderOptions) -> Self:
        try:
            parts = urlsplit(url)
            valid = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query
        except ValueError:
            valid = False
        if not valid or parts.fragment:
            raise InvalidArgument(f"a broker's URL has the form {_URL_FORM}")
        if parts.query:
            option = parts.query.partition("=")[0]
            raise InvalidArgument(f"a broker's URL has no option {option!r}")
        credentials, _, authority = parts.netloc.rpartition("@")
        basic = base64.b64encode(unquote(credentials).encode()).decode()
        return cls(
            f"{parts.scheme}://{authority}{parts.path.rstrip('/')}",
            f"Basic {basic}" if credentials else None,
            _tls(options) if parts.scheme == "https" else True,
        )


def _tls(options: ProviderOptions) -> ssl.SSLContext | bool:
    if options.tls is not None:
        return options.tls
    if not options.verify_tls or options.ca_file is None:
        return options.verify_tls
    try:
        return ssl.create_default_context(cafile=options.ca_file)
    except OSError as error:
        reason = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArgument(f"cannot use the CA file {options.ca_file}: {reason}") from None


async def dial(session: aiohttp.ClientSession, address: Address) -> aiohttp.ClientWebSocketResponse:
    headers = {"Authorization": address.authorization} if address.authorization else {}
    try:
        return await session.ws_connect(
            address.url + records.PATH,
            protocols=[records.SUBPROTOCOL],
            headers=headers,
            ssl=address.tls,
            heartbeat=HEARTBEAT_SECONDS,
            max_msg_size=records.FRAME_BYTES + 1,
        )
    except aiohttp.WSServerHandshakeError as error:
        raise _refusal(address, error) from None
    except (aiohttp.InvalidURL, UnicodeError):
        raise InvalidArgument(f"a broker's URL has the form {_URL_FORM}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ConnectionFailed(f"cannot reach {address.url}: {_reason(error)}") from None


def _refusal(address: Address, error: aiohttp.WSServerHandshakeError) -> QueueError:
    text = error.headers.get(records.ERROR_HEADER) if error.headers else None
    if error.status in (401, 403):
        return Unauthorized(f"{address.url}: {text or f'HTTP {error.status}'}")
    if error.status == 429:
        return Throttled(f"{address.url}: {text or 'HTTP 429'}")
    if error.status >= 500:
        return ConnectionFailed(f"cannot reach {address.url}: {text or f'HTTP {error.status}'}")
    return Unsupported(
        f"{address.url}: {text}"
        if text
        else f"{address.url} answered HTTP {error.status} instead of opening a WebSocket: "
        "check that it is a broker, and that any proxy before it passes WebSockets"
    )


def _reason(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "it failed verification")
        return f"its TLS certificate is not trusted ({why}); give the CA file that `qrt env` shows"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; check that the port answers TLS"
    if isinstance(error, aiohttp.ClientResponseError):
        # Its text would show the request's headers, and with them the secret.
        return "the answer is not HTTP"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return "the connection was closed"
