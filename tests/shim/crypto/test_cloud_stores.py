"""Secrets Manager against moto's server; Key Vault's real SDK against a stand-in over TLS."""

import base64
import functools
import logging
import ssl
import time
import uuid
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import boto3
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from azure.core.credentials import AccessToken
from boto3.session import Session
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import queue_runtime as qr
from queue_runtime._crypto.keys.document_store import encode
from tests.support.crypto import KEY, OTHER_KEY, bodies
from tests.support.moto import shared_moto


def first_key(_):
    return qr.KeySet([qr.Key("k1", KEY)], "k1")


def second_key(keys):
    return keys.adding(qr.Key("k2", OTHER_KEY)).using("k2")


@pytest.fixture(scope="module")
def moto_url():
    return shared_moto()


@pytest.fixture(scope="module")
def aws():
    return boto3.Session("testing", "testing", region_name="us-east-1")


@pytest.fixture
def secret():
    return f"keys-{uuid.uuid4()}"


@pytest.fixture
def secrets_manager(moto_url, aws, secret):
    return lambda: qr.SecretsManagerKeyProvider(secret, endpoint=moto_url, credential=aws)


class Credential:
    def get_token(self, *scopes, **_):
        return AccessToken("test-token", int(time.time()) + 3600)


class Vault:
    """Key Vault's challenge, and its calls to get and set a secret."""

    def __init__(self):
        self.values = {}
        self.status = None
        self.reason = "as the test asked"

    async def handle(self, request):
        if request.headers.get("Authorization") != "Bearer test-token":
            origin = request.url.origin()
            challenge = f'Bearer authorization="{origin}/tenant", resource="{origin}"'
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        name = request.match_info["name"]
        if request.method == "PUT" and not self.status:
            self.values[name] = (await request.json())["value"]
        if self.status or name not in self.values:
            error = {"error": {"code": "Failed", "message": self.reason}}
            return web.json_response(error, status=self.status or 404)
        id = f"{request.url.origin()}/secrets/{name}/1"
        return web.json_response({"id": id, "value": self.values[name], "attributes": {}})


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=vault")
    now, day = datetime.now(UTC), timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = tmp_path_factory.mktemp("vault") / "vault.pem"
    path.write_bytes(signed.public_bytes(pem) + private)
    return str(path)


@pytest.fixture
async def vault(certificate):
    vault, app = Vault(), web.Application()
    app.router.add_route("*", "/secrets/{name}{version:/?}", vault.handle)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)
    vault.server = TestServer(app, host="127.0.0.1")
    await vault.server.start_server(ssl=tls)
    yield vault
    await vault.server.close()


@pytest.fixture
def key_vault(vault, certificate, secret):
    url = f"https://127.0.0.1:{vault.server.port}"
    options = {"connection_verify": certificate, "verify_challenge_resource": False}
    return lambda: qr.KeyVaultKeyProvider(
        url, secret, credential=Credential(), use_env_settings=False, retry_total=0, **options
    )


async def rotates_and_logs_no_key(rig, caplog, provider):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(qr.InvalidArgument, match="qrt keys generate"):
        await provider().load()
    await provider().update(first_key)
    await rig.create()
    consumer = await rig.encrypted(provider())
    await consumer.send(qr.Message(b"old"))
    await provider().update(second_key)
    await (await rig.encrypted(provider())).send(qr.Message(b"new"))
    assert bodies(await consumer.receive(9)) == [b"old", b"new"]
    await provider().update(lambda keys: keys.without("k1"))
    assert list(await provider().load()) == ["k2"]
    assert any(record.name.startswith(("botocore", "azure")) for record in caplog.records)
    for key in (KEY, OTHER_KEY):
        assert base64.b64encode(key).decode() not in caplog.text


async def test_secrets_manager_rotates_and_logs_no_key(rig, caplog, secrets_manager):
    await rotates_and_logs_no_key(rig, caplog, secrets_manager)


async def test_key_vault_rotates_and_logs_no_key(rig, caplog, key_vault):
    await rotates_and_logs_no_key(rig, caplog, key_vault)


async def test_secrets_manager_fills_a_secret_made_empty(secrets_manager, aws, moto_url, secret):
    aws.client("secretsmanager", endpoint_url=moto_url).create_secret(Name=secret)
    await secrets_manager().update(first_key)
    assert list(await secrets_manager().load()) == ["k1"]


async def test_secrets_manager_loses_no_other_writers_key(secrets_manager, aws, moto_url, secret):
    await secrets_manager().update(first_key)

    def overtaken(keys):
        rival = encode(keys.adding(qr.Key.generate("rival")))
        client = aws.client("secretsmanager", endpoint_url=moto_url)
        client.put_secret_value(SecretId=secret, SecretString=rival)
        return second_key(keys)

    with pytest.raises(qr.KeyStoreUnavailable, match="changed meanwhile"):
        await secrets_manager().update(overtaken)
    assert list(await secrets_manager().load()) == ["k1", "rival"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [("AccessDeniedException", qr.Unauthorized), ("InternalServiceError", qr.KeyStoreUnavailable)],
)
async def test_secrets_manager_errors_are_typed(aws, code, expected):
    async def refuse(request):
        return web.json_response({"__type": code}, status=400)

    app = web.Application()
    app.router.add_post("/", refuse)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint = f"http://127.0.0.1:{server.port}"
        with pytest.raises(expected, match=code):
            await qr.SecretsManagerKeyProvider("keys", endpoint=endpoint, credential=aws).load()


@pytest.mark.parametrize(
    ("status", "expected"),
    [(403, qr.Unauthorized), (429, qr.KeyStoreUnavailable), (503, qr.KeyStoreUnavailable)],
)
async def test_key_vault_errors_are_typed(vault, key_vault, status, expected):
    vault.status = status
    with pytest.raises(expected, match=f"HTTP {status}"):
        await key_vault().load()


async def test_an_expired_key_vault_token_is_an_outage(vault, key_vault):
    store = key_vault()
    await store.update(first_key)
    vault.status, vault.reason = 401, "[TokenExpired] Error validating token"
    with pytest.raises(qr.KeyStoreUnavailable, match="expired"):
        await store.load()
    vault.status = None
    assert list(await store.load()) == ["k1"]


async def test_secrets_manager_takes_new_credentials_after_an_expiry(monkeypatch):
    async def answer(request):
        if "Credential=renewed/" not in request.headers["Authorization"]:
            return web.json_response({"__type": "ExpiredTokenException"}, status=400)
        return web.json_response({"SecretString": encode(first_key(None)), "VersionId": "1"})

    def sign_in(key):
        session = functools.partial(Session, key, "testing", region_name="us-east-1")
        monkeypatch.setattr(boto3, "Session", session)

    sign_in("stale")
    app = web.Application()
    app.router.add_post("/", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        store = qr.SecretsManagerKeyProvider("keys", endpoint=f"http://127.0.0.1:{server.port}")
        with pytest.raises(qr.KeyStoreUnavailable, match="Expired"):
            await store.load()
        sign_in("renewed")
        assert list(await store.load()) == ["k1"]


async def test_a_vault_that_is_down_dead_letters_nothing(rig, vault, key_vault):
    await key_vault().update(first_key)
    await rig.create(max_delivery_count=1)
    consumer = await rig.encrypted(key_vault())
    await consumer.receive()
    await key_vault().update(second_key)
    await (await rig.encrypted(key_vault())).send(qr.Message(b"new"))
    vault.status = 503
    with pytest.raises(qr.KeyStoreUnavailable):
        await consumer.receive()
    vault.status = None
    assert bodies(await consumer.receive()) == [b"new"]
