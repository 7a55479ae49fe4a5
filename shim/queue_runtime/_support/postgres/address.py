"""Where a PostgreSQL URL leads, and how to connect there."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from queue_runtime._support.postgres import keywords, schemas, tls
from queue_runtime.errors import InvalidArgument, StorageError

log = logging.getLogger("queue_runtime.client")

_FLAGS = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
# Neon's and Supabase's poolers in transaction mode.
_KNOWN_POOLER = re.compile(r".*-pooler\..*\.neon\.tech(:\d+)?|.*\.supabase\.com?:6543")


@dataclass(frozen=True)
class PostgresAddress:
    label: str
    """Names the server in errors."""
    arguments: dict[str, Any] = field(repr=False)
    """For `asyncpg.connect`."""
    settings: dict[str, str]
    """To send at the start of a session. They leave the search path alone."""
    pooled: bool
    schema: str | None
    """The schema that `schema=` names. No other may be used, and it is created if missing."""
    search_path: tuple[str, ...]
    """Without `schema`, the schemas for `choose_schema`. If empty, the server's default holds."""
    path_is_ambient: bool
    """Whether `search_path` came from PGOPTIONS, which may have been meant for other programs."""

    def choose_schema(self, survey: Iterable[Sequence[Any]], contents: str) -> str:
        """The first schema of the search path that holds the tables, or else the first of all.

        `survey` is the result of `schemas.SURVEY`, and `contents` names the tables in messages.
        """
        rows, search_path = list(survey), self.search_path
        existing = {name for name, _, _, _ in rows}
        holding = {name for name, _, _, holds in rows if holds}
        users = [name for name, is_users, _, _ in rows if is_users]
        path = [name for entry in search_path for name in (users if entry == "$user" else [entry])]
        first = path[0] if path else "$user"
        chosen = next((name for name in path if name in holding), first)
        by_default = [name for name, _, in_default_path, holds in rows if in_default_path and holds]
        if self.path_is_ambient and by_default and chosen not in holding:
            raise StorageError(
                f"PGOPTIONS names the schema {chosen!r}, but {contents} are in {by_default[0]!r}: "
                "put schema= in the URL to choose one"
            )
        if chosen not in existing:
            raise StorageError(
                f"search_path names the schema {chosen!r}, which {self.label} does not have: "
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


def postgres_address(url: str, *, unknown_are_settings: bool = False) -> PostgresAddress:
    in_url = keywords.in_url(url, keep_unknown=unknown_are_settings)
    found = tls.with_libpq_mode(keywords.in_environment() | in_url)
    if found.get("gssencmode") == "require":
        raise InvalidArgument("gssencmode=require is not supported: use sslmode=verify-full")
    place = ":".join(found[part] for part in ("host", "port") if found.get(part, "").strip(","))
    label = f"PostgreSQL at {place or found.get('hostaddr') or 'its default address'}"
    pooled = _FLAGS.get(found.get("pgbouncer", str(bool(_KNOWN_POOLER.fullmatch(place)))).lower())
    if pooled is None:
        raise InvalidArgument("pgbouncer must be true or false")

    program = found.get("application_name") or found.get("fallback_application_name")
    settings = {name: value for name, value in found.items() if name not in keywords.KNOWN}
    settings["application_name"] = program or "queue-runtime"
    options, path = schemas.take_search_path(found.get("options", ""))
    if options:
        settings["options"] = options
    schema = schemas.checked(found["schema"]) if "schema" in found else None
    path = found.get("search_path", path)
    search_path = schemas.names_in(path) if schema is None and path is not None else ()
    ambient = bool(search_path) and not in_url.keys() & {"options", "search_path"}
    arguments = _arguments(found, label)
    return PostgresAddress(label, arguments, settings, pooled, schema, search_path, ambient)


def _arguments(found: Mapping[str, str], label: str) -> dict[str, Any]:
    listed = found.get("hostaddr") or found.get("host")
    hosts = [host or "localhost" for host in listed.split(",")] if listed else []
    ports = [_number("port", port or "5432", 65535) for port in found.get("port", "").split(",")]
    for_driver = {name: value for name, value in found.items() if name in keywords.FOR_DRIVER}
    if len(hosts) > 1 or (not hosts and "," in os.environ.get("PGHOST", "")):
        wanted = os.environ.get("PGTARGETSESSIONATTRS") or "primary"
        for_driver.setdefault("target_session_attrs", wanted)
    context = tls.verifying_context(found, label)
    if "hostaddr" in found and (context or found.get("sslmode") == "verify-full"):
        raise InvalidArgument("with hostaddr the driver cannot verify the name: give only host")
    return {
        "dsn": f"postgresql://?{urlencode(for_driver)}",
        "host": hosts or None,
        "port": ports if "port" in found else None,
        "user": found.get("user"),
        "password": found.get("password"),
        "database": found.get("dbname"),
        "timeout": _number("connect_timeout", found.get("connect_timeout", "0"), 3600) or 10,
        "ssl": context,
    }


def _number(name: str, text: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) > most:
        raise InvalidArgument(f"{name} must be a whole number up to {most}")
    return int(text)
