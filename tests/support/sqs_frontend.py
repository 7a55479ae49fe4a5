"""Driving the broker's SQS front end with boto3 and with raw requests."""

import contextlib
import functools
import http.client
import json
import time
import uuid
from urllib.parse import urlencode, urlsplit

import boto3
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from defusedxml import ElementTree

from queue_runtime_broker.frontends.common.access import Key

KEYS = {
    "admin": Key("admin", "admin/secret+1"),
    "sender": Key("sender", "sender-secret", ["send"]),
    "listener": Key("listener", "listener-secret", ["listen"]),
    "team": Key("team", "team-secret", ["manage"], ["team-*"]),
}
_session = functools.cache(boto3.session.Session)


def sqs_client(url, key=KEYS["admin"], region="us-east-1", service="sqs"):
    """A client that does not retry, and leaves all checking to the server."""
    return _session().client(
        service,
        endpoint_url=url,
        region_name=region,
        aws_access_key_id=key.name,
        aws_secret_access_key=key.secret,
        config=Config(retries={"total_max_attempts": 1}, parameter_validation=False),
    )


def unique(prefix="q"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def string(value, data_type="String"):
    return {"DataType": data_type, "StringValue": value}


@contextlib.contextmanager
def refused(code, saying=""):
    with pytest.raises(ClientError) as caught:
        yield caught
    error = caught.value.response["Error"]
    assert error["Code"].removeprefix("AWS.SimpleQueueService.") == code, error
    assert saying in error["Message"]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return outcome


class SqsQueue:
    """One queue. Any boto3 method can be called on it without `QueueUrl`."""

    def __init__(self, client, url):
        self.client = client
        self.url = url
        self.name = url.rpartition("/")[2]

    @classmethod
    def create(cls, client, *, fifo=False, prefix="q", **attributes):
        name = unique(prefix) + (".fifo" if fifo else "")
        if fifo:
            attributes["FifoQueue"] = "true"
        return cls(client, client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"])

    def __getattr__(self, method):
        return functools.partial(getattr(self.client, method), QueueUrl=self.url)

    @property
    def arn(self):
        return self.attributes()["QueueArn"]

    def attributes(self):
        return self.get_queue_attributes(AttributeNames=["All"])["Attributes"]

    def counts(self):
        """Visible, in flight and delayed."""
        attributes = self.attributes()
        kinds = ("", "NotVisible", "Delayed")
        return tuple(int(attributes[f"ApproximateNumberOfMessages{kind}"]) for kind in kinds)

    def redrive_to(self, target, count=1):
        policy = json.dumps({"deadLetterTargetArn": target.arn, "maxReceiveCount": count})
        self.set_queue_attributes(Attributes={"RedrivePolicy": policy})

    def send(self, body="hello", group=None, **fields):
        if group is not None:
            fields["MessageGroupId"] = group
        return self.send_message(MessageBody=body, **fields)

    def receive(self, count=10, **fields):
        fields = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"]} | fields
        return self.receive_message(MaxNumberOfMessages=count, **fields).get("Messages", [])

    def bodies(self, count=10, **fields):
        return [message["Body"] for message in self.receive(count, **fields)]

    def delete(self, message):
        self.delete_message(ReceiptHandle=message["ReceiptHandle"])

    def hide(self, message, seconds):
        handle = message["ReceiptHandle"]
        self.change_message_visibility(ReceiptHandle=handle, VisibilityTimeout=seconds)


def json_request(url, action, body):
    headers = {"Content-Type": "application/x-amz-json-1.0", "X-Amz-Target": f"AmazonSQS.{action}"}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return AWSRequest("POST", url, headers, data)


def query_request(url, action, fields=(), method="POST"):
    form = urlencode({"Action": action, "Version": "2012-11-05", **dict(fields)})
    if method == "GET":
        return AWSRequest("GET", f"{url}?{form.replace('+', '%20')}")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    return AWSRequest("POST", url, headers, form.encode())


def signed(request, key=KEYS["admin"], signer=SigV4Auth, service="sqs", **options):
    signer(Credentials(key.name, key.secret), service, "us-east-1", **options).add_auth(request)
    return request


def start(request):
    """Send a request, and return the connection on which its reply will come."""
    parts = urlsplit(request.url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    connection.request(request.method, target, request.data or None, dict(request.headers))
    return connection


def perform(request):
    """The reply, with its content as `body`."""
    with contextlib.closing(start(request)) as connection:
        response = connection.getresponse()
        response.body = response.read()
        return response


def xml_of(response):
    """The reply's root element, with the namespace checked and then taken off every tag."""
    root = ElementTree.fromstring(response.body)
    for element in root.iter():
        namespace, _, element.tag = element.tag.partition("}")
        assert namespace == "{http://queue.amazonaws.com/doc/2012-11-05/"
    return root
