import json
import re
from pathlib import Path

import pytest

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.server.config import load_config, misspelled_variables, variables

MANUAL = Path(__file__).parents[3] / "docs" / "configuration.md"

SAMPLE = """\
port = 7000
data_dir = "state"

[history]
max_age = "2h"

[keys.shop]
secret = "s"
rights = ["send"]
queues = ["orders*"]

[queues."orders.eu"]
sessions = true
max_delivery_count = "none"
max_bytes = "1GiB"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, environment=None, name="qrt.toml", **overrides):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / name, environment or {}, **overrides)

    return load


def test_a_file_declares_settings_keys_and_queues(load, tmp_path):
    settings = load(SAMPLE)
    assert (settings.port, settings.history.max_age) == (7000, 7200)
    assert settings.database_url == f"sqlite:///{tmp_path}/state/queues.db"
    key = settings.access().keys["shop"]
    assert (key.rights, key.queues) == ({Right.SEND}, ("orders*",))
    assert settings.definitions() == [
        QueueDefinition("orders.eu", sessions=True, max_delivery_count=None, max_bytes=2**30)
    ]


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("\n", "\r\n\r\n"),
        SAMPLE.replace('[queues."orders.eu"]', '[[queues]]\nname = "orders.eu"'),
    ],
    ids=["bom", "utf-16", "cr", "blank lines", "array of tables"],
)
def test_other_ways_to_save_it_read_the_same(load, saved):
    assert load(saved) == load(SAMPLE)


def test_options_win_over_variables_and_variables_over_the_file(load):
    environment = {
        "QUEUE_RUNTIME_PORT": "7001",
        "QUEUE_RUNTIME_HOST": "::1",
        "QUEUE_RUNTIME_HOST_NAMES": "a.example, b",
        "QUEUE_RUNTIME_HISTORY_MAX_BYTES": "2GB",
        "QUEUE_RUNTIME_TLS_REQUIRE": "yes",
        "QUEUE_RUNTIME_KEY": "root:a:b",
        "QUEUE_RUNTIME_KEYS": '{ci = {secret = "x", rights = ["listen"]}}',
        "QUEUE_RUNTIME_QUEUES": "a, b",
        "QUEUE_RUNTIME_DATABASE": "",
    }
    settings = load(SAMPLE, environment, port=7002, host=None)
    assert (settings.port, settings.host, settings.host_names) == (7002, "::1", ["a.example", "b"])
    assert (settings.history.max_age, settings.history.max_bytes) == (7200, 2 * 10**9)
    assert settings.tls.require and settings.database is None
    assert set(settings.keys) == {"shop", "ci", "root"}
    assert settings.access().authenticate("root", "a:b").rights == set(Right)
    assert list(settings.queues) == ["orders.eu", "a", "b"]


def test_the_port_variable_that_kubernetes_injects_is_ignored():
    assert load_config(None, {"QUEUE_RUNTIME_PORT": "tcp://10.0.0.1:80"}).port == 9672


def test_json_may_hold_the_same_settings(load):
    assert load(json.dumps({"port": 7000}), name="qrt.json").port == 7000


def test_a_secret_can_come_from_a_file_beside_the_configuration(load, tmp_path):
    settings = load('[keys.a]\nsecret_file = "a.txt"\nrights = ["send"]')
    with pytest.raises(InvalidArgument, match=r"keys\.a: cannot read .*a\.txt"):
        settings.access()
    (tmp_path / "a.txt").write_text("from-a-file\r\n", "utf-8-sig")
    assert settings.access().keys["a"].secret == "from-a-file"


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("prot = 1", "qrt.toml: unknown setting 'prot'; did you mean 'port'?"),
        ("[histroy]", "did you mean 'history'?"),
        ("[queues.a]\nlock-duration = 1", "'queues.a.lock-duration'; did you mean 'lock_duration'"),
        ("[queues.a.fifo]", '[queues."a.fifo"]'),
        ("[queues.a]\nport = 1", "move it above the first table"),
        ("[queues.a]\nlock_duration = 0", "queues.a: lock_duration must be from"),
        ("[queues.a]\nsessions = 3", "queues.a: sessions: Expected bool"),
        ('[queues."a b"]', "not a queue name"),
        ("port = 70000", "port: Expected int <= 65535"),
        ("\nport = x\n", "line 2"),
        ("port =\N{NO-BREAK SPACE}1", "NO-BREAK SPACE"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        ('host = "a:80"', "leave out ports"),
        ('public_url = "example.com"', "public_url must have the form"),
        ("[history]\nmax_age = nan", "history.max_age"),
        ('[keys.a]\nsecret = "hunter2"', "keys.a: give rights"),
        ('[keys.a]\nsecret = "hunter2"\nrights = ["read"]', "'read'; expected one of"),
        ('[keys]\na = "hunter2"', "keys.a: Expected object"),
    ],
)
def test_a_bad_file_is_refused_by_name(load, text, saying):
    with pytest.raises(InvalidArgument) as caught:
        load(text)
    assert saying in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KEY", "hunter2"),
        ("KEY", ""),
        ("KEYS", "{hunter2"),
        ("KEYS", "a:hunter2"),
        ("PORT", "x"),
        ("PORT", "70000"),
        ("INSECURE", "maybe"),
    ],
)
def test_a_bad_variable_is_refused_by_name(name, value):
    with pytest.raises(InvalidArgument, match=f"QUEUE_RUNTIME_{name}") as caught:
        load_config(None, {f"QUEUE_RUNTIME_{name}": value})
    assert "hunter2" not in str(caught.value)


def test_misspelled_variables_are_noticed_and_the_clients_are_not():
    from queue_runtime._client.options import VARIABLES

    names = [*VARIABLES, "QUEUE_RUNTIME_URL", "QUEUE_RUNTIME_CRYPTO_KEYS", "QUEUE_RUNTIME_DATABSE"]
    found = misspelled_variables(dict.fromkeys(names, "x"))
    assert found == {"QUEUE_RUNTIME_DATABSE": "QUEUE_RUNTIME_DATABASE"}
    assert not VARIABLES.keys() & variables().keys()


def test_the_manual_names_every_setting_and_its_examples_load(load):
    manual = MANUAL.read_text()
    own = {"tls", "connections", "history", "cache", "native"}
    for path in variables().values():
        if len(path) == 1 or path[0] in own:
            assert f"`{'.'.join(path)}`" in manual
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        load(example)


def test_a_tag_is_not_taken_for_a_path(load):
    settings = load('[sqs.queues.jobs]\ntags = { log_dir = "logs" }')
    assert settings.sqs.queues["jobs"].tags == {"log_dir": "logs"}
