"""JSON of very many tiny values is refused before it is decoded."""

import json

import pytest

from queue_runtime_broker.frontends.common.http import has_more_values
from queue_runtime_broker.frontends.native.routing import MAX_JSON_VALUES
from tests.support.native import call
from tests.support.server import ServerThread


@pytest.fixture(scope="module")
def server():
    with ServerThread() as running:
        call(running, "PUT", "/v1/queues/q")
        yield running


@pytest.mark.parametrize("text", ["", ",[{" * 20, '",', "\\", '\\",', "é,"])
def test_values_are_counted_whatever_the_strings_hold(text):
    six_values = json.dumps({text: [text, 1, {"k": text}]}).encode()
    assert (has_more_values(six_values, 5), has_more_values(six_values, 6)) == (True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_native_api_counts_values_and_not_the_commas_in_a_body(server, encoding):
    def send(*messages):
        body = json.dumps({"messages": messages}, ensure_ascii=False).encode(encoding)
        return call(server, "POST", "/v1/queues/q/send-batch", body)

    assert send({"body": "," * MAX_JSON_VALUES}).status == 200
    refused = send({"body": "∀", "properties": {"p": [0] * MAX_JSON_VALUES}})
    assert (refused.status, "250,000 JSON values" in refused.json["message"]) == (413, True)


def test_sqs_counts_values_too(server):
    target = {"X-Amz-Target": "AmazonSQS.SendMessageBatch"}
    reply = call(server, "POST", "/", {"QueueUrl": "q", "Entries": [{}] * 100_000}, headers=target)
    assert reply.headers["x-amzn-query-error"] == "SerializationException;Sender"
