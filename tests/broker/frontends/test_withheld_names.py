"""No refusal names a queue that the caller's key does not cover."""

import json
import sqlite3
from contextlib import closing

import pytest
from azure.core.exceptions import AzureError
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.exceptions import ServiceBusError
from botocore.exceptions import ClientError

import queue_runtime as qr
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.common.access import Key
from tests.broker.frontends.console.test_pages import Visitor
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import admin_of, connection_string, eventually
from tests.support.sqs_frontend import sqs_client

ADMIN = Key("admin", "admin-secret")
TEAM = Key("team", "team-secret", queues=["team-*"])
SQS, SNS = (f"arn:aws:{service}:us-east-1:000000000000:" for service in ("sqs", "sns"))
REFUSALS = (qr.QueueError, ClientError, AzureError, ServiceBusError)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return tmp_path_factory.mktemp("names") / "queues.db"


@pytest.fixture(scope="module")
def server(database):
    with ServerThread(database=f"sqlite:///{database}", keys=[ADMIN, TEAM]) as server:
        engine = server.context.engine
        for name, settings in {
            "team-dead": Settings(),
            "HIDDEN-full": Settings(max_messages=1),
            "team-forwards": Settings(forward_to="HIDDEN-full"),
            "team-work": Settings(),
            # Service Bus reaches these by a name that the team's key covers.
            "TEAM-HIDDEN": Settings(),
            "TEAM-HIDDEN2.fifo": Settings(sessions=True),
        }.items():
            server.run(engine.create_queue(name, settings))
        sqs, sns = (sqs_client(server.url, ADMIN, service=each) for each in ("sqs", "sns"))
        policy = json.dumps({"deadLetterTargetArn": SQS + "team-dead", "maxReceiveCount": 1})
        sqs.create_queue(QueueName="HIDDEN-feeder", Attributes={"RedrivePolicy": policy})
        sns.create_topic(Name="TEAM-HIDDEN-topic")
        topic = sns.create_topic(Name="team-events")["TopicArn"]
        subscribed = sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=SQS + "HIDDEN-full")
        server.subscription = subscribed["SubscriptionArn"]
        sns.publish(TopicArn=topic, Message="fills it")
        yield server


def native(call):
    def run(server, key):
        with qr.sync.connect(server.url_for(key), retry=qr.RetryPolicy(max_attempts=1)) as client:
            call(client)

    return run


def aws(service, action, **parameters):
    return lambda server, key: getattr(sqs_client(server.url, key, service=service), action)(
        **parameters
    )


def azure(action, *arguments, **options):
    return lambda server, key: getattr(admin_of(server, key), action)(*arguments, **options)


def amqp(call):
    def run(server, key):
        address = connection_string(server, key)
        with ServiceBusClient.from_connection_string(address, retry_total=0) as client:
            call(client)

    return run


def publish_in_a_transaction(client):
    with client.transaction() as transaction:
        transaction.send("team-work", "x")
        transaction.send("team-events", "x")


def change_the_subscription(server, key):
    sqs_client(server.url, key, service="sns").set_subscription_attributes(
        SubscriptionArn=server.subscription,
        AttributeName="RawMessageDelivery",
        AttributeValue="true",
    )


def refusal(server, key, call):
    with pytest.raises(REFUSALS) as caught:
        call(server, key)
    response = getattr(caught.value, "response", None)
    return f"{caught.value} {response.text() if hasattr(response, 'text') else ''}"


TOLD_TO_ADMINS = {
    "publish": native(lambda client: client.topic("team-events").send("x")),
    "transaction": native(publish_in_a_transaction),
    "SNS publish": aws("sns", "publish", TopicArn=SNS + "team-events", Message="x"),
    "AMQP publish": amqp(
        lambda client: client.get_topic_sender("team-events").send_messages(ServiceBusMessage("x"))
    ),
    "queue's name": native(lambda client: client.create_queue(qr.QueueDefinition("team-hidden"))),
    "topic's name": native(lambda client: client.create_topic(qr.TopicDefinition("team-hidden"))),
    "SQS name": aws("sqs", "create_queue", QueueName="team-hidden"),
    "SNS name": aws("sns", "create_topic", Name="team-hidden-topic"),
    "Azure name": azure("create_topic", "team-hidden"),
    "Azure alias": azure("delete_queue", "team-hidden2"),
}
TOLD_TO_NOBODY = {
    "move task": aws("sqs", "start_message_move_task", SourceArn=SQS + "team-dead"),
    "subscription": change_the_subscription,
    "forwarding": amqp(
        lambda client: client.get_queue_receiver("team-forwards").receive_messages()
    ),
    "Azure get": azure("get_queue", "team-hidden"),
    "Azure create": azure("create_queue", "team-hidden"),
    "Azure forward": azure("create_queue", "team-new", forward_to="team-hidden"),
    "Azure subscribe": azure("create_subscription", "team-hidden-topic", "s"),
    "AMQP link": amqp(lambda client: client.get_queue_receiver("team-hidden").peek_messages()),
}


@pytest.mark.parametrize("case", TOLD_TO_ADMINS)
def test_only_a_key_that_covers_the_other_queue_is_told_its_name(server, case):
    assert "HIDDEN" in refusal(server, ADMIN, TOLD_TO_ADMINS[case])
    assert "HIDDEN" not in refusal(server, TEAM, TOLD_TO_ADMINS[case])


@pytest.mark.parametrize("case", TOLD_TO_NOBODY)
def test_a_refusal_does_not_name_the_queue_that_the_call_led_to(server, case):
    text = refusal(server, TEAM, TOLD_TO_NOBODY[case])
    assert "HIDDEN" not in text
    assert "leads to" in text or "forwards to" in text


@pytest.mark.parametrize(
    ("path", "form"),
    [
        ("/console/new", {"name": "team-hidden"}),
        ("/console/topics", {"name": "team-hidden"}),
        ("/console/topics/team-events/send", {"body": "x"}),
    ],
)
def test_the_console_withholds_the_name_too(server, path, form):
    admin = Visitor(server, ADMIN)
    form = admin.get(path).fields() | form
    assert "HIDDEN" in admin.post(path, form).text
    text = Visitor(server, TEAM).post(path, form).text
    assert "name withheld" in text
    assert "HIDDEN" not in text


def test_the_reason_of_a_refused_outbox_row_is_shown_without_the_name(server, database):
    admin, page = Visitor(server, ADMIN), "/console/outbox?queue=team-gone"
    with closing(sqlite3.connect(database)) as connection:
        with connection:
            qr.outbox.send(connection, "team-work", qr.Message("x", message_id="refused-one"))
            connection.execute("UPDATE qrt_outbox SET queue = 'team-gone'")
        eventually(lambda: "refused-one" in admin.get(page).text)
        with connection:
            reason = refusal(server, ADMIN, TOLD_TO_ADMINS["publish"])
            connection.execute("UPDATE qrt_outbox_refused SET reason = ?", [reason])
    assert "HIDDEN" in admin.get(page).text
    text = Visitor(server, TEAM).get(page).text
    assert "name withheld" in text
    assert "HIDDEN" not in text
