import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._crypto.provider import EncryptingProvider
from queue_runtime._middleware.wrapper import ProviderWrapper
from queue_runtime._model.arguments import Source
from queue_runtime._protocols.native.operation import OPERATIONS

WITH_BODIES = [
    name
    for name, operation in OPERATIONS.items()
    if any(kind in str(operation.signature) for kind in ("Message", "bytes", "steps."))
]


async def test_a_wrapper_passes_on_keyword_arguments():
    async with qr.connect("memory://") as client:
        await client.create_queue(qr.QueueDefinition("orders"))
        await client.queue("orders").send_batch(["first", "second"])
        wrapper = ProviderWrapper(await connection_of(client).provider())
        found = await wrapper.peek(Source("orders"), from_sequence_number=0, max_messages=1)
    assert [message.text for message in found] == ["first"]


@pytest.mark.parametrize("name", WITH_BODIES)
def test_no_operation_with_bodies_passes_through_encryption_unhandled(name):
    assert name in vars(EncryptingProvider)
