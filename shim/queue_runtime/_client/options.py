"""`connect`'s options, from its arguments, then the URL's query, then the environment.

A URL can hold a secret anywhere, so no error here quotes one.
"""

import math
import os
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

from queue_runtime._model import validation
from queue_runtime._model.clock import Clock
from queue_runtime._model.definitions import checked_queue_name
from queue_runtime._model.limits import MAX_WAIT_SECONDS
from queue_runtime._model.resilience import CircuitBreaker, RetryPolicy
from queue_runtime._model.validation import Duration
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._support.database_urls import with_plain_scheme
from queue_runtime._support.environment import own_variables
from queue_runtime.errors import InvalidArgument

T = TypeVar("T")

Tls = ssl.SSLContext | bool | str | os.PathLike[str]
"""A context, whether to verify certificates, or the file of the authorities to trust."""

_POSTGRES_SCHEMES = ("postgresql", "postgres")
_DATABASE_SCHEMES = ("sqlite", *_POSTGRES_SCHEMES)

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9.-]{0,31})(\+\w+)?://")
_CONNECTION_STRING = re.compile(r"(^|;)\s*Endpoint\s*=\s*sb://", re.IGNORECASE)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _flag(text: str) -> bool:
    return _FLAGS[text.lower()]


_READERS: dict[str, Callable[[str], Any]] = {
    "prefix": str,
    "state": str,
    "timeout": float,
    "connect_timeout": float,
    "ca_file": str,
    "verify_tls": _flag,
    "retry_max_attempts": int,
    "retry_backoff": str,
    "retry_initial_delay": float,
    "retry_max_delay": float,
    "retry_jitter": float,
    "circuit_breaker": _flag,
    "circuit_failure_threshold": int,
    "circuit_success_threshold": int,
    "circuit_timeout": float,
}
_EXPECTED: dict[object, str] = {float: "a number", int: "a whole number", _flag: "true or false"}

VARIABLES = {f"QUEUE_RUNTIME_{name.upper()}": name for name in _READERS}


@dataclass(frozen=True, slots=True)
class Options:
    url: str = field(repr=False)
    """Without the query parameters that were meant for the client."""
    scheme: str
    prefix: str
    state: str | None = field(repr=False)
    retry: RetryPolicy
    circuit_breaker: CircuitBreaker | None
    provider: ProviderOptions
    deadline: float | None
    """A timeout for the client to enforce, because an embedded broker has only fixed ones."""


def resolve(
    url: str | None,
    *,
    prefix: str | None = None,
    state: str | None = None,
    retry: RetryPolicy | Literal[False] | None = None,
    circuit_breaker: CircuitBreaker | Literal[False] | None = None,
    timeout: Duration | None = None,
    connect_timeout: Duration | None = None,
    tls: Tls | None = None,
    credential: Any = None,
    clock: Clock | None = None,
) -> Options:
    url = with_plain_scheme(_url_or_default(url))
    scheme = scheme_of(url)
    url, in_query = (url, {}) if _CONNECTION_STRING.search(url) else _take_query(url)
    if scheme in _POSTGRES_SCHEMES and in_query.get("connect_timeout") == 0:
        del in_query["connect_timeout"]  # For libpq, 0 is the same as leaving it out.
    given: dict[str, Any] = {
        "prefix": prefix,
        "state": state,
        "timeout": timeout,
        "connect_timeout": connect_timeout,
    }
    found = _from_environment() | in_query | {k: v for k, v in given.items() if v is not None}
    operation_timeout = _timeout("timeout", found.get("timeout", 30))
    connect_seconds = _timeout(
        "connect_timeout", found.get("connect_timeout", min(10, operation_timeout))
    )
    if scheme in _POSTGRES_SCHEMES:
        if tls is not None or in_query.keys() & {"ca_file", "verify_tls"}:
            raise InvalidArgument("for PostgreSQL, set TLS by sslmode and sslrootcert in the URL")
        if found.keys() & {"timeout", "connect_timeout"}:
            url += f"{'&' if '?' in url else '?'}connect_timeout={math.ceil(connect_seconds)}"
    return Options(
        url=url,
        deadline=operation_timeout if scheme in _DATABASE_SCHEMES and "timeout" in found else None,
        scheme=scheme,
        prefix=checked_prefix(found.get("prefix", "")),
        state=found.get("state") or None,
        retry=_retry(retry, found),
        circuit_breaker=_breaker(circuit_breaker, found),
        provider=ProviderOptions(
            connect_timeout=connect_seconds,
            operation_timeout=operation_timeout,
            credential=credential,
            clock=clock,
            **_tls(tls, found),
        ),
    )


