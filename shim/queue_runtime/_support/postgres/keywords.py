"""A PostgreSQL URL as libpq's keywords, whichever host or framework wrote it.

No error repeats a part of the URL that could be a password.
"""

import os
import re
from difflib import get_close_matches
from urllib.parse import unquote

from queue_runtime.errors import InvalidArgument

_URL = re.compile(
    r"(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?(?P<hosts>[^@/?]*)"
    r"(?:/(?P<dbname>[^@?]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^:\[\]]*))(?::(?P<port>\d*))?")

FOR_DRIVER = {
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
    *("passfile", "service", "target_session_attrs", "krbsrvname", "gsslib"),
}
_OWN = {
    *("host", "hostaddr", "port", "user", "password", "dbname", "connect_timeout", "options"),
    *("application_name", "fallback_application_name", "channel_binding", "gssencmode"),
    *("pgbouncer", "schema", "search_path", "ssl", "sslaccept"),
}
# These are ignored: the store has its own pool and timeouts, uses UTF-8, and seeks the primary.
_IGNORED = {
    # libpq
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    *("tcp_user_timeout", "client_encoding", "sslcompression", "sslsni", "load_balance_hosts"),
    # Prisma
    *("connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size"),
    *("max_connection_lifetime", "max_idle_connection_lifetime"),
    # Rails
    *("pool", "max_connections", "encoding", "checkout_timeout", "idle_timeout"),
    *("reaping_frequency", "prepared_statements", "advisory_locks", "min_messages"),
    # Django
    *("conn_max_age", "conn_health_checks", "atomic_requests", "disable_server_side_cursors"),
    "server_side_binding",
    # SQLAlchemy, JDBC, Node and Supabase
    *("prepared_statement_cache_size", "prepare_threshold", "prepareThreshold"),
    *("uselibpqcompat", "supa", "workaround"),
}
KNOWN = FOR_DRIVER | _OWN | _IGNORED
_SYNONYMS = {
    "database": "dbname",
    "currentSchema": "search_path",
    "schema_search_path": "search_path",
    "ApplicationName": "application_name",
    "channelBinding": "channel_binding",
}
# The driver reads the other variables itself, such as PGHOST and PGPASSWORD.
_VARIABLES = {
    "PGHOSTADDR": "hostaddr",
    "PGSERVICE": "service",
    "PGOPTIONS": "options",
    "PGAPPNAME": "application_name",
    "PGCONNECT_TIMEOUT": "connect_timeout",
    "PGCHANNELBINDING": "channel_binding",
    "PGGSSENCMODE": "gssencmode",
}


def in_environment() -> dict[str, str]:
    return {name: value for key, name in _VARIABLES.items() if (value := os.environ.get(key))}


def in_url(url: str, *, keep_unknown: bool = False) -> dict[str, str]:
    """Every part of the URL under libpq's name for it. The query wins, as it does there."""
    parts = _URL.fullmatch(url.partition("://")[2])
    if parts is None:
        raise _malformed()
    found = {name: parts[name] for name in ("user", "password", "dbname")}
    found |= _hosts_and_ports(parts["hosts"].split(","))
    query = parts["query"] or ""
    hosts = []
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        name = _SYNONYMS.get(name, name)
        if name not in KNOWN and (not keep_unknown or not value or "@" in query):
            raise _unknown_option(name, query)
        if name == "schema" and not value:
            # A script's unset variable must not lead to some other schema.
            raise InvalidArgument("schema in the PostgreSQL URL is empty")
        if name == "options":
            # SQLAlchemy and Django write the spaces between settings as plus signs.
            value = re.sub(r"(?<=-c)\+|\+(?=-[c-])", " ", value)
        if name == "host":
            hosts.append(unquote(value))
        found[name] = value
    # SQLAlchemy lists hosts as host=one:5432&host=two:5432.
    if hosts and all(re.fullmatch(r"[^:/,]+:\d+", host) for host in hosts):
        found |= _hosts_and_ports(hosts)
    return {name: unquote(value) for name, value in found.items() if value}


def _hosts_and_ports(entries: list[str]) -> dict[str, str]:
    hosts, ports = [], []
    for entry in entries:
        host = _HOST.fullmatch(entry)
        if host is None:
            raise _malformed()
        hosts.append(host["ipv6"] or host["name"] or "")
        ports.append(host["port"] or "")
    return {"host": ",".join(hosts), "port": ",".join(ports)}


def _unknown_option(name: str, query: str) -> InvalidArgument:
    # With a stray ? or & in a password, the "option" is a piece of it.
    private = "@" in query or "password=" in query
    shown = "" if private else f" {name!r}"
    near = get_close_matches(name, KNOWN - _IGNORED, n=1)
    if private and not near:
        return _malformed()
    hint = f"; did you mean {near[0]!r}?" if near else ""
    return InvalidArgument(f"the PostgreSQL URL has an unknown option{shown}{hint}")


def _malformed() -> InvalidArgument:
    return InvalidArgument(
        "the URL is not of the form postgresql://user:password@host:port/database?option=value "
        "with libpq's options; percent-encode any / ? & or @ in the password"
    )
