"""Opening a connection to a node."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import cache

from queue_runtime_broker.engine.cluster.roster import Node

Dial = Callable[[Node, bool, asyncio.Protocol], Awaitable[object]]
"""Connects the protocol to the node, over TLS if the flag is set, or raises `OSError`."""


async def dial_tcp(node: Node, tls: bool, protocol: asyncio.Protocol) -> None:
    loop = asyncio.get_running_loop()
    host, _, port = node.address.rpartition(":")
    if node.address.startswith("unix:"):
        await loop.create_unix_connection(lambda: protocol, sock=_connected_to(node.address))
    else:
        context = _tls_context() if tls else None
        await loop.create_connection(lambda: protocol, host.strip("[]"), int(port), ssl=context)


def unix_path(address: str) -> str:
    """`unix:@NAME` is in Linux's abstract namespace."""
    path = address.removeprefix("unix:")
    return f"\0{path[1:]}" if path.startswith("@") else path


def _connected_to(address: str) -> socket.socket:
    """uvloop cannot connect to an abstract name. A Unix socket connects or fails at once."""
    connected = socket.socket(socket.AF_UNIX)
    try:
        connected.setblocking(False)
        connected.connect(unix_path(address))
    except OSError:
        connected.close()
        raise
    return connected


@cache
def _tls_context() -> ssl.SSLContext:
    """A certificate may be self-signed, or name only the balancer, so it is not checked. The keys
    in the roster authenticate both ends instead, and seal every record inside TLS as well."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