def scheme_of(url: str) -> str:
    if match := _SCHEME.match(with_plain_scheme(url)):
        return match[1].lower()
    if _CONNECTION_STRING.search(url):
        return "servicebus"
    raise InvalidArgument(
        "the URL has no scheme: give one such as sqlite:///queues.db or http://localhost:9672, "
        "or an Azure connection string"
    )


def _url_or_default(url: object) -> str:
    if url is None:
        url = own_variables().get("QUEUE_RUNTIME_URL")
        if not url:
            raise InvalidArgument("no URL was given, and QUEUE_RUNTIME_URL is not set")
    if not isinstance(url, str):
        raise InvalidArgument(f"a URL must be a string, not {type(url).__name__}")
    return url.strip()


def _take_query(url: str) -> tuple[str, dict[str, Any]]:
    """Split off the client's parameters, and leave the others exactly as written."""
    base, _, query = url.partition("?")
    taken, kept = {}, []
    for parameter in query.split("&"):
        name, _, value = parameter.partition("=")
        if name in _READERS:
            taken[name] = _read(name, unquote(value), f"{name} in the URL")
        elif parameter:
            kept.append(parameter)
    if not taken:
        return url, {}
    return (f"{base}?{'&'.join(kept)}" if kept else base), taken


def _from_environment() -> dict[str, Any]:
    given = own_variables()
    return {
        name: _read(name, text, variable)
        for variable, name in VARIABLES.items()
        if (text := given.get(variable))
    }


def _read(name: str, text: str, origin: str) -> Any:
    try:
        return _READERS[name](text)
    except (KeyError, ValueError):
        raise InvalidArgument(f"{origin} must be {_EXPECTED[_READERS[name]]}") from None


def _timeout(name: str, value: object) -> float:
    return validation.seconds(name, value, validation.MILLISECOND, MAX_WAIT_SECONDS)


def checked_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise InvalidArgument(f"prefix must be a string, not {type(prefix).__name__}")
    try:
        checked_queue_name(f"{prefix}q")
    except InvalidArgument:
        raise InvalidArgument(
            "prefix cannot start a queue name: use letters, digits, '_', '-', '.' and '/'"
        ) from None
    return prefix


def _settings(kind: type[T], argument: str, given: object, found: dict[str, Any], stem: str) -> T:
    if isinstance(given, kind):
        return given
    if given is not None:
        raise InvalidArgument(
            f"{argument} must be a {kind.__name__} or False, not {type(given).__name__}"
        )
    named = {name.removeprefix(stem): found[name] for name in found if name.startswith(stem)}
    named.pop("breaker", None)
    return kind(**named)


def _retry(given: object, found: dict[str, Any]) -> RetryPolicy:
    if given is False:
        return RetryPolicy(max_attempts=1)
    return _settings(RetryPolicy, "retry", given, found, "retry_")


def _breaker(given: object, found: dict[str, Any]) -> CircuitBreaker | None:
    if given is False or (given is None and found.get("circuit_breaker") is False):
        return None
    return _settings(CircuitBreaker, "circuit_breaker", given, found, "circuit_")


def _tls(given: object, found: dict[str, Any]) -> dict[str, Any]:
    if isinstance(given, ssl.SSLContext):
        return {"tls": given}
    ca_file, verify = found.get("ca_file"), found.get("verify_tls", True)
    if isinstance(given, bool):
        verify = given
    elif isinstance(given, str | os.PathLike):
        ca_file, verify = os.fspath(given), True
    elif given is not None:
        raise InvalidArgument(
            f"tls must be an SSLContext, a CA file's path or a bool, not {type(given).__name__}"
        )
    if not verify or not ca_file:
        return {"verify_tls": verify}
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArgument(f"cannot use the CA file {ca_file!r}: {why}") from None
    return {"ca_file": ca_file}
