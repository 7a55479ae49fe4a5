"""Keeps the files in docker/ true to the product, as far as that needs no Docker engine."""

import re
import shlex
import subprocess
import sys
import tomllib
from base64 import b64encode
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

import queue_runtime as qr
from queue_runtime import errors
from queue_runtime._client.options import VARIABLES as CLIENT_VARIABLES
from queue_runtime_broker.cli.main import app
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.server import config
from queue_runtime_broker.server.records import write_server_record
from tests.support.documents import ROOT
from tests.support.haproxy import haproxy
from tests.support.postgres import free_port
from tests.support.server import PATIENCE, ServerThread

DOCKER = ROOT / "docker"
OPERATIONS = ROOT / "docs" / "operations.md"
GUIDE = ROOT / "docs" / "guides" / "on-premises.md"
FILES = [*sorted(path for path in DOCKER.glob("[!.]*") if path.is_file()), GUIDE, OPERATIONS]
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
UNIT = (DOCKER / "queue-runtime.service").read_text()
DEFAULTS = config.load_config(None, {})
KEY = Key("admin", "secret")

RULES = yaml.safe_load((DOCKER / "alerts.yml").read_text())["groups"][0]["rules"]
BROKERS = {
    name: service
    for path in DOCKER.glob("compose*.yaml")
    for name, service in yaml.safe_load(path.read_text())["services"].items()
    if "build" in service
}


def get(port, path):
    credentials = b64encode(f"{KEY.name}:{KEY.secret}".encode()).decode()
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Basic {credentials}"})
        return connection.getresponse().read().decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('server')}/queues.db"
    with ServerThread(keys=[KEY], database=database) as server:
        yield server


def test_every_variable_exists():
    known = {*config.variables(), config.KEY_VARIABLE, config.CONFIG_VARIABLE, *CLIENT_VARIABLES}
    known.add("QUEUE_RUNTIME_URL")
    used = {name for path in FILES for name in re.findall(r"QUEUE_RUNTIME_\w+", path.read_text())}
    assert config.KEY_VARIABLE in used
    assert used - known == set()


def test_every_command_and_option_exists():
    text = UNIT + GUIDE.read_text() + OPERATIONS.read_text()
    lines = re.findall(r"(?:[ `/]|^)qrt ([a-z][^`&|>\\'\n]*)", text, re.M)
    assert "serve --config /etc/queue-runtime/qrt.toml" in lines
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line


