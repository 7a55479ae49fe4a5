import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given, settings
from hypothesis import strategies as st

import queue_runtime as qr
from queue_runtime._crypto import envelope
from queue_runtime._crypto.cipher import AesGcm
from queue_runtime._crypto.envelope import BoundIds, Header

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "tests/fixtures/v1"
VECTORS = json.loads((FIXTURES / "qre1_vectors.json").read_text("utf-8"))
each_vector = pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])


def ids_of(vector):
    return BoundIds(*(vector[field] for field in BoundIds._fields))


@each_vector
def test_a_vector_encrypts_and_decrypts(vector):
    key = qr.Key(vector["key_id"], bytes.fromhex(vector["key"]))
    times = vector["sealed_at_ms"], vector["due_at_ms"]
    header = Header(1, vector["purpose"], *times, bytes.fromhex(vector["nonce"]), key.id)
    plaintext, encrypted = bytes.fromhex(vector["plaintext"]), bytes.fromhex(vector["sealed"])
    assert envelope.encrypt(AesGcm(), key, header, ids_of(vector), plaintext) == encrypted
    assert envelope.parse(encrypted) == header
    assert envelope.decrypt(AesGcm(), key, header, ids_of(vector), encrypted) == plaintext


@each_vector
def test_the_specification_alone_decrypts_a_vector(vector):
    encrypted = bytes.fromhex(vector["sealed"])
    end = 43 + encrypted[42]
    associated = encrypted[:end]
    for field in ids_of(vector):
        text = None if field is None else field.encode()
        associated += b"\0" if text is None else b"\1" + len(text).to_bytes(4, "big") + text
    mode = modes.GCM(encrypted[30:42], encrypted[-16:])
    opener = Cipher(algorithms.AES(bytes.fromhex(vector["key"])), mode).decryptor()
    opener.authenticate_additional_data(associated)
    assert associated.hex() == vector["associated_data"]
    assert (opener.update(encrypted[end:-16]) + opener.finalize()).hex() == vector["plaintext"]


def test_the_docs_show_the_first_vector():
    page = "".join((ROOT / "docs/encryption.md").read_text("utf-8").split())
    assert VECTORS[0]["sealed"] in page


async def test_a_message_and_key_file_from_the_first_release_still_decrypt(rig):
    stored = json.loads((FIXTURES / "sealed_message.json").read_text())
    await (await rig.create()).send(qr.Message(bytes.fromhex(stored.pop("body")), **stored))
    keys = qr.FileKeyProvider(FIXTURES / "test_keys.json")
    queue = await rig.encrypted(keys, validate_freshness=False, plaintext_policy="reject")
    [message] = await queue.receive()
    assert message.json() == {"order": 42, "paid": True}


bound_ids = st.builds(BoundIds, *[st.none() | st.text("a\0\1", max_size=2)] * 3)


@settings(deadline=None)
@given(st.lists(bound_ids, unique=True, min_size=2))
def test_different_fields_never_give_the_same_associated_data(different):
    assert len({binding.encode() for binding in different}) == len(different)


def test_no_value_of_any_byte_passes_for_plaintext_or_decrypts():
    vector = VECTORS[0]
    key, encrypted = qr.Key("k", bytes.fromhex(vector["key"])), bytes.fromhex(vector["sealed"])
    cipher = AesGcm()
    changed = [encrypted[:length] for length in range(4, len(encrypted))] + [encrypted + b"\0"]
    for index, original in enumerate(encrypted):
        others = (value for value in range(256) if value != original)
        changed += [encrypted[:index] + bytes([value]) + encrypted[index + 1 :] for value in others]
    for body in changed:
        assert envelope.is_encrypted(body)
        with pytest.raises(qr.VerificationFailed):
            envelope.decrypt(cipher, key, envelope.parse(body), ids_of(vector), body)
