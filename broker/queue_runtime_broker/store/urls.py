"""Reading database URLs. No error repeats a part of one that could be a password."""

from pathlib import Path
from urllib.parse import unquote

from queue_runtime._support.database_urls import with_plain_scheme
from queue_runtime._support.paths import path_in_url
from queue_runtime._support.postgres.address import PostgresAddress, postgres_address
from queue_runtime.errors import InvalidArgument

__all__ = ["PostgresAddress", "database_kind", "postgres_address", "sqlite_path"]

_KINDS = {
    "memory": "memory",
    "sqlite": "sqlite",
    "postgres": "postgresql",
    "postgresql": "postgresql",
}


def database_kind(url: str) -> str:
    """`memory`, `sqlite` or `postgresql`."""
    scheme, separator, _ = with_plain_scheme(url).partition("://")
    if not separator or scheme.lower() not in _KINDS:
        raise InvalidArgument("a database URL starts with sqlite:///, postgresql:// or memory://")
    return _KINDS[scheme.lower()]


def sqlite_path(url: str) -> Path:
    """Absolute and free of links, so that every process finds the same lock file beside it."""
    location, _, query = url.partition("://")[2].partition("?")
    name = unquote(location[1:])
    if name == ":memory:":
        raise InvalidArgument("use memory:// for a broker that keeps nothing")
    if not location.startswith("/") or not name or "\0" in name:
        raise InvalidArgument(
            "a SQLite URL names a file: sqlite:///relative/path.db or sqlite:////absolute/path.db"
        )
    if query:
        raise InvalidArgument(
            f"a SQLite URL has no option {query.partition('=')[0]!r}; write a ? in a path as %3F"
        )
    return path_in_url(location[1:])
