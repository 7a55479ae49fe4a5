import base64
import copy
import json
import pickle
import subprocess
import sys

import pytest

import queue_runtime as qr
from queue_runtime._crypto.keys.locations import key_store_at
from tests.support.crypto import KEY, OTHER_KEY, one_key

ENCODED = base64.b64encode(KEY).decode()


def environment(**settings):
    return {f"QUEUE_RUNTIME_CRYPTO_{name.upper()}": value for name, value in settings.items()}


def test_the_defaults():
    config = qr.CryptoConfig(one_key())
    assert (config.plaintext_policy, config.max_message_age, config.nonce_ttl) == (
        "allow",
        300,
        600,
    )
    assert (config.validate_freshness, config.track_nonces) == (True, False)


@pytest.mark.parametrize(
    "setting",
    [
        {"key_provider": {"k1": KEY}},
        {"plaintext_policy": "deny"},
        {"max_message_age": 0},
        {"validate_freshness": "no"},
        {"freshness": "send"},
        {"track_nonces": "mysql://user:hunter2@host/db"},
        {"track_nonces": "sqlite:///:memory:"},
        {"nonce_ttl": 300},
        {"max_nonces": 0},
        {"crypto_provider": object()},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(qr.InvalidArgument, match=next(iter(setting))) as error:
        qr.CryptoConfig(**{"key_provider": one_key(), **setting})
    assert "hunter2" not in str(error.value)


def test_settings_come_from_the_environment():
    assert qr.CryptoConfig.from_environment({}) is None
    config = qr.CryptoConfig.from_environment(
        environment(
            keys="keys.json",
            plaintext_policy="Reject",
            max_message_age="900",
            validate_freshness="off",
            freshness="enqueue",
            track_nonces="TRUE",
        )
    )
    assert repr(config) == (
        "<CryptoConfig FileKeyProvider plaintext_policy=reject max_message_age=900.0 "
        "validate_freshness=False freshness=enqueue track_nonces=True>"
    )


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"plaintext_policy": "reject"}, "CRYPTO_KEYS is not"),
        ({"keys": ""}, "CRYPTO_KEYS is empty"),
        ({"key": "keys.json"}, "CRYPTO_KEY is not a setting"),
        ({"keys": "k", "max_message_age": "soon"}, "MAX_MESSAGE_AGE must be a number"),
        ({"keys": "k", "max_message_age": "nan"}, "max_message_age must be from"),
        ({"keys": "vault://host/name"}, "a key location is"),
        ({"keys": "secretsmanager://eu-west-1"}, "a key location is"),
        ({"keys": json.dumps({"key": ENCODED})}, "a key location is"),
        ({"keys": ENCODED}, "a key location is"),
        ({"keys": KEY.hex()}, "a key location is"),
    ],
)
def test_a_bad_environment_never_means_no_encryption(settings, text):
    with pytest.raises(qr.InvalidArgument, match=text) as error:
        qr.CryptoConfig.from_environment(environment(**settings))
    assert ENCODED not in str(error.value)


def test_locations_name_the_cloud_stores():
    aws = key_store_at("secretsmanager://eu-west-1/prod/keys?endpoint=http://127.0.0.1:1")
    assert repr(aws) == "<SecretsManagerKeyProvider Secrets Manager secret 'prod/keys'>"
    assert (
        key_store_at("keyvault://localhost:1/keys").location == "https://localhost:1/secrets/keys"
    )


@pytest.mark.parametrize(
    ("keys", "current", "text"),
    [
        ({"k": KEY[:16]}, "k", "32 bytes, not 16"),
        ({"k": ENCODED}, "k", "must be bytes"),
        ({ENCODED: KEY}, ENCODED, "a key id must be"),
        ({"k": KEY}, ENCODED, "one of: k"),
        ({}, "k", "no keys"),
        ({f"k{n}": KEY for n in range(101)}, "k0", "limit is 100"),
    ],
)
def test_bad_keys_are_refused_without_being_quoted(keys, current, text):
    with pytest.raises(qr.InvalidArgument, match=text) as error:
        qr.InMemoryKeyProvider(keys, current=current)
    assert ENCODED not in str(error.value)


def test_reprs_show_ids_only_and_keys_cannot_be_copied():
    provider = one_key()
    key = provider.keys["k1"]
    assert [repr(key), repr(provider.keys), repr(provider)] == [
        "<Key 'k1'>",
        "<KeySet ['k1'] current='k1'>",
        "<InMemoryKeyProvider ['k1'] current='k1'>",
    ]
    assert "hunter2" not in repr(qr.CryptoConfig(provider, track_nonces="postgres://u:hunter2@h"))
    for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError):
            duplicate(key)


def test_a_retired_key_is_zeroed():
    provider = one_key()
    view = provider.keys["k1"].material
    provider.rotate("k2", OTHER_KEY)
    assert view == KEY
    provider.retire("k1")
    assert view == bytes(32)


async def test_cached_keys_are_zeroed_when_the_client_closes(rig):
    views = []

    class Fresh:
        async def load(self):
            key = qr.Key("k1", KEY)
            views.append(key.material)
            return qr.KeySet([key], "k1")

    await rig.create()
    queue = await rig.encrypted(Fresh())
    await queue.send(qr.Message(b"a"))
    assert await queue.receive()
    assert views == [KEY]
    await rig.clients[0].close()
    assert views == [bytes(32)]


def test_importing_the_package_loads_no_cipher_sdk_or_database():
    heavy = "{'cryptography', 'boto3', 'azure', 'sqlalchemy'}"
    program = f"import sys, queue_runtime; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
