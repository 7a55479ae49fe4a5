"""Creating, describing, listing, tagging and deleting queues."""

import json

import pytest

from queue_runtime._model.clock import ManualClock
from tests.support.server import ServerThread
from tests.support.sqs_frontend import (
    SqsQueue,
    json_request,
    perform,
    refused,
    sqs_client,
    unique,
)


def test_a_new_queue_has_the_defaults_of_aws(standard, sqs_clock):
    assert standard.attributes() == {
        "QueueArn": f"arn:aws:sqs:us-east-1:000000000000:{standard.name}",
        "ApproximateNumberOfMessages": "0",
        "ApproximateNumberOfMessagesNotVisible": "0",
        "ApproximateNumberOfMessagesDelayed": "0",
        "CreatedTimestamp": str(int(sqs_clock.now())),
        "LastModifiedTimestamp": str(int(sqs_clock.now())),
        "VisibilityTimeout": "30",
        "MaximumMessageSize": "1048576",
        "MessageRetentionPeriod": "345600",
        "DelaySeconds": "0",
        "ReceiveMessageWaitTimeSeconds": "0",
        "SqsManagedSseEnabled": "true",
    }


def test_attributes_are_changed_and_removed(fifo, sqs_clock):
    before = fifo.attributes()
    changes = {
        "VisibilityTimeout": "0",
        "MessageRetentionPeriod": "60",
        "Policy": '{"Statement": []}',
        "KmsMasterKeyId": "alias/mine",
        "KmsDataKeyReusePeriodSeconds": "600",
        "DeduplicationScope": "messageGroup",
        "FifoThroughputLimit": "perMessageGroupId",
    }
    sqs_clock.advance(5)
    fifo.set_queue_attributes(Attributes=changes | {"ContentBasedDeduplication": "False"})
    assert fifo.attributes() == before | changes | {
        "ContentBasedDeduplication": "false",
        "SqsManagedSseEnabled": "false",
        "LastModifiedTimestamp": str(int(sqs_clock.now())),
    }
    fifo.set_queue_attributes(Attributes={"Policy": "", "KmsMasterKeyId": ""})
    assert not {"Policy", "KmsMasterKeyId"} & set(fifo.attributes())


