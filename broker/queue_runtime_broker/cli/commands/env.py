"""`qrt env`: the variables that point clients and SDKs at a server."""

from __future__ import annotations

import dataclasses
import os
import shlex
import socket
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote, urlsplit

import typer

from queue_runtime._support.environment import own_variables
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.options import ConfigFile, DataDir, Json

if TYPE_CHECKING:
    from queue_runtime_broker.frontends.common.access import Key
    from queue_runtime_broker.frontends.common.context import Endpoint
    from queue_runtime_broker.server.settings import ServerSettings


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
    endpoint = _endpoint(settings, url)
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


def _endpoint(settings: ServerSettings, url: str | None) -> Endpoint:
    from queue_runtime_broker.frontends.common.access import Key
    from queue_runtime_broker.server import addresses

    if record := addresses.read_server_record(settings):
        local = record.endpoint(settings)
        if record.needs_key and not settings.keys and url is None:
            output.note("warning: the broker needs a key; set QUEUE_RUNTIME_KEY, or pass --config")
    else:
        local = addresses.local_endpoint(settings, settings.port)
        url = url or settings.public_url or _http_url_from_environment()
    if (url := url or settings.public_url) is None:
        _warn_unless_listening(local)
        return local
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidArgument("--url must have the form http(s)://[name:secret@]host:port")
    key = Key(unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return addresses.endpoint_at(url, key, local.ca_file)


def _http_url_from_environment() -> str | None:
    url = own_variables().get("QUEUE_RUNTIME_URL", "")
    return url if url.startswith(("http://", "https://")) else None


def _configured_key(settings: ServerSettings, name: str | None) -> Key | None:
    from queue_runtime_broker.frontends.common.documents import suggestion

    if name is None and len(settings.keys) > 1:
        raise InvalidArgument(f"choose a key with --key: {', '.join(settings.keys)}")
    if name is None:
        return next(iter(settings.access().keys.values()), None)
    if name not in settings.keys:
        raise InvalidArgument(f"no key is called {name!r}; {suggestion(name, settings.keys)}")
    return settings.keys[name].access_key(name)


def _warn_unless_listening(endpoint: Endpoint) -> None:
    try:
        socket.create_connection((endpoint.host, endpoint.port), timeout=2).close()
    except OSError:
        output.note(f"warning: nothing is listening on {endpoint.url}; start it with `qrt serve`")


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
