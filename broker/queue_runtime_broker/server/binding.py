"""Opens the listening sockets."""

import errno
import os
import socket
import sys
from contextlib import suppress

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.server.settings import address_of

_BACKLOG = 2_048
_RESERVED_FILES = 128
_MAX_FILES = 2**20


def bind(host: str, port: int, *, loopback_only: bool) -> list[socket.socket]:
    """One listening socket for each address of `host`, all on one port."""
    addresses = _resolve(host)
    if loopback_only and not all(_is_loopback(address) for _, address in addresses):
        raise InvalidArgument(
            f"with no access keys, anyone who reaches {host} could read and delete every queue: "
            "set QUEUE_RUNTIME_KEY=name:secret, or pass --insecure"
        )
    sockets: list[socket.socket] = []
    failure: OSError | None = None
    for family, address in addresses:
        try:
            sockets.append(_listen(family, address, port))
            port = sockets[0].getsockname()[1]
        except OSError as error:
            failure = error
            # `localhost` often names ::1 on a machine that has no IPv6.
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                while sockets:
                    sockets.pop().close()
                break
    if failure is not None and not sockets:
        raise _explained(failure, host, port)
    return sockets


def raise_file_limit(wanted: int) -> int:
    """Raise the limit on open files, and return how many connections it leaves room for."""
    if sys.platform == "win32":
        return min(wanted, 500)  # On Windows, select() takes at most 512 sockets.
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = min(wanted + _RESERVED_FILES, _MAX_FILES if hard == resource.RLIM_INFINITY else hard)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
            soft = needed
    return max(1, min(wanted, soft - _RESERVED_FILES))


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise InvalidArgument(f"cannot listen on {host}: {error.strerror}") from None
    return sorted({(family, str(address[0])) for family, _, _, _, address in found})


def _is_loopback(text: str) -> bool:
    address = address_of(text)
    return address is not None and address.is_loopback


def _listen(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    both = address == "::" and socket.has_dualstack_ipv6()
    listening = socket.create_server(
        (address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
    )
    listening.setblocking(False)
    return listening


def _explained(error: OSError, host: str, port: int) -> InvalidArgument:
    if error.errno == errno.EADDRINUSE:
        return InvalidArgument(
            f"port {port} on {host} is already in use: stop what listens there, or pass --port"
        )
    return InvalidArgument(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}")
