"""Raw requests: the Query protocol, and what goes wrong below the level of an action."""

import base64
import contextlib
import json
import socket

import pytest

from tests.support.sqs_frontend import (
    SqsQueue,
    eventually,
    json_request,
    perform,
    query_request,
    signed,
    unique,
    xml_of,
)


@pytest.fixture(params=["open_server", "keyed_server"])
def query(request):
    server = request.getfixturevalue(request.param)

    def call(action, fields=(), url=server.url, method="POST", status=200):
        prepared = query_request(url, action, fields, method)
        response = perform(prepared if request.param == "open_server" else signed(prepared))
        assert response.status == status, response.body
        root = xml_of(response)
        assert root.findtext(".//RequestId") == response.headers["x-amzn-RequestId"]
        assert root.tag == (f"{action}Response" if status == 200 else "ErrorResponse")
        return root.find(f"{action}Result" if status == 200 else "Error")

    return call


def pairs(result, element, key="Name"):
    return {item.findtext(key): item.findtext("Value") for item in result.findall(element)}


def create(query, fields=()):
    return query("CreateQueue", {"QueueName": unique(), **dict(fields)}).findtext("QueueUrl")


def test_queues_through_the_query_protocol(query):
    url = create(
        query,
        {
            "Attribute.1.Name": "DelaySeconds",
            "Attribute.1.Value": "3",
            "Tag.1.Key": "a<b",
            "Tag.1.Value": "c&d",
        },
    )
    name = url.rpartition("/")[2]
    assert query("GetQueueUrl", {"QueueName": name}, method="GET").findtext("QueueUrl") == url
    assert [item.text for item in query("ListQueues", {"QueueNamePrefix": name})] == [url]

    change = {"Attribute.Name": "VisibilityTimeout", "Attribute.Value": "9"}
    assert query("SetQueueAttributes", change, url) is None
    wanted = {"AttributeName.1": "DelaySeconds", "AttributeName.2": "VisibilityTimeout"}
    found = pairs(query("GetQueueAttributes", wanted, url), "Attribute")
    assert found == {"DelaySeconds": "3", "VisibilityTimeout": "9"}

    query("TagQueue", {"Tag.1.Key": "x", "Tag.1.Value": "", "Tag.2.Key": "y"}, url)
    query("UntagQueue", {"TagKey.1": "y"}, url)
    assert pairs(query("ListQueueTags", url=url), "Tag", "Key") == {"a<b": "c&d", "x": ""}

    query("AddPermission", {"Label": "l", "AWSAccountId.1": "1" * 12, "ActionName.1": "*"}, url)
    query("RemovePermission", {"Label": "l"}, url)
    query("PurgeQueue", {"QueueUrl": url})
    query("DeleteQueue", url=url, method="GET")
    error = query("DeleteQueue", url=url, status=400)
    assert error.findtext("Code") == "AWS.SimpleQueueService.NonExistentQueue"
    assert error.findtext("Type") == "Sender"


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_message_through_the_query_protocol(query, method):
    url, body = create(query), "a\r\nb + <c>]]> & 'é😀' %20"
    fields = {
        "MessageBody": body,
        "MessageAttribute.1.Name": "Foo",
        "MessageAttribute.1.Value.DataType": "String",
        "MessageAttribute.1.Value.StringValue": "Bar",
        "MessageAttribute.2.Name": "bin",
        "MessageAttribute.2.Value.DataType": "Binary",
        "MessageAttribute.2.Value.BinaryValue": base64.b64encode(b"\xfb\xff").decode(),
    }
    sent = query("SendMessage", fields, url, method)

    def receive(name):
        asked = {"MessageAttributeName.1": name, "AttributeName.1": "All", "VisibilityTimeout": "0"}
        return query("ReceiveMessage", asked, url, method).find("Message")

    assert receive("Foo").findtext("MD5OfMessageAttributes") == "ae7155c6026991b6d54b11589678bf9c"
    message = receive("bin")
    assert message.findtext("Body") == body
    assert message.findtext("MD5OfBody") == sent.findtext("MD5OfMessageBody")
    assert message.findtext("MessageAttribute/Value/BinaryValue") == "+/8="
    assert pairs(message, "Attribute")["ApproximateReceiveCount"] == "2"
    handle = {"ReceiptHandle": message.findtext("ReceiptHandle")}
    query("ChangeMessageVisibility", handle | {"VisibilityTimeout": "0"}, url, method)
    query("DeleteMessage", handle, url, method)
    assert receive("All") is None


def test_text_that_looks_like_another_type_stays_text(standard):
    fields = {
        "MessageBody": "null",
        "MessageGroupId": "null",
        "MessageAttribute.1.Name": "1",
        "MessageAttribute.1.Value.DataType": "String",
        "MessageAttribute.1.Value.StringValue": "null",
    }
    assert perform(query_request(standard.url, "SendMessage", fields)).status == 200
    [message] = standard.receive()
    assert message["Body"] == message["Attributes"]["MessageGroupId"] == "null"
    assert message["MessageAttributes"]["1"]["StringValue"] == "null"


