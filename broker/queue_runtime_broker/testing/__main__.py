"""The throwaway server of `qrt run` and the pytest fixture. Its arguments are FOLDER [CONFIG].

It prints one line of JSON, which is how to reach it or why it did not start. It stops when its
standard input closes, so it never outlives the process that started it.
"""

import dataclasses
import json
import os
import secrets
import sys
import threading

from msgspec.structs import replace

from queue_runtime.errors import QueueError
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.server import process
from queue_runtime_broker.server.addresses import client_variables
from queue_runtime_broker.server.config import load_config
from queue_runtime_broker.server.server import Server
from queue_runtime_broker.server.settings import KeySettings, ServerSettings, TlsSection
from queue_runtime_broker.testing.extension import ControlsExtension, with_testing_defaults


def _settings(folder: str, config: str | None = None) -> ServerSettings:
    """The file's queues, keys and limits apply, but not where it listens or keeps its data."""
    settings = load_config(config, {}, host="127.0.0.1", port=0, extra_ports=[], data_dir=folder)
    keys = settings.keys
    if keys and _manager(settings) is None:
        key = KeySettings(secret=secrets.token_hex(16), rights=["manage"])
        keys = keys | {f"testing-{secrets.token_hex(4)}": key}
    level = "warning" if settings.log_level == "info" else settings.log_level
    return with_testing_defaults(
        replace(
            settings, database=None, public_url=None, tls=TlsSection(), keys=keys, log_level=level
        )
    )


def _manager(settings: ServerSettings) -> Key | None:
    keys = settings.access().keys.values()
    return next((key for key in keys if key.allows(Right.MANAGE, None)), None)


def _exit_when_input_closes() -> None:
    while os.read(0, 1024):
        pass
    os._exit(0)  # Everything is in memory, so there is nothing to finish.


def main() -> None:
    async def started(server: Server) -> None:
        key = _manager(settings)
        endpoint = dataclasses.replace(server.context.endpoint, key=key)
        announcement = {
            "port": endpoint.port,
            "key": key and [key.name, key.secret],
            "ca_file": endpoint.ca_file and str(endpoint.ca_file),
            "environment": client_variables(settings, endpoint),
        }
        print(json.dumps(announcement), flush=True)

    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    try:
        settings = _settings(*sys.argv[1:])
        process.run(settings, started, ControlsExtension())
    except QueueError as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