def test_the_guides_configuration_loads(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    (tmp_path / "qrt.toml").write_text(text)
    (tmp_path / "admin.secret").write_text("secret\n")
    assert config.load_config(tmp_path / "qrt.toml", {}).access().find("admin").secret == "secret"


def test_the_image_gets_all_that_the_wheel_is_built_from():
    copied = {
        source
        for arguments in re.findall(r"^COPY (?!--from)(.*)", DOCKERFILE, re.M)
        for source in arguments.split()[:-1]
    }
    admitted = re.findall(r"^!(.*)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.M)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied == set(admitted)
    assert [source for source in copied if not (ROOT / source).exists()] == []
    assert {project["project"]["readme"], *(path.split("/")[0] for path in packages)} <= copied


def test_the_files_use_the_default_port():
    balanced = re.findall(r"-\w*:(\d+)}", (DOCKER / "haproxy.cfg").read_text())
    assert balanced == [str(DEFAULTS.port)] * 3
    assert f"EXPOSE {DEFAULTS.port}\n" in DOCKERFILE
    assert BROKERS["broker"]["ports"][0].endswith(f":{DEFAULTS.port}")


@pytest.mark.parametrize("name", sorted(BROKERS))
def test_a_service_has_a_key_valid_settings_and_time_to_stop(name):
    service = BROKERS[name]
    assert ":?" in service["environment"][config.KEY_VARIABLE]
    environment = {
        variable: re.sub(r"\$\{\w+:-(.*?)}", r"\1", value)
        for variable, value in service["environment"].items()
    }
    settings = config.load_config(None, environment | {config.KEY_VARIABLE: "name:secret"})
    assert "localhost" in settings.host_names
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.shutdown_timeout


def test_systemd_leaves_time_to_stop():
    assert int(re.search(r"^TimeoutStopSec=(\d+)$", UNIT, re.M)[1]) > DEFAULTS.shutdown_timeout


def health_check(**environment):
    command = [sys.executable, "-I", "-S", DOCKER / "healthcheck.py"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_health_check_finds_the_port_that_the_server_chose(server):
    write_server_record(server.settings, server.context.endpoint)
    assert health_check(QUEUE_RUNTIME_DATA_DIR=str(server.data_dir)).returncode == 0


def test_the_health_check_fails_unless_the_server_is_ready():
    with ServerThread() as server:
        port = str(server.port)
        assert health_check(QUEUE_RUNTIME_PORT=port).returncode == 0
        server.loop.call_soon_threadsafe(server.context.stopping.set)
        unready = health_check(QUEUE_RUNTIME_PORT=port)
    stopped = health_check(QUEUE_RUNTIME_PORT=port)
    assert (unready.returncode, unready.stdout[:3]) == (1, "503")
    assert (stopped.returncode, stopped.stdout[:9]) == (1, "no answer")


@pytest.fixture(scope="module")
def samples(server):
    server.run(server.context.engine.topics.create("topic:events", Settings()))
    with qr.sync.connect(server.url_for(KEY)) as client:
        client.create_queue(qr.QueueDefinition("orders", max_messages=1, max_bytes=2**20))
        client.queue("orders").send("fits")
        with pytest.raises(errors.QueueFull):
            client.queue("orders").send("does not")
    families = text_string_to_metric_families(get(server.port, "/metrics"))
    return [sample for family in families for sample in family.samples]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the process_ metrics")
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_uses_only_what_the_server_serves(rule, samples):
    expression = rule["expr"]
    names = set(re.findall(r"\b(?:queue_runtime|process)_\w+", expression))
    assert names or "up{" in expression
    assert names <= {sample.name for sample in samples}

    served = {pair for sample in samples if sample.name in names for pair in sample.labels.items()}
    assert set(re.findall(r'(\w+)="(.*?)"', expression)) <= served
    groupings = " ".join(re.findall(r"\b(?:by|without|on) \((.*?)\)", expression))
    labels = re.findall(r"\w+", groupings) + re.findall(r"(\w+)=~", expression)
    labels += re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
    assert set(labels) <= {"job", "instance", *dict(served)}

    for choices in re.findall(r'error=~"(.*?)"', expression):
        assert [name for name in choices.split("|") if not hasattr(errors, name)] == []


def test_the_guide_explains_every_alert_and_no_other():
    explained = re.findall(r"^\| `((?:Broker|Queue|Topic)\w+)` \|", OPERATIONS.read_text(), re.M)
    assert explained == [rule["alert"] for rule in RULES]


@contextmanager
def balancer(first, second):
    port = free_port()
    ports = {"BALANCER_BIND": port, "NODE_1": first.port, "NODE_2": second.port}
    environment = {name: f"127.0.0.1:{number}" for name, number in ports.items()}
    # The file's own maxconn needs more open files than some machines allow.
    text = re.sub(r"maxconn \d+", "maxconn 100", (DOCKER / "haproxy.cfg").read_text())
    (path := first.data_dir / "haproxy.cfg").write_text(text)
    with haproxy(path, lambda: answers(port), environment):
        yield port


def answers(port):
    with suppress(OSError):
        return "ok" in get(port, "/readyz")
    return False


def test_a_client_keeps_its_lock_when_the_balancer_moves_it(tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    with (
        ServerThread(database=database) as first,
        ServerThread(database=database) as second,
        balancer(first, second) as port,
        qr.sync.connect(f"http://127.0.0.1:{port}") as client,
    ):
        client.create_queue(qr.QueueDefinition("orders", lock_duration=600))
        orders = client.queue("orders")
        orders.send("before")
        (held,) = orders.receive()
        (in_use,) = [n for n in (first, second) if 'protocol="native"' in get(n.port, "/metrics")]
        in_use.stop()

        orders.complete(held)
        orders.send("after")
        assert [message.body for message in orders.receive(max_messages=10)] == [b"after"]
