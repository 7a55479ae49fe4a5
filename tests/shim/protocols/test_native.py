import asyncio
import random

from msgspec import msgpack

from queue_runtime._model.arguments import Request, Source
from queue_runtime._model.capabilities import FEATURES, Capabilities
from queue_runtime._protocols.native import records
from queue_runtime._protocols.native.operation import OPERATIONS
from queue_runtime._protocols.native.values import Greeting
from queue_runtime._providers.protocol import Provider


async def frames_of(encoded):
    writer, frames = records.RecordWriter(), []

    async def send(frame):
        frames.append(frame)
        await asyncio.sleep(0)

    for record in encoded:
        writer.put(record)
    writer.finish()
    await writer.write_to(send)
    assert writer.size == 0
    return frames


async def test_records_that_are_ready_together_share_a_frame():
    assert len(await frames_of(records.encode(n, 16, "x") for n in range(1_000))) == 1


async def test_records_of_any_size_come_out_whole_and_in_order():
    chance = random.Random(1)
    edges = [records.FRAME_BYTES * n + offset for n in (1, 2) for offset in range(-17, -12)]
    bodies = [chance.randbytes(chance.choice([0, 5, 90_000, *edges])) for _ in range(80)]
    frames = await frames_of(records.encode(n, 16, body) for n, body in enumerate(bodies))
    assert max(map(len, frames)) == records.FRAME_BYTES
    reader = records.RecordReader()
    got = [(n, msgpack.decode(payload)) for frame in frames for n, _, payload in reader.feed(frame)]
    assert got == list(enumerate(bodies))


async def test_a_record_that_is_not_admitted_is_skipped():
    frames = await frames_of([records.encode(1, 16, bytes(10**6)), records.encode(2, 16, 7)])
    reader = records.RecordReader(admit=lambda size: False)
    got = [(n, payload and bytes(payload)) for f in frames for n, _, payload in reader.feed(f)]
    assert got == [(1, None), (2, b"\x07")]


def test_the_bytes_of_a_call_are_pinned():
    receive = OPERATIONS[Provider.receive.__name__]
    call = receive.pack_arguments((Source("q"), 2, 0, Request("s", 3)))
    assert records.encode(1, receive.code, call).hex(" ") == (
        "00 00 00 0d 00 00 00 01 00 19 94 94 a1 71 c2 c0 c2 02 00 92 a1 73 03"
    )


def test_a_call_of_the_first_release_lacks_a_field_and_still_decodes():
    released = bytes.fromhex("94 93 a1 71 c2 c0 02 00 92 a1 73 03")
    assert OPERATIONS["receive"].decode_arguments(released) == [Source("q"), 2, 0, Request("s", 3)]


def test_fields_from_a_later_release_are_ignored():
    later = msgpack.encode([["q", False, None, False, "new"], 1, 0, "new"])
    assert OPERATIONS["peek"].decode_arguments(later) == [Source("q"), 1, 0]


def test_a_feature_that_the_server_does_not_know_is_unsupported():
    greeting = Greeting.of(Capabilities("broker", limits={}))
    del greeting.support["peek"]
    greeting.support["from_the_future"] = "emulated"
    capabilities = greeting.capabilities()
    assert [name for name in FEATURES if not capabilities.supports(name)] == ["peek"]
