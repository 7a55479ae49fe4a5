"""A user's project, which test_pytest_plugin.py runs. Its tests depend on their order."""

import os

import boto3
import pytest

import queue_runtime as qr

assert os.environ["AWS_ENDPOINT_URL_SQS"].startswith("http://127.0.0.1:")
sqs = boto3.client(
    "sqs",
    endpoint_url=os.environ["AWS_ENDPOINT_URL_SQS"],
    aws_access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
    aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
)


def names():
    return sorted(url.rpartition("/")[2] for url in sqs.list_queues()["QueueUrls"])


@pytest.mark.parametrize("turn", range(2))
def test_each_test_gets_the_declared_queue_and_its_seed(turn):
    with qr.sync.connect() as client:
        assert [m.text for m in client.queue("declared").receive(10)] == ["seed"]


@pytest.fixture(scope="class")
def shared(queue_server):
    url = sqs.create_queue(QueueName="shared")["QueueUrl"]
    yield url
    assert "shared" in names()


@pytest.mark.parametrize("turn", range(2))
class TestAWiderFixture:
    def test_its_queue_stays_and_is_emptied(self, shared, turn):
        assert "Messages" not in sqs.receive_message(QueueUrl=shared)
        sqs.send_message(QueueUrl=shared, MessageBody="left over")

    def test_a_queue_of_one_test_goes(self, shared, turn):
        assert names() == ["declared", "shared"]
        sqs.create_queue(QueueName="own")


def test_the_wider_fixtures_queue_went_with_it():
    assert names() == ["declared"]
