"""`qrt env`: the variables that point clients and SDKs at a server."""

from __future__ import annotations

import dataclasses
import os
import shlex
import socket
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote, urlsplit

import typer

from queue_runtime._support.environment import own_variables
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.options import ConfigFile, DataDir, Json
from queue_runtime_broker.quantities import parse_duration

if TYPE_CHECKING:
    from queue_runtime_broker.frontends.common.access import Key
    from queue_runtime_broker.frontends.common.context import Endpoint
    from queue_runtime_broker.server.records import ServerRecord
    from queue_runtime_broker.server.settings import ServerSettings

_MAX_WAIT_SECONDS = 86_400
_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 2


class Shell(StrEnum):
    SH = "sh"
    FISH = "fish"
    POWERSHELL = "powershell"
    DOTENV = "dotenv"


def env(
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The broker's address. Default: the local one."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Which configured key to use, if there are several."),
    ] = None,
    shell: Annotated[Shell, typer.Option(help="The syntax to print.")] = Shell.SH,
    wait: Annotated[
        str,
        typer.Option(metavar="DURATION", help="How long to wait for a local broker to start."),
    ] = "10s",
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Print the variables that point this client and the AWS and Azure SDKs at the broker.

    Use it as: eval "$(qrt env)"
    """
    from queue_runtime_broker.server.addresses import client_variables
    from queue_runtime_broker.server.config import load_config

    settings = load_config(config, data_dir=data_dir)
    endpoint = _endpoint(settings, url, min(parse_duration(wait), _MAX_WAIT_SECONDS))
    if key is not None or endpoint.key is None:
        endpoint = dataclasses.replace(endpoint, key=_configured_key(settings, key))
    variables = client_variables(settings, endpoint)
    if as_json:
        output.json_line(variables)
        return
    for name, value in variables.items():
        if shell is Shell.POWERSHELL:
            output.line(_assignment(shell, name, value))
        else:
            # A shell hands these bytes on as they are, so a path must be in the system's encoding.
            output.write(os.fsencode(f"{_assignment(shell, name, value)}\n"))


def _endpoint(settings: ServerSettings, url: str | None, wait: float) -> Endpoint:
    from queue_runtime_broker.server.addresses import local_endpoint
    from queue_runtime_broker.server.records import read_server_records

    record = None if url else _running_server(settings, wait)
    record = record or next(iter(read_server_records(settings)), None)
    if record is None:
        local = local_endpoint(settings, settings.port)
        url = url or settings.public_url or _http_url_from_environment()
    else:
        local = record.endpoint(settings)
        if record.needs_key and not settings.keys and url is None:
            output.note("warning: the broker needs a key; set QUEUE_RUNTIME_KEY, or pass --config")
        url = url or settings.public_url
    return local if url is None else _endpoint_at(url, local.ca_file)


def _running_server(settings: ServerSettings, wait: float) -> ServerRecord | None:
    """Wait for a server on this machine, which may have been started a moment ago.

    Returns its record, or None if it has none in this data folder or there is no such server.
    """
    from queue_runtime_broker.server.addresses import local_endpoint
    from queue_runtime_broker.server.records import read_server_records

    url = settings.public_url or _http_url_from_environment()
    expected = _endpoint_at(url, None) if url else local_endpoint(settings, settings.port)
    is_remote = url is not None and not _is_loopback(expected.host)
    deadline = time.monotonic() + wait
    while True:
        # A server writes its record before it answers, so the records are read after this.
        answered = is_remote or _answers(expected, deadline)
        for record in read_server_records(settings):
            if _answers(record.endpoint(settings), deadline):
                return record
        if answered:
            return None
        if time.monotonic() >= deadline:
            output.note(
                f"warning: nothing is listening on {expected.url}; start it with `qrt serve`"
            )
            return None
        time.sleep(_POLL_SECONDS)


def _is_loopback(host: str) -> bool:
    from queue_runtime_broker.server.settings import address_of

    address = address_of(host)
    return host == "localhost" if address is None else address.is_loopback


def _answers(endpoint: Endpoint, deadline: float) -> bool:
    """Connecting is not enough, because a server opens its port before its database."""
    address = (endpoint.host, endpoint.port)
    try:
        with socket.create_connection(address, _ANSWER_SECONDS) as connection:
            connection.settimeout(max(_ANSWER_SECONDS, deadline - time.monotonic()))
            connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            connection.recv(1)
    except OSError:
        return False
    return True


def _endpoint_at(url: str, ca_file: Path | None) -> Endpoint:
    from queue_runtime_broker.frontends.common.access import Key
    from queue_runtime_broker.server import addresses

    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidArgument("--url must have the form http(s)://[name:secret@]host:port")
    key = Key(unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return addresses.endpoint_at(url, key, ca_file)


def _http_url_from_environment() -> str | None:
    url = own_variables().get("QUEUE_RUNTIME_URL", "")
    return url if url.startswith(("http://", "https://")) else None


def _configured_key(settings: ServerSettings, name: str | None) -> Key | None:
    from queue_runtime_broker.frontends.common.documents import suggestion

    if name is None:
        usable = [each for each, key in settings.keys.items() if set(key.rights) != {"metrics"}]
        if len(usable) > 1:
            raise InvalidArgument(f"choose a key with --key: {', '.join(usable)}")
        name = next(iter(usable or settings.keys), None)
    if name is None:
        return None
    if name not in settings.keys:
        raise InvalidArgument(f"no key is called {name!r}; {suggestion(name, settings.keys)}")
    return settings.keys[name].access_key(name)


def _assignment(shell: Shell, name: str, value: str) -> str:
    match shell:
        case Shell.SH:
            return f"export {name}={shlex.quote(value)}"
        case Shell.FISH:
            escaped = value.replace("\\", "\\\\").replace("'", "\\'")
            return f"set -gx {name} '{escaped}'"
        case Shell.POWERSHELL:
            escaped = value.replace("'", "''")
            return f"$env:{name} = '{escaped}'"
        case Shell.DOTENV:
            return f"{name}={value}"
