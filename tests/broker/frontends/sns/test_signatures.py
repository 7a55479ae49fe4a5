"""Notifications are signed as AWS documents, with one key for the whole database."""

import base64

import pytest
from botocore.awsrequest import AWSRequest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding

import queue_runtime as qr
from tests.support.server import ServerThread
from tests.support.sns_frontend import SnsTopic, notifications, sns_client
from tests.support.sqs_frontend import KEYS, SqsQueue, perform, sqs_client


def verify(notification):
    names = ("Message", "MessageId", "Subject", "Timestamp", "TopicArn", "Type")
    text = "".join(f"{name}\n{notification[name]}\n" for name in names if name in notification)
    pem = perform(AWSRequest("GET", notification["SigningCertURL"])).body
    x509.load_pem_x509_certificate(pem).public_key().verify(
        base64.b64decode(notification["Signature"]),
        text.encode(),
        padding.PKCS1v15(),
        {"1": hashes.SHA1, "2": hashes.SHA256}[notification["SignatureVersion"]](),
    )


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_signature_verifies_until_the_message_is_changed(topic, version):
    topic.set("SignatureVersion", version)
    queues = topic.queue(), topic.queue()
    topic.send('"é"\n')
    topic.send("hello", Subject="News")
    received = notifications(queues[0]) + notifications(queues[1])
    assert [each["SignatureVersion"] for each in received] == [version] * 4
    for each in received:
        verify(each)
    with pytest.raises(InvalidSignature):
        verify(received[1] | {"Subject": "Other"})


def test_a_server_shows_the_certificate_of_what_another_process_signed(tmp_path):
    options = {"database": f"sqlite:///{tmp_path}/broker.db", "keys": [KEYS["admin"]]}
    with ServerThread(**options) as server:
        topic = SnsTopic.create(sns_client(server.url), sqs_client(server.url))
        queue = topic.queue()
    with qr.sync.connect(options["database"]) as client:
        client.topic(topic.name).send("embedded")
    with ServerThread(**options, port=server.port):
        (notification,) = notifications(SqsQueue(sqs_client(server.url), queue.url))
        assert notification["Message"] == "embedded"
        verify(notification)
