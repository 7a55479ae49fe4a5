"""Where a URL leads, so that two spellings of one place can be recognised."""

import re
from urllib.parse import parse_qs, urlsplit

from queue_runtime._client.options import scheme_of
from queue_runtime._support.paths import path_in_url

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PORTS = {"http": 80, "https": 443, "postgresql": 5432, "postgres": 5432}


def database_file(url: str) -> str | None:
    """The path of the file that holds the queues, if the URL names one."""
    if scheme_of(url) != "sqlite":
        return None
    return str(path_in_url(url.partition("://")[2].partition("?")[0][1:]))


def address_of(url: str, owner: object) -> object:
    """A value that is equal only for URLs that are sure to lead to the same place.

    Each client has its own in-memory broker, whose address is therefore `owner`.
    """
    scheme = scheme_of(url)
    if scheme == "memory":
        return owner
    if path := database_file(url):
        return path
    if endpoint := re.search(r"(?i)Endpoint\s*=\s*(sb://[^;\s]+)", url):
        url = endpoint[1]
    try:
        parts = urlsplit(url)
        host = "localhost" if parts.hostname in _LOOPBACK else parts.hostname
        query = sorted(parse_qs(parts.query).items())
        return host, parts.port or _PORTS.get(scheme), parts.path.strip("/"), repr(query)
    except ValueError:
        return url