def test_batches_through_the_query_protocol(query):
    url = create(query)

    def batch(action, entries):
        fields = {
            f"{action}RequestEntry.{number}.{name}": value
            for number, entry in enumerate(entries, 1)
            for name, value in {"Id": f"e{number}", **entry}.items()
        }
        result = query(action, sorted(fields.items()), url)
        failed = [item.findtext("SenderFault") for item in result.findall("BatchResultErrorEntry")]
        return len(result.findall(f"{action}ResultEntry")), failed

    assert batch("SendMessageBatch", [{"MessageBody": str(n)} for n in range(10)]) == (10, [])
    messages = query("ReceiveMessage", {"MaxNumberOfMessages": "10"}, url)
    assert [message.findtext("Body") for message in messages] == list("0123456789")
    handles = [{"ReceiptHandle": message.findtext("ReceiptHandle")} for message in messages]
    changes = [handle | {"VisibilityTimeout": "60"} for handle in handles]
    assert batch("ChangeMessageVisibilityBatch", changes) == (10, [])
    assert batch("DeleteMessageBatch", [*handles[:9], {"ReceiptHandle": "<\0"}]) == (9, ["true"])


def test_move_tasks_through_the_query_protocol(query):
    dead = create(query)
    arn = query("GetQueueAttributes", {"AttributeName.1": "QueueArn"}, dead).findtext(".//Value")
    policy = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": "1"})
    source = create(query, {"Attribute.1.Name": "RedrivePolicy", "Attribute.1.Value": policy})
    assert query("ListDeadLetterSourceQueues", url=dead).findtext("QueueUrl") == source
    handle = query("StartMessageMoveTask", {"SourceArn": arn}).findtext("TaskHandle")

    def status():
        tasks = query("ListMessageMoveTasks", {"SourceArn": arn})
        return tasks.findtext("ListMessageMoveTasksResultEntry/Status")

    eventually(lambda: status() == "COMPLETED")
    error = query("CancelMessageMoveTask", {"TaskHandle": handle}, status=404)
    assert error.findtext("Code") == "ResourceNotFoundException"


@pytest.mark.parametrize(
    ("action", "fields", "code"),
    [
        ("Explode<", {}, "InvalidAction"),
        ("", {}, "MissingAction"),
        ("SendMessage", {"MessageBody": b"\xff"}, "InvalidMessageContents"),
        ("SendMessage", {"MessageBody": "x", "DelaySeconds": "soon"}, "InvalidParameterValue"),
        ("SendMessage", {"MessageBody": "x", "MessageBody.1": "y"}, "MalformedQueryString"),
        ("SendMessage", {"MessageAttribute.1.Value.DataType": "String"}, "MissingParameter"),
        ("SendMessage", {str(n): "" for n in range(2001)}, "MalformedQueryString"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_query_requests(standard, action, fields, code):
    response = perform(query_request(standard.url, action, fields))
    assert (response.status, xml_of(response).findtext("Error/Code")) == (400, code)


@pytest.mark.parametrize(
    ("action", "body", "shape", "code"),
    [
        ("Explode", {}, "InvalidAction", "InvalidAction"),
        ("ListQueues", b"{", "SerializationException", "SerializationException"),
        (
            "ListQueues",
            b'{"x":' + b"[" * 100_000,
            "SerializationException",
            "SerializationException",
        ),
        ("ListQueues", {"MaxResults": "1"}, "SerializationException", "SerializationException"),
        ("PurgeQueue", {}, "MissingRequiredParameterException", "MissingParameter"),
        (
            "PurgeQueue",
            {"QueueUrl": "http://[/\0"},
            "QueueDoesNotExist",
            "AWS.SimpleQueueService.NonExistentQueue",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_errors_carry_both_names(open_server, action, body, shape, code):
    response = perform(json_request(open_server.url, action, body))
    assert response.status == 400
    assert response.headers["Content-Type"] == "application/x-amz-json-1.0"
    assert response.headers["x-amzn-query-error"] == f"{code};Sender"
    assert json.loads(response.body)["__type"] == f"com.amazonaws.sqs#{shape}"


def test_a_queue_is_named_by_path_bare_name_or_any_host(sqs, standard):
    assert perform(json_request(standard.url, "SendMessage", {"MessageBody": "1"})).status == 200
    SqsQueue(sqs, standard.name).send("2")
    SqsQueue(sqs, f"https://sqs.eu-west-1.amazonaws.com/123456789012/{standard.name}/").send("3")
    assert standard.bodies() == ["1", "2", "3"]


def test_a_full_message_fits_however_it_is_escaped(standard, open_server):
    body = b'{"QueueUrl":"%s","MessageBody":"%s"}' % (standard.url.encode(), b"\\u003c" * 2**20)
    assert perform(json_request(open_server.url, "SendMessage", body)).status == 200


def test_an_oversized_request_is_refused_before_it_is_sent(open_server):
    address = (open_server.host, open_server.port)
    with contextlib.closing(socket.create_connection(address, timeout=60)) as connection:
        connection.sendall(
            b"POST / HTTP/1.1\r\nHost: localhost\r\nX-Amz-Target: AmazonSQS.SendMessage\r\n"
            b"Content-Length: 1000000000\r\n\r\n{"
        )
        reply = connection.recv(4096)
    assert reply.startswith(b"HTTP/1.1 413")
    assert b"InvalidParameterValue;Sender" in reply


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("path", ["", "/queue", "/queue/eu-west-1/000000000000", "/proxy/123"])
def test_any_form_of_a_queue_url_can_be_called(open_server, standard, path, method):
    url = f"{open_server.url}{path}/{standard.name}"
    assert perform(query_request(url, "SendMessage", {"MessageBody": "1"}, method)).status == 200
    assert standard.bodies() == ["1"]


@pytest.mark.parametrize("action", ["CreateQueue", "ListQueues"])
def test_actions_on_the_account_are_refused_at_a_queue_url(open_server, standard, action):
    fields = {"QueueName": unique()}
    response = perform(query_request(standard.url, action, fields))
    assert (response.status, xml_of(response).findtext("Error/Code")) == (400, "InvalidAction")
    assert perform(query_request(f"{open_server.url}/proxy", action, fields)).status == 200
