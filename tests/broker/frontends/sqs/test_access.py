"""Signatures and rights, with botocore as the signer."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from botocore.auth import SigV4QueryAuth

from queue_runtime_broker.frontends.common.access import Key
from tests.support.sqs_frontend import (
    KEYS,
    SqsQueue,
    json_request,
    perform,
    query_request,
    refused,
    signed,
    sqs_client,
    unique,
    xml_of,
)


@pytest.fixture(scope="module")
def clients(keyed_server):
    return {name: sqs_client(keyed_server.url, key) for name, key in KEYS.items()}


@pytest.fixture
def queue(clients):
    return SqsQueue.create(clients["admin"])


def code_of(request):
    return perform(request).headers.get("x-amzn-query-error", "accepted").partition(";")[0]


def signing_at(monkeypatch, minutes):
    moment = datetime.now(UTC) + timedelta(minutes=minutes)
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: moment)


def test_wrong_credentials_are_refused(keyed_server):
    for key, code in [
        (Key("admin", "guess"), "SignatureDoesNotMatch"),
        (Key("nobody", "guess"), "InvalidClientTokenId"),
    ]:
        with refused(code) as caught:
            sqs_client(keyed_server.url, key).list_queues()
        assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] == 403
    assert code_of(json_request(keyed_server.url, "ListQueues", {})) == "MissingAuthenticationToken"
    other_service = signed(json_request(keyed_server.url, "ListQueues", {}), service="sns")
    assert code_of(other_service) == "SignatureDoesNotMatch"


@pytest.mark.parametrize(
    "header",
    [
        "",
        "Basic YTpi",
        "AWS4-HMAC-SHA256",
        "AWS4-HMAC-SHA256 Credential=a, SignedHeaders=b, Signature=c",
    ],
)
def test_malformed_authorization_is_refused_only_where_there_are_keys(
    keyed_server, open_server, header
):
    for server, code in [(keyed_server, "IncompleteSignature"), (open_server, "accepted")]:
        request = json_request(server.url, "CreateQueue", {"QueueName": unique()})
        request.headers["Authorization"] = header
        assert code_of(request) == code


def test_every_part_of_a_request_is_covered_by_its_signature(keyed_server, queue):
    def request():
        return signed(json_request(keyed_server.url, "ListQueueTags", {"QueueUrl": queue.url}))

    body, action, path, unsigned_action = request(), request(), request(), request()
    body.data += b" "
    action.headers.replace_header("X-Amz-Target", "AmazonSQS.DeleteQueue")
    path.url = queue.url
    del unsigned_action.headers["X-Amz-Target"]
    signed(unsigned_action).headers["X-Amz-Target"] = "AmazonSQS.DeleteQueue"
    for changed in (body, action, path, unsigned_action):
        assert code_of(changed) == "SignatureDoesNotMatch"
    assert code_of(request()) == "accepted"


@pytest.mark.parametrize(
    ("minutes", "saying"), [(-20, "Signature expired"), (20, "Signature not yet current")]
)
def test_clocks_may_differ_by_fifteen_minutes(clients, monkeypatch, minutes, saying):
    signing_at(monkeypatch, minutes / 2)
    clients["admin"].list_queues()
    signing_at(monkeypatch, minutes)
    with refused("SignatureDoesNotMatch", saying):
        clients["admin"].list_queues()


def test_a_presigned_url_works_until_it_expires(queue, monkeypatch):
    def presigned(expires):
        request = query_request(queue.url, "SendMessage", {"MessageBody": "a b/é~"}, "GET")
        return perform(signed(request, signer=SigV4QueryAuth, expires=expires))

    signing_at(monkeypatch, -30)
    assert presigned(3600).status == 200
    assert "Signature expired" in xml_of(presigned(600)).findtext("Error/Message")
    monkeypatch.undo()
    assert queue.bodies() == ["a b/é~"]


def test_each_right_allows_only_its_own_actions(clients, queue):
    sender, listener = (SqsQueue(clients[name], queue.url) for name in ("sender", "listener"))
    sender.send()
    [message] = listener.receive()
    assert message["Attributes"]["SenderId"] == "sender"
    entries = [{"Id": "a", "MessageBody": "x"}]
    handles = [{"Id": "a", "ReceiptHandle": message["ReceiptHandle"]}]
    forbidden = [
        listener.send,
        lambda: listener.send_message_batch(Entries=entries),
        sender.receive,
        lambda: sender.delete(message),
        lambda: sender.hide(message, 0),
        lambda: sender.delete_message_batch(Entries=handles),
        lambda: sender.change_message_visibility_batch(Entries=handles),
        sender.purge_queue,
        sender.delete_queue,
        listener.delete_queue,
        lambda: listener.set_queue_attributes(Attributes={"DelaySeconds": "1"}),
        lambda: listener.tag_queue(Tags={"a": "b"}),
        lambda: listener.untag_queue(TagKeys=["a"]),
        lambda: listener.add_permission(Label="l", AWSAccountIds=["1" * 12], Actions=["*"]),
        lambda: listener.remove_permission(Label="l"),
        lambda: listener.client.create_queue(QueueName=unique()),
        lambda: listener.client.start_message_move_task(SourceArn=queue.arn),
    ]
    for action in forbidden:
        with refused("AccessDenied"):
            action()
    assert sender.counts() == (0, 1, 0)
    listener.delete(message)


def test_a_key_for_some_queues_can_neither_see_nor_reach_others(clients, queue):
    team = clients["team"]
    own, dead = (SqsQueue.create(team, prefix="team") for _ in range(2))
    own.redrive_to(dead)
    queue.redrive_to(dead)
    assert all("/team-" in url for url in team.list_queues()["QueueUrls"])
    assert dead.list_dead_letter_source_queues()["queueUrls"] == [own.url]
    policy = json.dumps({"deadLetterTargetArn": queue.arn, "maxReceiveCount": 1})
    for action in [
        lambda: team.get_queue_url(QueueName=queue.name),
        lambda: team.get_queue_url(QueueName="absent"),
        SqsQueue(team, queue.url).attributes,
        lambda: own.set_queue_attributes(Attributes={"RedrivePolicy": policy}),
        lambda: team.start_message_move_task(SourceArn=dead.arn, DestinationArn=queue.arn),
        lambda: team.start_message_move_task(SourceArn=dead.arn),
    ]:
        with refused("AccessDenied"):
            action()
