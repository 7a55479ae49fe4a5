import asyncio
import base64
import json
import stat

import pytest

import queue_runtime as qr
from queue_runtime_broker.cli.main import main
from tests.support.crypto import KEY, bodies

ENCODED = base64.b64encode(KEY).decode()
ENTRY = {"id": "k1", "key": ENCODED, "created_at": "2026-01-01T00:00:00Z"}


def document(**changes):
    return json.dumps({"version": 1, "current": "k1", "keys": [ENTRY]} | changes).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.json"


@pytest.mark.parametrize(
    "content", [document(), b"\xef\xbb\xbf" + document() + b"\r\n", document(note="ours")]
)
async def test_an_edited_file_is_read(path, content):
    path.write_bytes(content)
    keys = await qr.FileKeyProvider(path).load()
    assert keys.current.material == KEY


BAD_FILES = {
    "truncated": b"",
    "malformed": document().replace(b",", b";"),
    "version is 2": document(version=2, keys="elsewhere"),
    "one of: k1": document(current="k2"),
    "already a key": document(keys=[ENTRY, ENTRY]),
    "32 bytes": document(keys=[ENTRY | {"key": ENCODED[:24]}]),
    "base64": document(keys=[ENTRY | {"key": ENCODED + "!"}]),
    "time zone": document(keys=[ENTRY | {"expires_at": "2030-01-01T00:00:00"}]),
    "not hold valid keys": document().decode().encode("utf-16"),
    "over 65,536 bytes": document() + b" " * 70_000,
}


@pytest.mark.parametrize("text", BAD_FILES)
async def test_a_bad_file_is_explained_unquoted_and_not_overwritten(path, text):
    path.write_bytes(BAD_FILES[text])
    with pytest.raises(qr.InvalidArgument) as error:
        await qr.FileKeyProvider(path).update(lambda _: qr.KeySet([qr.Key("k", KEY)], "k"))
    assert text in str(error.value).replace(str(path), "")
    assert ENCODED[:20] not in str(error.value)
    assert error.value.__context__ is None
    assert path.read_bytes() == BAD_FILES[text]


async def test_writers_at_once_lose_no_key_and_keep_the_link_and_mode(path, tmp_path):
    path.write_bytes(document())
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    await asyncio.gather(
        *(qr.FileKeyProvider(link).update(lambda k: k.adding(qr.Key.generate())) for _ in range(8))
    )
    assert len(await qr.FileKeyProvider(path).load()) == 9
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert sorted(tmp_path.iterdir()) == [path, link]


async def test_a_file_that_vanishes_is_an_outage_once_it_has_worked(rig, path):
    await rig.create()
    queue = await rig.encrypted(qr.FileKeyProvider(path))
    with pytest.raises(qr.InvalidArgument, match="qrt keys generate"):
        await queue.receive()
    path.write_bytes(document())
    await queue.receive()
    path.unlink()
    await (await rig.encrypted(qr.InMemoryKeyProvider({"k2": KEY}, "k2"))).send(qr.Message(b"a"))
    with pytest.raises(qr.KeyStoreUnavailable):
        await queue.receive()
    path.write_bytes(document(keys=[ENTRY, ENTRY | {"id": "k2"}]))
    assert bodies(await queue.receive()) == [b"a"]


@pytest.fixture
def keys(path, capfd, monkeypatch):
    """Runs `qrt keys …`, and returns its status and all that it printed."""
    monkeypatch.setenv("QUEUE_RUNTIME_CRYPTO_KEYS", str(path))

    def run(*arguments):
        status = main(["keys", *arguments])
        printed = "".join(capfd.readouterr())
        stored = json.loads(path.read_text())["keys"] if path.exists() else []
        assert not any(entry["key"] in printed for entry in stored)
        return status, printed

    return run


def listed(keys):
    rows = map(json.loads, keys("list", "--json")[1].splitlines())
    return {row["id"]: (row["current"], row["expires_at"] is not None) for row in rows}


def test_a_key_is_generated_rotated_and_retired(keys, path):
    assert keys("generate", "--id", "a") == (0, "a\n")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "rotate --to b" in keys("generate", "--id", "b", "--expires-in", "90d")[1]
    assert listed(keys) == {"a": (True, False), "b": (False, True)}
    assert keys("rotate", "--to", "b") == (0, "b\n")
    newest = keys("rotate")[1].strip()
    assert keys("retire", "a", "--yes")[0] == 0
    assert listed(keys) == {"b": (False, True), newest: (True, False)}
    assert newest in keys("list")[1]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["generate", "--id", "k1"], "already a key"),
        (["generate", "--id", "a b"], "a key id must be"),
        (["generate", "--expires-in", "0"], "--expires-in must be"),
        (["rotate", "--to", "absent"], "one of: k1, old"),
        (["rotate", "--to", "old"], "has expired"),
        (["rotate", "--to", "k1", "--id", "x"], "not with --to"),
        (["retire", "k1", "--yes"], "rotate first"),
        (["retire", "absent", "--yes"], "one of: k1, old"),
        (["rotate", "--keys", ""], "say where the keys are"),
    ],
)
def test_a_bad_command_changes_nothing(keys, path, arguments, text):
    content = document(keys=[ENTRY, ENTRY | {"id": "old", "expires_at": "2001-01-01T00:00:00Z"}])
    path.write_bytes(content)
    status, printed = keys(*arguments)
    assert status != 0
    assert text in printed
    assert path.read_bytes() == content


def test_the_environment_encrypts_the_commands(keys, tmp_path, capfd, monkeypatch):
    keys("generate")
    monkeypatch.setenv("QUEUE_RUNTIME_URL", f"sqlite:///{tmp_path}/queues.db")
    assert main(["queue", "create", "q"]) == main(["send", "q", "top secret"]) == 0
    capfd.readouterr()
    assert main(["peek", "q", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["body"] == "top secret"
    assert not any(b"top secret" in file.read_bytes() for file in tmp_path.glob("queues.db*"))
