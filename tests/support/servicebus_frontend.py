"""Keys, names and addresses for tests of the broker's Service Bus front end."""

import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path

from azure.servicebus.management import ServiceBusAdministrationClient

from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.common.context import Endpoint
from queue_runtime_broker.frontends.servicebus.plugin import PLUGIN
from tests.support.services import missing

ADMIN = Key("admin", "admin/secret+1=")
SENDER = Key("sender", "sender-secret", ["send"])
LISTENER = Key("listener", "listener-secret", ["listen"])
TEAM = Key("team", "team-secret", ["manage"], ["team-*"])
KEYS = [ADMIN, SENDER, LISTENER, TEAM]
HOST_NAME = "broker.test"
NODE_TESTS = Path(__file__).parents[1] / "node"


def connection_string(server, key=ADMIN, host="localhost"):
    return (
        f"Endpoint=sb://{host}:{server.port};SharedAccessKeyName={key.name};"
        f"SharedAccessKey={key.secret};UseDevelopmentEmulator=true"
    )


def admin_of(server, key=ADMIN):
    return ServiceBusAdministrationClient.from_connection_string(
        connection_string(server, key), connection_verify=server.ca_file, retry_total=0
    )


def receive(receiver, count):
    messages = []
    while len(messages) < count:
        more = receiver.receive_messages(count - len(messages), max_wait_time=60)
        assert more
        messages += more
    return messages


def printed_environment(server, host, key):
    endpoint = Endpoint(host, server.port, key=key, ca_file=Path(server.ca_file))
    return os.environ | dict(PLUGIN.environment(endpoint, PLUGIN.section()))


def run_node(script, server, host="localhost", key=None, input=""):
    """What a script in tests/node prints."""
    if not (shutil.which("node") and (NODE_TESTS / "node_modules/@azure/service-bus").is_dir()):
        missing("Node.js, and `npm install` in tests/node")
    environment = printed_environment(server, host, key)
    direct = {name: value for name, value in environment.items() if "proxy" not in name.lower()}
    done = subprocess.run(
        ["node", script], cwd=NODE_TESTS, env=direct, input=input, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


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
