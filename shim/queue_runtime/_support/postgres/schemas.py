"""Which schema a URL asks for."""

import logging
import re
import string
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from queue_runtime.errors import InvalidArgument, StorageError

if TYPE_CHECKING:
    from queue_runtime._support.postgres.address import PostgresAddress

log = logging.getLogger("queue_runtime.client")

_MAX_NAME_BYTES = 63
_ARGUMENT = re.compile(r"(?:\\.|[^\s\\])+")
_PATH_SETTING = re.compile(r"(?:-c|--)search[_-]path=(.*)", re.IGNORECASE)
_PATH_ENTRY = re.compile(r'\s*(?:"((?:[^"]|"")+)"|([^\s,"]+))\s*(?:,|$)')
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

SURVEY = """
    SELECT nspname::text, nspname = current_user, nspname = ANY(current_schemas(false)),
           EXISTS (SELECT FROM pg_class WHERE relnamespace = space.oid AND relname = '{table}')
    FROM pg_namespace AS space
"""
"""The rows that `choose` takes, once the name of one of our tables is filled in."""


def quoted(schema: str) -> str:
    """The name as an SQL identifier."""
    return '"' + schema.replace('"', '""') + '"'


def checked(schema: str) -> str:
    # The server would cut a longer name short, and two names could then lead to one schema.
    if len(schema.encode(errors="replace")) > _MAX_NAME_BYTES or not schema.isprintable():
        raise InvalidArgument(f"a schema's name is up to {_MAX_NAME_BYTES} bytes of printable text")
    if schema.startswith("pg_") or schema == "$user":
        raise InvalidArgument(f"PostgreSQL reserves the schema name {schema!r}")
    return schema


def take_search_path(options: str) -> tuple[str, str | None]:
    """Split libpq's `options` into the other settings and the value of `search_path`."""
    kept, path = [], None
    arguments = iter(_ARGUMENT.findall(options))
    for argument in arguments:
        value = next(arguments, "") if argument == "-c" else ""
        if setting := _PATH_SETTING.fullmatch(argument + value):
            path = re.sub(r"\\(.)", r"\1", setting[1])
        else:
            kept.append(f"{argument} {value}" if value else argument)
    return " ".join(kept), path


def names_in(search_path: str) -> tuple[str, ...]:
    """As the server reads it: a name without double quotes is in lower case."""
    if not search_path or _PATH_ENTRY.sub("", search_path):
        raise InvalidArgument("search_path must be names of schemas, with commas between")
    names = [
        exact.replace('""', '"') or plain.translate(_LOWER)
        for exact, plain in _PATH_ENTRY.findall(search_path)
    ]
    own = [name for name in names if name not in ("pg_catalog", "pg_temp")] or names
    return tuple(name if name == "$user" else checked(name) for name in own)


def choose(address: "PostgresAddress", survey: Iterable[Sequence[Any]], contents: str) -> str:
    """The first schema of the path that holds our tables, or else its first, which must exist."""
    rows, search_path = list(survey), address.search_path
    existing = {name for name, _, _, _ in rows}
    holding = {name for name, _, _, holds in rows if holds}
    users = [name for name, is_users, _, _ in rows if is_users]
    path = [name for entry in search_path for name in (users if entry == "$user" else [entry])]
    first = path[0] if path else "$user"
    chosen = next((name for name in path if name in holding), first)
    by_default = [name for name, _, in_default_path, holds in rows if in_default_path and holds]
    if address.path_is_ambient and by_default and chosen not in holding:
        raise StorageError(
            f"PGOPTIONS names the schema {chosen!r}, but {contents} are in {by_default[0]!r}: "
            "put schema= in the URL to choose one"
        )
    if chosen not in existing:
        raise StorageError(
            f"search_path names the schema {chosen!r}, which {address.label} does not have: "
            "create it, or name it by schema= in the URL to have it created"
        )
    if chosen != first:
        log.warning(
            "using %s in the schema %r, as it is in search_path and %r holds none; "
            "put schema= in the URL to choose one",
            contents,
            chosen,
            first,
            extra={"event": "later_schema_used"},
        )
    return chosen
