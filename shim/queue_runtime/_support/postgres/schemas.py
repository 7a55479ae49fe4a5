"""Which schema a URL asks for."""

import re
import string

from queue_runtime.errors import InvalidArgument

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
"""Each schema: its name, and whether it is the user's, is in the path, and holds `table`."""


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
