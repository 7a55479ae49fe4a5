import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime._model.messages import Message
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs.envelope import ATTRIBUTE, Packed, UnreadableEnvelope

RELEASED = Path(__file__).parents[2] / "fixtures" / "v1" / "sqs_envelope.json"
SQS_TEXT = re.compile("[\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]+")

texts = st.text(max_size=8) | st.sampled_from(["\uffff", "\ufffe", "\0", ""])
names = st.text("aZ0._- é", max_size=4) | st.sampled_from(["AWS.x", "amazon.y", ATTRIBUTE])
values = st.one_of(
    texts,
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.booleans(),
    st.binary(max_size=4),
    st.none(),
    st.uuids(),
    st.datetimes(timezones=st.just(UTC)),
)


def string(value):
    return {"DataType": "String", "StringValue": value}


def typed(properties):
    return {name: (type(value), value) for name, value in properties.items()}


@settings(deadline=None, max_examples=60)
@given(st.binary(max_size=8) | texts, st.dictionaries(names, values, max_size=14))
def test_any_message_survives_and_keeps_sqs_rules(body, properties):
    sent = Message(body, message_id="é \uffff", session_id="", properties=properties)
    packed = envelope.pack(sent)

    assert SQS_TEXT.fullmatch(packed.body)
    assert len(packed.attributes) <= 8
    for name, attribute in packed.attributes.items():
        assert re.fullmatch(r"[\w-]+(\.[\w-]+)*", name, re.ASCII)
        assert not name.lower().startswith(("aws.", "amazon."))
        assert attribute.get("BinaryValue") or SQS_TEXT.fullmatch(attribute["StringValue"])
    read, _ = envelope.unpack(*packed)
    assert (read.body, read.message_id, read.session_id) == (sent.body, sent.message_id, "")
    assert typed(read.properties) == typed(sent.properties)


def test_what_sqs_can_hold_needs_no_envelope():
    packed = envelope.pack(Message("héllo", properties={"kind": "push", "n": 3}))
    number = {"DataType": "Number", "StringValue": "3"}
    assert packed == ("héllo", {"kind": string("push"), "n": number})
    assert packed.size == 6 + (4 + 6 + 4) + (1 + 6 + 1)


@pytest.mark.parametrize(
    ("text", "value"),
    [("100", 100), ("1E+2", 100), ("1.5", 1.5), ("1" * 38, "1" * 38), ("x", "x"), ("NaN", "NaN")],
)
def test_a_plain_number_loses_no_digits(text, value):
    read, _ = envelope.unpack("x", {"n": {"DataType": "Number.label", "StringValue": text}})
    assert typed(read.properties) == typed({"n": value})


@pytest.mark.parametrize(
    "text",
    [
        "not json",
        "[]",
        '{"v":2}',
        '{"v":1,"id":""}',
        '{"v":1,"body":"base64"}',
        '{"v":1,"body":"zip"}',
        '{"v":1,"due":1e300}',
        '{"v":1,"ttl":-1}',
        '{"v":1,"deliveries":-1}',
        '{"v":1,"properties":{"a":[1]}}',
        pytest.param('{"v":1,"x":' + "[" * 100_000, id="deep"),
    ],
)
def test_a_damaged_or_newer_envelope_is_never_guessed_at(text):
    with pytest.raises(UnreadableEnvelope):
        envelope.unpack("né!", {ATTRIBUTE: string(text)})


def test_amending_a_message_with_ten_attributes_keeps_them_all():
    attributes = {f"a{n}": string(str(n)) | {"StringListValues": []} for n in range(10)}
    amended = envelope.amend(Packed("x", attributes), reason="Bad")
    read, fields = envelope.unpack(*amended)
    assert len(amended.attributes) == 10
    assert amended.attributes["a0"] == string("0")
    assert read.properties == {f"a{n}": str(n) for n in range(10)}
    assert fields.reason == "Bad"


def test_reads_an_envelope_of_the_first_release():
    stored = json.loads(RELEASED.read_text())
    read, fields = envelope.unpack(stored["Body"], stored["MessageAttributes"])
    assert (read.body, read.message_id, read.session_id) == (b"\0\xff", "o1-paid", "order 1")
    assert (read.correlation_id, read.content_type) == ("c1", "application/octet-stream")
    assert (read.subject, read.reply_to, read.ttl) == ("paid", "replies", 60)
    assert read.scheduled_for == datetime(2027, 1, 15, 8, tzinfo=UTC)
    assert typed(read.properties) == typed(
        {
            "kind": "push",
            "count": 3,
            "ratio": 2.0,
            "urgent": True,
            "no value": None,
            "raw bytes": b"\1",
            "trace": UUID(int=1),
            "at": datetime(2026, 1, 2, tzinfo=UTC),
        }
    )
    assert (fields.enqueued_at, fields.deliveries) == (1_799_999_000.5, 2)
    assert (fields.reason, fields.description, fields.redrive) == ("Bad", "no such order", "r1")


def test_importing_it_does_not_import_boto3():
    code = f"import sys, {envelope.__name__}; sys.exit('botocore' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
