"""The schemes that hosts and frameworks give to database URLs."""

import re

from queue_runtime.errors import InvalidArgument

_POSTGRES = re.compile(r"(?:jdbc:)?(?:postgres(?:ql)?|postgis|pgsql|psql)(?:\+\w+)?://", re.I)
_SQLITE = re.compile(r"sqlite(?:\+(\w+))?://", re.I)


def with_plain_scheme(url: str) -> str:
    """A database's URL under `postgresql://` or `sqlite://`. Any other URL stays as it is."""
    if scheme := _POSTGRES.match(url):
        if scheme[0] == "postgres://":
            return url
        return f"postgresql://{url[scheme.end() :]}"
    if scheme := _SQLITE.match(url):
        if "cipher" in (scheme[1] or "").lower():
            raise InvalidArgument("an encrypted SQLite file is not supported: encrypt the messages")
        return f"sqlite://{url[scheme.end() :]}"
    return url
