"""Keys, names and addresses for tests of the broker's Service Bus front end."""

import time
import uuid

from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.common.access import Key

ADMIN = Key("admin", "admin/secret+1=")
SENDER = Key("sender", "sender-secret", ["send"])
LISTENER = Key("listener", "listener-secret", ["listen"])
TEAM = Key("team", "team-secret", ["manage"], ["team-*"])
KEYS = [ADMIN, SENDER, LISTENER, TEAM]
HOST_NAME = "broker.test"


def connection_string(server, key=ADMIN, host="localhost"):
    return (
        f"Endpoint=sb://{host}:{server.port};SharedAccessKeyName={key.name};"
        f"SharedAccessKey={key.secret};UseDevelopmentEmulator=true"
    )


def unique(prefix="q"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def new_queue(server, prefix="q", **settings):
    name = unique(prefix)
    server.run(server.context.engine.create_queue(name, Settings(**settings)))
    return name


def summary(server, name):
    return server.run(server.context.engine.queue(name).run(Describe()))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
