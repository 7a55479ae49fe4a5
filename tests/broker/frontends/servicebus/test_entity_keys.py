"""Authorization rules: keys that belong to one queue or topic."""

from contextlib import ExitStack

import pytest
from azure.core.exceptions import HttpResponseError
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.management import AuthorizationRule

from queue_runtime_broker.frontends.common.access import WITHDRAWN, Key
from tests.support.amqp import RawClient, Refused, sas
from tests.support.servicebus_frontend import admin_of, connection_string, new_queue, unique

OWN, SPARE = Key("own", "first+secret="), Key("own", "second+secret=")


def rule(*rights, name="own", primary=OWN.secret, secondary=SPARE.secret):
    kind = "SharedAccessAuthorizationRule"
    keys = {"primary_key": primary, "secondary_key": secondary}
    return AuthorizationRule(type=kind, key_name=name, rights=list(rights), **keys)


@pytest.fixture(scope="module")
def admin(keyed):
    with admin_of(keyed) as client:
        yield client


def test_a_topics_key_has_its_rights_on_the_topic_and_its_subscriptions(keyed, admin):
    topic = unique()
    admin.create_topic(topic, authorization_rules=[rule("Send"), rule("Listen", name="reader")])
    admin.create_subscription(topic, "s")
    client = ServiceBusClient.from_connection_string(connection_string(keyed, OWN), retry_total=0)
    with client.get_topic_sender(topic) as sender:
        sender.send_messages(ServiceBusMessage("x"))
    path = f"{topic}/Subscriptions/s"
    with RawClient(keyed.port) as raw:
        assert raw.put_token(sas(SPARE), f"sb://host/{path}/$management") == 202
        with pytest.raises(Refused, match="lacks the listen right"):
            raw.receiver(path)
        assert raw.put_token(sas(Key("reader", OWN.secret)), f"sb://host/{path}") == 202
        assert len(raw.drain(raw.receiver(path))) == 1


def test_a_queues_key_reaches_nothing_else(keyed, admin):
    name, other = unique(), new_queue(keyed)
    admin.create_queue(name, authorization_rules=[rule("Manage", "Send", "Listen")])
    admin.create_queue(f"{name}.fifo", requires_session=True)
    with RawClient(keyed.port) as raw:
        assert raw.put_token(sas(OWN), f"sb://host/{other}") == 401
        assert raw.put_token(sas(Key("own", "wrong")), f"sb://host/{name}") == 401
        assert raw.put_token(sas(OWN, lasts=-1), f"sb://host/{name}") == 401
        assert raw.put_token(sas(OWN), f"sb://host/{name}") == 202
        raw.sender(name)
        for address in (other, f"{name}.fifo"):
            with pytest.raises(Refused, match="unauthorized-access"):
                raw.sender(address)
    with admin_of(keyed, OWN) as own:
        queue = own.get_queue(name)
        for attempt in (
            lambda: own.get_queue(other),
            lambda: list(own.list_queues()),
            lambda: own.update_queue(queue, forward_to=other),
        ):
            with pytest.raises(HttpResponseError) as caught:
                attempt()
            assert caught.value.status_code == 401


def test_rules_are_read_back_and_kept_until_they_are_removed(keyed, admin):
    name = unique()
    admin.create_queue(name, authorization_rules=[rule("Send", "Listen", secondary=None)])
    admin.update_queue(admin.get_queue(name), max_delivery_count=2)
    queue = admin.get_queue(name)
    [kept] = queue.authorization_rules
    assert (kept.key_name, kept.rights, kept.primary_key) == ("own", ["Send", "Listen"], OWN.secret)
    generated = sas(Key("own", kept.secondary_key))
    with RawClient(keyed.port) as raw:
        assert raw.put_token(generated, f"sb://host/{name}") == 202
        queue.authorization_rules = []
        admin.update_queue(queue)
        assert raw.put_token(generated, f"sb://host/{name}") == 401


def test_a_connection_ends_when_its_rule_no_longer_grants_what_it_did(keyed, admin):
    def change(name, *rules):
        admin.update_queue(admin.get_queue(name), authorization_rules=list(rules))

    changes = [
        lambda name: change(name, rule("Send", name="other")),
        lambda name: change(name, rule("Listen")),
        lambda name: change(name, rule("Send", primary="rotated")),
        admin.delete_queue,
    ]
    queues = [unique() for _ in changes]
    with ExitStack() as stack:

        def connect(key, name):
            raw = stack.enter_context(RawClient(keyed.port))
            assert raw.put_token(sas(key), f"sb://host/{name}") == 202
            return raw

        for name in queues:
            admin.create_queue(name, authorization_rules=[rule("Send")])
        ended = [connect(OWN, name) for name in queues]
        with_the_other_secret = connect(SPARE, queues[2])
        for make_change, name in zip(changes, queues, strict=True):
            make_change(name)
        for raw in ended:
            assert raw.closing_error().description == WITHDRAWN
        with_the_other_secret.sender(queues[2])


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ([rule("Send"), rule("Listen")], "KeyName of its own"),
        ([rule()], "needs Rights"),
        ([rule("Send", primary="semi;colon")], "the secret of key 'own'"),
        ([rule("Send", name=f"k{n}") for n in range(13)], "12 authorization rules"),
    ],
)
def test_bad_rules_are_refused(admin, rules, complaint):
    with pytest.raises(HttpResponseError, match=complaint) as caught:
        admin.create_queue(unique(), authorization_rules=rules)
    assert "semi;colon" not in str(caught.value)
