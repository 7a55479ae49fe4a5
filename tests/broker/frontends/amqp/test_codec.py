from types import NoneType
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.codec import (
    MAX_DEPTH,
    MAX_VALUES,
    decode,
    encode,
    encode_guid,
    encode_map,
    skip,
)
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.errors import AmqpError, DecodeError
from queue_runtime._protocols.amqp.message import decode_message
from queue_runtime_broker.frontends.amqp import frames
from queue_runtime_broker.frontends.amqp import performatives as p

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def whole(kind, bits, signed):
    least = -(2 ** (bits - 1)) if signed else 0
    return st.integers(least, least + 2**bits - 1).map(kind)


SCALARS = {
    bool: st.booleans(),
    t.UByte: whole(t.UByte, 8, False),
    t.UShort: whole(t.UShort, 16, False),
    t.UInt: whole(t.UInt, 32, False),
    t.ULong: whole(t.ULong, 64, False),
    t.Byte: whole(t.Byte, 8, True),
    t.Short: whole(t.Short, 16, True),
    t.Int: whole(t.Int, 32, True),
    int: whole(int, 64, True),
    t.Timestamp: whole(t.Timestamp, 64, True),
    t.Char: whole(t.Char, 20, False),
    t.Float: st.floats(width=32, allow_nan=False).map(t.Float),
    float: st.floats(allow_nan=False),
    t.Decimal64: st.binary(min_size=8, max_size=8).map(t.Decimal64),
    UUID: st.uuids(),
    bytes: st.binary() | st.integers(250, 260).map(bytes),
    str: st.text(),
    t.Symbol: st.text("abc:-").map(t.Symbol),
}
scalars = st.one_of(st.none(), *SCALARS.values())
descriptors = SCALARS[t.ULong] | SCALARS[t.Symbol]
arrays = st.one_of(
    st.builds(t.Array, st.just(kind), st.lists(items, max_size=4), st.none() | descriptors)
    for kind, items in SCALARS.items()
)
values = st.recursive(
    scalars | arrays,
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(scalars, inner)
        | st.builds(t.Described, descriptors, inner)
        | st.builds(t.Array, st.just(list), st.lists(st.lists(inner, max_size=2), max_size=2))
    ),
    max_leaves=12,
)


def with_types(value):
    """Equality alone would not tell an int from a long, or a string from a symbol."""
    if isinstance(value, list):
        return [with_types(item) for item in value]
    if isinstance(value, dict):
        return "map", [with_types(list(pair)) for pair in value.items()]
    if isinstance(value, t.Described):
        return "described", with_types([value.descriptor, value.value])
    if isinstance(value, t.Array):
        return value.kind, with_types([value.descriptor, value.items])
    return type(value), value