@pytest.mark.parametrize(
    ("attributes", "code"),
    [
        ({"Colour": "red"}, "InvalidAttributeName"),
        ({"QueueArn": "mine"}, "InvalidAttributeName"),
        ({"FifoQueue": "false"}, "InvalidAttributeName"),
        ({"ContentBasedDeduplication": "true"}, "InvalidAttributeName"),
        ({"VisibilityTimeout": "43201"}, "InvalidAttributeValue"),
        ({"VisibilityTimeout": "1.5"}, "InvalidAttributeValue"),
        ({"DelaySeconds": "9" * 5000}, "InvalidAttributeValue"),
        ({"MessageRetentionPeriod": "59"}, "InvalidAttributeValue"),
        ({"MaximumMessageSize": "1023"}, "InvalidAttributeValue"),
        ({"SqsManagedSseEnabled": "yes"}, "InvalidAttributeValue"),
        ({"SqsManagedSseEnabled": "true", "KmsMasterKeyId": "k"}, "InvalidAttributeValue"),
        ({"Policy": "[" * 5000}, "InvalidAttributeValue"),
        ({"RedrivePolicy": "nonsense"}, "InvalidParameterValue"),
        ({"RedriveAllowPolicy": '{"redrivePermission": "some"}'}, "InvalidParameterValue"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_attributes_change_nothing(sqs, standard, attributes, code):
    name, before = unique(), standard.attributes()
    with refused(code):
        sqs.create_queue(QueueName=name, Attributes=attributes)
    with refused("NonExistentQueue"):
        sqs.get_queue_url(QueueName=name)
    with refused(code):
        standard.set_queue_attributes(
            Attributes={"ReceiveMessageWaitTimeSeconds": "1"} | attributes
        )
    assert standard.attributes() == before


def test_a_queue_cannot_stop_being_fifo(fifo):
    with refused("InvalidAttributeValue", "FifoQueue"):
        fifo.set_queue_attributes(Attributes={"FifoQueue": "false"})


@pytest.mark.parametrize(
    ("name", "is_fifo"),
    [
        ("", False),
        ("a.b", False),
        ("x" * 81, False),
        ("a.fifo", False),
        ("a", True),
        ("a\n", False),
    ],
)
def test_bad_names(sqs, name, is_fifo):
    with refused("InvalidParameterValue"):
        sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"} if is_fifo else {})


def test_creating_again_compares_only_what_is_given(sqs):
    queue = SqsQueue.create(sqs, DelaySeconds="5", VisibilityTimeout="7")
    for same in ({}, {"DelaySeconds": "5"}, {"MaximumMessageSize": "1048576"}):
        assert sqs.create_queue(QueueName=queue.name, Attributes=same)["QueueUrl"] == queue.url
    with pytest.raises(sqs.exceptions.QueueNameExists, match="DelaySeconds"):
        sqs.create_queue(QueueName=queue.name, Attributes={"DelaySeconds": "6"})


def test_a_fifo_queue_is_not_found_without_its_suffix(sqs, fifo):
    stem = fifo.name.removesuffix(".fifo")
    with refused("NonExistentQueue"):
        sqs.get_queue_url(QueueName=stem)
    with refused("NonExistentQueue"):
        sqs.delete_queue(QueueUrl=stem)


def test_a_standard_and_a_fifo_queue_of_one_stem_are_distinct(sqs, standard):
    made = sqs.create_queue(QueueName=f"{standard.name}.fifo", Attributes={"FifoQueue": "true"})
    standard.send()
    assert (standard.counts(), SqsQueue(sqs, made["QueueUrl"]).counts()) == ((1, 0, 0), (0, 0, 0))


def test_a_deleted_name_is_free_at_once_and_starts_empty(sqs, standard):
    standard.send()
    standard.delete_queue()
    with pytest.raises(sqs.exceptions.QueueDoesNotExist):
        standard.send()
    sqs.create_queue(QueueName=standard.name)
    assert standard.counts() == (0, 0, 0)


def test_listing_pages_by_name(sqs):
    prefix = unique()
    urls = [sqs.create_queue(QueueName=f"{prefix}-{n}")["QueueUrl"] for n in range(5)]
    pages = sqs.get_paginator("list_queues").paginate(
        QueueNamePrefix=prefix, PaginationConfig={"PageSize": 2}
    )
    assert [page["QueueUrls"] for page in pages] == [urls[:2], urls[2:4], urls[4:]]
    assert "QueueUrls" not in sqs.list_queues(QueueNamePrefix=unique())
    with refused("InvalidParameterValue", "MaxResults"):
        sqs.list_queues(MaxResults=1001)
    with refused("InvalidParameterValue", "NextToken"):
        sqs.list_queues(MaxResults=1, NextToken="?")


def test_tags(sqs):
    queue = SqsQueue(sqs, sqs.create_queue(QueueName=unique(), tags={"a": ""})["QueueUrl"])
    queue.tag_queue(Tags={"b": "1", "c": "2"})
    queue.untag_queue(TagKeys=["c", "absent"])
    for bad in ({str(n): "" for n in range(49)}, {"k" * 129: ""}, {"k": "v" * 257}, {"k": "\0"}):
        with refused("InvalidParameterValue"):
            queue.tag_queue(Tags=bad)
    assert queue.list_queue_tags()["Tags"] == {"a": "", "b": "1"}


def test_permissions_edit_the_policy(standard):
    grant = {"Label": "l", "AWSAccountIds": ["111111111111"], "Actions": ["SendMessage"]}
    standard.add_permission(**grant)
    assert json.loads(standard.attributes()["Policy"])["Statement"] == [
        {
            "Sid": "l",
            "Effect": "Allow",
            "Principal": {"AWS": "arn:aws:iam::111111111111:root"},
            "Action": "SQS:SendMessage",
            "Resource": standard.arn,
        }
    ]
    with refused("InvalidParameterValue", "Already exists"):
        standard.add_permission(**grant)
    standard.remove_permission(Label="l")
    assert "Policy" not in standard.attributes()
    with refused("InvalidParameterValue", "can't find label"):
        standard.remove_permission(Label="l")


def test_urls_follow_the_host_and_arns_the_signed_region(standard, open_server):
    request = json_request(open_server.url, "GetQueueUrl", {"QueueName": standard.name})
    request.headers["Host"] = "broker:4566"
    url = json.loads(perform(request).body)["QueueUrl"]
    assert url == f"http://broker:4566/000000000000/{standard.name}"
    elsewhere = SqsQueue(sqs_client(open_server.url, region="eu-north-1"), url)
    assert elsewhere.arn == f"arn:aws:sqs:eu-north-1:000000000000:{standard.name}"


def test_the_configured_address_account_region_and_waits():
    clock = ManualClock()
    section = {
        "account_id": "123456789012",
        "region": "cn-north-1",
        "purge_cooldown": 60,
        "delete_cooldown": 60,
    }
    config = {"public_url": "https://queues.example", "sqs": section}
    with ServerThread(clock=clock, config=config) as server:
        sqs = sqs_client(server.url)
        queue = SqsQueue.create(sqs)
        assert queue.url == f"https://queues.example/123456789012/{queue.name}"
        assert queue.arn == f"arn:aws-cn:sqs:cn-north-1:123456789012:{queue.name}"
        queue.purge_queue()
        with pytest.raises(sqs.exceptions.PurgeQueueInProgress):
            queue.purge_queue()
        clock.advance(60)
        queue.purge_queue()
        queue.delete_queue()
        with pytest.raises(sqs.exceptions.QueueDeletedRecently):
            sqs.create_queue(QueueName=queue.name)
        clock.advance(60)
        assert sqs.create_queue(QueueName=queue.name)["QueueUrl"] == queue.url


def test_a_deleted_name_cools_down_on_every_server_of_the_database(tmp_path):
    shared = {"database": f"sqlite:///{tmp_path}/q.db", "config": {"sqs": {"delete_cooldown": 600}}}
    with ServerThread(**shared) as first, ServerThread(**shared) as second:
        queue, sqs = SqsQueue.create(sqs_client(first.url)), sqs_client(second.url)
        queue.delete_queue()
        with pytest.raises(sqs.exceptions.QueueDeletedRecently):
            sqs.create_queue(QueueName=queue.name)


def test_declared_queues_are_created_and_then_kept_in_line(tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    jobs = {"content_based_deduplication": True, "dead_letter_queue": "z.fifo", "tags": {"a": "b"}}
    for count in (3, 4):
        queues = {"jobs.fifo": jobs | {"max_receive_count": count}, "z.fifo": {}}
        with ServerThread(database=database, config={"sqs": {"queues": queues}}) as server:
            queue = SqsQueue(sqs_client(server.url), "jobs.fifo")
            queue.send(str(count), "g")
            assert queue.counts() == (count - 2, 0, 0)
            assert queue.list_queue_tags()["Tags"] == {"a": "b"}
            assert json.loads(queue.attributes()["RedrivePolicy"]) == {
                "deadLetterTargetArn": "arn:aws:sqs:us-east-1:000000000000:z.fifo",
                "maxReceiveCount": count,
            }
