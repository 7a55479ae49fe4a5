"""Folders, variables, streams and consoles as ordinary tools leave them."""

import os
import pwd
import subprocess

import pytest
import typer

import queue_runtime as qr
from queue_runtime._client.options import resolve
from queue_runtime._crypto.config import CryptoConfig
from queue_runtime._testing.scratch_server import scratch_server
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.main import app
from queue_runtime_broker.server.config import load_config, misspelled_variables
from queue_runtime_broker.store.opening import open_store
from tests.support.cli import QRT, qrt, refusal

FOLDERS = ["My%20Project", "what?", "a#b", "~x", "a b", "Zoë 東京", "100%", "a&b=c;d", "a%2Fb"]


@pytest.mark.parametrize("name", FOLDERS)
async def test_the_default_database_is_in_the_working_folder(name, tmp_path, monkeypatch):
    (tmp_path / "My Project/qrt-data").mkdir(parents=True)
    (tmp_path / name / "qrt-data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / name)
    await (await open_store(load_config(None, {}).database_url)).close()
    assert list(tmp_path.rglob("queues.db")) == [tmp_path / name / "qrt-data/queues.db"]


def test_the_pytest_fixtures_server_starts_in_an_odd_folder(tmp_path):
    (folder := tmp_path / "".join(FOLDERS)).mkdir()
    with scratch_server(folder) as server, qr.sync.connect(server.url) as client:
        assert client.list_queues() == []


@pytest.mark.parametrize(("name", "advice"), [("My%20Project", "My%2520Project"), ("a?b", "%3F")])
def test_a_path_pasted_into_a_url_gets_its_right_spelling(name, advice, tmp_path):
    (tmp_path / name).mkdir()
    assert advice in refusal("queue", "list", "--url", f"sqlite:///{tmp_path / name}/queues.db")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("$HOME/queues", "variable"),
        ("${STATE}/queues", "variable"),
        ("%APPDATA%/queues", "variable"),
        ("queues\r", "line ending"),
        ('"/var/lib"/queues', "quote"),
        ("queues # the data", "comment"),
        ("~no-such-user/queues", "no user"),
    ],
)
def test_a_mangled_path_is_refused_and_nothing_is_made(path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal("db", "upgrade", "--data-dir", path)
    assert os.listdir() == []


def test_an_odd_name_that_exists_is_taken_as_meant(tmp_path):
    (tmp_path / "$HOME").mkdir()
    qrt("db", "upgrade", "--data-dir", tmp_path / "$HOME/queues")
    assert (tmp_path / "$HOME/queues/queues.db").exists()


@pytest.mark.parametrize("home", ["", None])
def test_a_tilde_without_a_home_is_refused(home, monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    if home is not None:
        monkeypatch.setenv("HOME", home)
    with pytest.raises(InvalidArgument, match="HOME"):
        _ = load_config(None, {}, data_dir="~/queues").data_path


@pytest.mark.parametrize(
    "command", [["serve", "--port", "0"], ["queue", "list", "--url", "sqlite:///queues.db"]]
)
def test_a_deleted_working_folder_is_named(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    done = subprocess.run([*QRT, *command], capture_output=True, text=True, timeout=60)
    assert "working folder, which has been deleted" in done.stderr


@pytest.mark.parametrize("form", ["{}\r", " {} ", '"{}"', "'{}'\r"])
def test_values_from_an_env_file_mean_what_they_would_in_a_shell(form, tmp_path, monkeypatch):
    (tmp_path / "qrt.toml").write_text("port = 7000")
    values = {
        "CONFIG": tmp_path / "qrt.toml",
        "DATA_DIR": tmp_path,
        "HOST": "",
        "KEY": "admin:secret",
        "URL": "memory://",
        "TIMEOUT": 7,
        "CRYPTO_KEYS": tmp_path / "keys.json",
    }
    for name, value in values.items():
        monkeypatch.setenv(f"QUEUE_RUNTIME_{name}", form.format(value))
    settings, options = load_config(), resolve(None)
    assert (settings.port, settings.data_path, settings.host) == (7000, tmp_path, "127.0.0.1")
    assert settings.access().keys["admin"].secret == "secret"
    assert (options.url, options.provider.operation_timeout) == ("memory://", 7)
    assert CryptoConfig.from_environment().key_provider.location == str(tmp_path / "keys.json")
    assert qrt("queue", "list", "--json").json == []


def test_the_first_variable_of_an_env_file_with_a_byte_order_mark_counts():
    assert list(load_config(None, {"\ufeffQUEUE_RUNTIME_KEY": "admin:secret"}).keys) == ["admin"]


@pytest.mark.parametrize("service", ["QUEUE_RUNTIME", "QUEUE_RUNTIME_CRYPTO", "QRT"])
@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_a_platforms_service_variables_are_no_settings(service, protocol):
    address = f"{protocol}://127.0.0.1:80"
    details = {"PORT": address, "PORT_80_TCP": address, "SERVICE_HOST": "127.0.0.1", "NAME": "/a/b"}
    environment = {f"{service}_{name}": value for name, value in details.items()}
    assert load_config(None, environment) == load_config(None, {})
    assert misspelled_variables(environment) == {}
    assert CryptoConfig.from_environment(environment) is None


def test_a_secret_file_may_be_saved_as_powershell_saves_it(tmp_path):
    (tmp_path / "secret").write_text("hunter2\r\n", encoding="utf-16")
    key = {"secret_file": str(tmp_path / "secret"), "rights": ["send"]}
    assert load_config(None, {}, keys={"k": key}).access().keys["k"].secret == "hunter2"


def test_a_configuration_file_of_no_bytes_gets_a_warning(tmp_path, caplog):
    (tmp_path / "qrt.toml").touch()
    load_config(tmp_path / "qrt.toml", {})
    assert "qrt.toml holds no settings" in caplog.text


def in_shell(redirections, *arguments):
    return ["sh", "-c", f'exec "$@" {redirections}', "sh", *QRT, *map(str, arguments)]


@pytest.mark.parametrize("arguments", [["send", "q", "-"], ["import", "-"]])
def test_reading_a_closed_input_is_refused(arguments):
    done = subprocess.run(in_shell("<&-", *arguments, "--url", "memory://"), capture_output=True)
    assert b"standard input is closed" in done.stderr


def test_nothing_is_received_into_a_closed_output(broker):
    name = broker.queue(qr.Message("kept"))
    done = subprocess.run(in_shell(">&-", "receive", name), capture_output=True)
    assert b"standard output is closed" in done.stderr
    assert broker.bodies(name) == [b"kept"]


def test_the_server_runs_and_stops_with_its_streams_closed(tmp_path):
    command = in_shell("<&- >&- 2>&-", "serve", "--port", "0", "--data-dir", tmp_path)
    with subprocess.Popen(command) as server:
        try:
            while not (tmp_path / "server.json").exists():
                with pytest.raises(subprocess.TimeoutExpired):
                    server.wait(0.05)
        finally:
            server.terminate()
    assert server.returncode == 0


def commands(command, *words):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, *words, name)


def test_all_help_is_ascii_so_that_any_console_shows_it():
    for words in commands(typer.main.get_command(app)):
        assert qrt(*words, "--help").text.isascii(), words


@pytest.mark.parametrize("encoding", ["cp437", "cp1252", "ascii"])
def test_help_and_users_text_print_in_any_code_page(encoding, broker):
    name = broker.queue(qr.Message("東京", message_id="東京"))
    there = {"env": os.environ | {"PYTHONIOENCODING": encoding}}
    assert b"--database" in subprocess.check_output([*QRT, "serve", "--help"], **there)
    assert rb"\u6771\u4eac" in subprocess.check_output([*QRT, "peek", name], **there)


def test_env_prints_a_path_whole_whatever_the_code_page(tmp_path):
    (folder := tmp_path / "東京").mkdir()
    arguments = ["env", "--data-dir", folder, "--url", "https://127.0.0.1:1"]
    with scratch_server(folder):
        there = os.environ | {"PYTHONIOENCODING": "ascii"}
        assert os.fsencode(folder) in subprocess.check_output([*QRT, *arguments], env=there)