@seeded
@given(values)
def test_a_value_comes_back_with_its_type_and_no_prefix_of_it_decodes(value):
    encoded = encode(value)
    decoded, end = decode(b"xx" + encoded + b"yy", 2)
    assert with_types(decoded) == with_types(value)
    assert end - 2 == skip(encoded, 0) == len(encoded)
    for length in {0, len(encoded) // 2, len(encoded) - 1}:
        for read in (decode, skip):
            with pytest.raises(DecodeError):
                read(encoded[:length], 0)


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ("43", t.UInt(0)),
        ("52ff", t.UInt(255)),
        ("7000000100", t.UInt(256)),
        ("5480", t.Int(-128)),
        ("810000000000000080", 128),
        ("83 0000013167adb8a1", t.Timestamp(1311704463521)),
        ("a102c3a9", "é"),
        ("b000000100" + "00" * 256, bytes(256)),
        ("c1 05 02 a30161 41", {t.Symbol("a"): True}),
        ("e0 0a 02 71 00000001 00000002", t.Array(t.Int, [1, 2])),
        ("e0 02 00 40", t.Array(NoneType, [])),
        ("005324 45", t.Described(t.ULong(0x24), [])),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_encodings_are_those_of_the_standard(spelled, value):
    assert encode(value) == bytes.fromhex(spelled)
    assert decode(bytes.fromhex(spelled))[0] == value


def nested(depth):
    value = [None]
    for _ in range(depth - 1):
        value = [value]
    return encode(value)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (nested(MAX_DEPTH + 1), "nested"),
        (nested(MAX_DEPTH).removesuffix(b"\x40") + b"\x45", "nested"),
        (bytes(100_000), "nested"),
        (bytes.fromhex("d0 00000004 0000ffff"), "more elements"),
        (bytes.fromhex("f0 00000005 0000ffff 40"), "more elements"),
        (bytes.fromhex("f0 00000005 ffffffff 40"), "more than"),
        (encode([[None] * (MAX_VALUES // 2)] * 2), "more than"),
        (bytes.fromhex("b0 ffffffff 00"), "cut short"),
        (bytes.fromhex("c0 03 01 40 40"), "differs"),
        (bytes.fromhex("c1 02 01 40"), "no value"),
        (bytes.fromhex("c1 03 02 45 40"), "simple value"),
        (bytes.fromhex("a1 01 ff"), "UTF-8"),
        (bytes.fromhex("ff"), "format code"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hostile_values_are_refused(data, complaint):
    with pytest.raises(DecodeError, match=complaint):
        decode(data)


def test_the_deepest_nesting_allowed_decodes():
    assert encode(decode(nested(MAX_DEPTH))[0]) == nested(MAX_DEPTH)


def test_composites_take_short_lists_and_symbolic_descriptors_and_write_every_field():
    short = t.Described(t.Symbol("amqp:transfer:list"), [t.UInt(3)])
    assert typed(short) == p.Transfer(3)
    assert len(decode(encode(p.Transfer(3)))[0].value) == 11


@pytest.mark.parametrize(
    ("fields", "complaint"), [([], "missing"), (["3"], "wrong type"), ([-1], "out of range")]
)
def test_a_bad_field_is_named(fields, complaint):
    with pytest.raises(AmqpError, match=f"transfer.handle .*{complaint}"):
        typed(t.Described(t.ULong(0x14), fields))


@pytest.mark.parametrize(
    "spelled", ["40", "005375", "005375 a100", "005377 40 005377 40", "005374 45", "005379 40"]
)
def test_a_malformed_message_is_refused(spelled):
    with pytest.raises(DecodeError):
        decode_message(bytes.fromhex(spelled))


UINTS = st.integers(0, 2**32 - 1)
STATES = [p.Accepted(), p.Modified(True), p.Rejected(p.Error("no", "why " * 100))]


@seeded
@given(UINTS, UINTS, st.binary(max_size=32), st.booleans(), st.booleans(), st.binary())
def test_a_transfer_is_written_as_its_performative(handle, delivery, tag, settled, more, payload):
    expected = frames.encode_frame(7, p.Transfer(handle, delivery, tag, 0, settled, more), payload)
    assert frames.encode_transfer(7, handle, delivery, tag, settled, more, payload) == expected


@seeded
@given(st.booleans(), UINTS, st.booleans(), st.sampled_from(STATES))
def test_a_disposition_is_written_as_its_performative(role, delivery, settled, state):
    expected = frames.encode_frame(7, p.Disposition(role, delivery, None, settled, state))
    assert frames.encode_disposition(7, role, delivery, settled, state) == expected


def test_a_guid_is_written_as_the_uuid_that_dotnet_reads():
    token = bytes(range(16))
    assert encode_guid(token) == encode(UUID(bytes_le=token))


def test_a_map_of_encoded_entries_is_written_as_any_other():
    for plain in ({}, {t.Symbol("k"): 1, "long": bytes(300)}):
        assert encode_map({encode(k): encode(v) for k, v in plain.items()}) == encode(plain)
