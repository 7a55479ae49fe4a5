"""Topics and subscriptions. The bare client stands in where an SDK's link would only add time."""

from datetime import UTC, datetime, timedelta

import pytest
from azure.core.exceptions import HttpResponseError, ResourceExistsError, ResourceNotFoundError
from azure.servicebus import ServiceBusClient, ServiceBusMessage, exceptions
from azure.servicebus.management import (
    CorrelationRuleFilter,
    FalseRuleFilter,
    SqlRuleAction,
    SqlRuleFilter,
    TrueRuleFilter,
)

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.message import AmqpMessage, encode_message
from tests.support.amqp import RawClient, Refused, message, sas
from tests.support.servicebus_frontend import (
    LISTENER,
    SENDER,
    TEAM,
    admin_of,
    connection_string,
    eventually,
    new_queue,
    receive,
    run_node,
    summary,
    unique,
)


@pytest.fixture(scope="module")
def admin(server):
    with admin_of(server) as client:
        yield client


@pytest.fixture
def topic(admin):
    return admin.create_topic(unique("a/t")).name


def counts(admin, topic, name="s"):
    found = admin.get_subscription_runtime_properties(topic, name)
    return found.active_message_count, found.dead_letter_message_count


def first(raw, address):
    handle = raw.receiver(address)
    raw.grant(handle, 1)
    return raw.take(handle)[1]


def test_the_javascript_sdk(keyless):
    assert run_node("servicebus_topics.mjs", keyless) == "ok\n"


def test_the_python_sdk_receives_dead_letters_and_forwarded_copies(keyless):
    topic, target = unique("t"), new_queue(keyless)
    client = ServiceBusClient.from_connection_string(connection_string(keyless), retry_total=0)
    with admin_of(keyless) as admin:
        admin.create_topic(topic)
        admin.create_subscription(topic, "s")
        admin.create_subscription(topic, "onward", forward_to=target)
        action = SqlRuleAction("SET sys.To = 'set'; SET sys.ReplyToSessionId = 'too'")
        admin.update_rule(
            topic, "onward", admin.get_rule(topic, "onward", "$Default"), action=action
        )
    with client.get_topic_sender(topic) as sender:
        sender.send_messages(ServiceBusMessage("x", message_id="m"))
    with client.get_subscription_receiver(topic, "s") as receiver:
        receiver.dead_letter_message(receive(receiver, 1)[0], "why")
    with client.get_subscription_receiver(topic, "s", sub_queue="deadletter") as receiver:
        assert receive(receiver, 1)[0].dead_letter_reason == "why"
    with client.get_queue_receiver(target) as receiver:
        [copy] = receive(receiver, 1)
    assert (copy.message_id, copy.to, copy.reply_to_session_id) == ("m", "set", "too")
    with (
        pytest.raises(exceptions.ServiceBusError, match="entity with auto-forwarding enabled"),
        client.get_subscription_receiver(topic, "onward"),
    ):
        pass


def test_settings_are_kept_and_subscriptions_go_with_their_topic(admin):
    name = unique()
    for_topic = {
        "default_message_time_to_live": timedelta(hours=2),
        "max_size_in_megabytes": 2048,
        "requires_duplicate_detection": True,
        "duplicate_detection_history_time_window": timedelta(minutes=3),
        "enable_partitioning": True,
        "support_ordering": False,
        "user_metadata": "<a>",
        "max_message_size_in_kilobytes": 2000,
    }
    for_subscription = {
        "lock_duration": timedelta(seconds=12),
        "requires_session": True,
        "dead_lettering_on_message_expiration": True,
        "dead_lettering_on_filter_evaluation_exceptions": False,
        "max_delivery_count": 4,
        "auto_delete_on_idle": timedelta(hours=1),
    }
    admin.create_topic(name, **for_topic)
    admin.create_subscription(name, "Billing", **for_subscription)
    admin.update_topic(admin.get_topic(name.upper()), status="SendDisabled")
    topic, [subscription] = admin.get_topic(name), admin.list_subscriptions(name)
    assert {field: topic[field] for field in for_topic} == for_topic
    assert {field: subscription[field] for field in for_subscription} == for_subscription
    assert (topic.status, subscription.name) == ("SendDisabled", "Billing")
    assert name in [each.name for each in admin.list_topics()]
    assert not [each for each in admin.list_queues() if name in each.name]
    for attempt, complaint in [
        (lambda: admin.update_topic(topic, enable_partitioning=False), "cannot be changed"),
        (lambda: admin.update_topic(topic, status="ReceiveDisabled"), "cannot have the Status"),
        (lambda: admin.update_subscription(name, subscription, status="SendDisabled"), "Status"),
    ]:
        with pytest.raises(HttpResponseError, match=complaint):
            attempt()
    for attempt in (
        lambda: admin.create_queue(name),
        lambda: admin.create_subscription(name, "BILLING"),
    ):
        with pytest.raises(ResourceExistsError):
            attempt()
    admin.delete_topic(name)
    admin.create_topic(name)
    with pytest.raises(ResourceNotFoundError):
        admin.get_subscription(name, "Billing")


def test_rules_are_read_back_with_their_text_and_types(admin, topic):
    admin.create_subscription(topic, "s")
    values = {"text": "7", "n": 7, "long": 2**40, "real": 1.5, "flag": True}
    values |= {"at": datetime(2020, 1, 2, tzinfo=UTC), "span": timedelta(minutes=2)}
    text = "  span <\n@Span "
    admin.create_rule(topic, "s", "sql", filter=SqlRuleFilter(text, {"@span": values["span"]}))
    admin.create_rule(topic, "s", "typed", filter=CorrelationRuleFilter(to="x", properties=values))
    admin.create_rule(topic, "s", "zero", filter=FalseRuleFilter())
    default, sql, typed, zero = admin.list_rules(topic, "s")
    assert (default.name, type(default.filter), default.action) == (
        "$Default",
        TrueRuleFilter,
        None,
    )
    assert (sql.filter.sql_expression, sql.filter.parameters) == (text, {"@span": values["span"]})
    assert (typed.filter.to, typed.filter.properties, type(zero.filter)) == (
        "x",
        values,
        FalseRuleFilter,
    )
    with pytest.raises(HttpResponseError, match="line=2, column=4"):
        admin.update_rule(topic, "s", sql, filter=SqlRuleFilter("n = 1 AND\nn = = 2"))
    with pytest.raises(HttpResponseError, match="not a rule name"):
        admin.create_rule(topic, "s", "a*b")
    with pytest.raises(ResourceExistsError):
        admin.create_rule(topic, "s", "SQL")
    admin.delete_rule(topic, "s", "sql")
    with pytest.raises(ResourceNotFoundError):
        admin.get_rule(topic, "s", "sql")


def test_an_action_keeps_the_width_of_an_integer(admin, topic, raw):
    admin.create_subscription(topic, "s")
    admin.delete_rule(topic, "s", "$Default")
    action = SqlRuleAction("SET n = n + 1; SET via = sys.ViaPartitionKey")
    admin.create_rule(
        topic, "s", "r", filter=CorrelationRuleFilter(properties={"n": 1}), action=action
    )
    sent = AmqpMessage(
        annotations={t.Symbol("x-opt-via-partition-key"): "v"},
        application_properties={"n": t.Short(1)},
        body=[b"x"],
    )
    raw.send(raw.sender(topic), encode_message(sent))
    found = first(raw, f"{topic}/Subscriptions/s").application_properties
    assert (found["n"], type(found["n"]), found["via"]) == (2, t.Short, "v")


def test_a_scheduled_message_waits_in_the_topic(server, admin, topic, raw):
    due = t.Timestamp(server.context.engine.now() + 60_000)
    later = AmqpMessage(annotations={t.Symbol("x-opt-scheduled-enqueue-time"): due}, body=[b"x"])
    scheduled = [{"message": encode_message(later)}] * 2
    numbers = raw.manage(topic, "schedule-message", messages=scheduled)["sequence-numbers"].items
    raw.manage(topic, "cancel-scheduled-message", sequence_numbers=numbers[:1])
    admin.create_subscription(topic, "s")
    assert admin.get_topic_runtime_properties(topic).scheduled_message_count == 1
    assert counts(admin, topic) == (0, 0)
    server.clock.advance(61)
    eventually(lambda: admin.get_topic_runtime_properties(topic).scheduled_message_count == 0)
    assert counts(admin, topic) == (1, 0)


def test_a_session_subscription_dead_letters_a_message_without_one(admin, topic, raw):
    admin.create_subscription(topic, "s", requires_session=True)
    sender = raw.sender(topic)
    raw.send(sender, message(b"with", group_id="g"))
    raw.send(sender, message(b"without"))
    [(_, held)] = raw.drain(raw.receiver(f"{topic}/subscriptions/S", session="g"))
    dead = first(raw, f"{topic}/Subscriptions/s/$DeadLetterQueue")
    assert (held.body, dead.body) == ([b"with"], [b"without"])
    assert dead.application_properties["DeadLetterReason"] == "Session id is null."


def test_links_of_the_wrong_kind_are_refused(server, admin, topic, raw):
    target = new_queue(server)
    admin.create_subscription(
        topic, "s", forward_to=target, forward_dead_lettered_messages_to=target
    )
    path, forwarding = (
        f"{topic}/Subscriptions/s",
        "not-allowed: Cannot create a message receiver on",
    )
    peek = {"from_sequence_number": 0, "message_count": 1}
    for attempt, complaint in [
        (lambda: raw.receiver(topic), "not-allowed"),
        (lambda: raw.sender(path), "not-allowed: a subscription cannot be sent to"),
        (
            lambda: raw.manage(path, "schedule-message", messages=[{"message": message()}]),
            "not-allowed",
        ),
        (lambda: raw.sender(f"topic:{topic}"), "not-found"),
        (lambda: raw.receiver(path), forwarding),
        (lambda: raw.receiver(f"{path}/$DeadLetterQueue"), forwarding),
        (lambda: raw.manage(path, "peek-message", **peek), forwarding),
    ]:
        with pytest.raises(Refused, match=complaint):
            attempt()


def test_rules_over_amqp_need_only_listen_and_take_dotnets_nulls(keyed):
    topic = unique("team")
    with admin_of(keyed, TEAM) as team:
        team.create_topic(topic)
        team.create_subscription(topic, "s")
    path = f"{topic}/Subscriptions/s"
    fields = {"label": "paid", "to": None, "properties": {"n": t.Int(1)}}
    rule = {"correlation-filter": fields, "sql-rule-action": None, "rule-name": "r"}
    with RawClient(keyed.port) as raw:
        raw.put_token(sas(SENDER))
        with pytest.raises(Refused, match="unauthorized-access"):
            raw.manage(path, "add-rule", rule_name="r", rule_description=rule)
        raw.put_token(sas(LISTENER))
        raw.manage(path, "add-rule", rule_name="r", rule_description=rule)
        for operation, name, given, complaint in [
            ("add-rule", "R", rule, "entity-already-exists"),
            ("add-rule", "x", {"sql-filter": {"expression": "="}}, "argument-error: There was an"),
            ("add-rule", "x", {"sql-filter": {"expression": "n = @n"}}, "argument-error.*@n"),
            ("remove-rule", "x", None, "amqp:not-found"),
        ]:
            with pytest.raises(Refused, match=complaint):
                raw.manage(path, operation, rule_name=name, rule_description=given)
        [listed] = raw.manage(path, "enumerate-rules", skip=1, top=t.Int(2**31 - 1))["rules"]
        assert raw.manage(path, "enumerate-rules", skip=2, top=1) == {"rules": []}
    described = listed["rule-description"]
    found, action, name, _ = described.value
    assert (described.descriptor, action, name) == (
        0x13700000004,
        t.Described(0x13700000005, []),
        "r",
    )
    assert found == t.Described(0x1370000009, [*[None] * 4, "paid", *[None] * 3, {"n": 1}])
    with admin_of(keyed, LISTENER) as listener, pytest.raises(HttpResponseError) as caught:
        listener.delete_rule(topic, "s", "r")
    assert caught.value.status_code == 401


def test_forwarding_needs_a_target_that_exists_and_the_right_to_manage_it(keyed):
    topic = unique("team")
    with admin_of(keyed, TEAM) as team:
        team.create_topic(topic)
        for target, status in [("team-missing", 400), (new_queue(keyed), 401)]:
            with pytest.raises(HttpResponseError) as caught:
                team.create_subscription(topic, "s", forward_to=target)
            assert caught.value.status_code == status
        assert list(team.list_subscriptions(topic)) == []


def test_a_loop_through_a_topic_ends_after_four_hops(admin, topic, raw):
    admin.create_subscription(topic, "s")
    assert admin.create_subscription(topic, "loop", forward_to=topic).forward_to.endswith(topic)
    raw.send(raw.sender(topic), message())
    eventually(lambda: counts(admin, topic, "loop") == (0, 1))
    assert counts(admin, topic) == (5, 0)


def test_a_queue_forwards_to_a_topic_in_order_and_dead_letters_name_their_source(
    server, admin, topic, raw
):
    source, graveyard = admin.create_queue(unique(), forward_to=topic).name, new_queue(server)
    admin.create_subscription(topic, "s")
    admin.create_subscription(
        topic, "d", requires_session=True, forward_dead_lettered_messages_to=graveyard
    )
    sender, bodies = raw.sender(source), [b"1", b"2", b"3"]
    for body in bodies:
        raw.send(sender, message(body))
    eventually(lambda: summary(server, graveyard).active == 3)
    copies = raw.drain(raw.receiver(f"{topic}/Subscriptions/s"))
    assert [copy.body[0] for _, copy in copies] == bodies
    annotations = first(raw, graveyard).annotations
    assert annotations[t.Symbol("x-opt-deadletter-source")] == f"{topic}/Subscriptions/d"


def test_forwarding_keeps_a_subscription_from_being_idle(server, admin, topic, raw):
    target, idle = new_queue(server, sessions=True), {"auto_delete_on_idle": "PT5M"}
    admin.create_subscription(topic, "busy", requires_session=True, forward_to=target, **idle)
    admin.create_subscription(topic, "unread", **idle)
    sender = raw.sender(topic)
    for count in (1, 2, 3):
        raw.send(sender, message(group_id="g"))
        eventually(lambda count=count: summary(server, target).active == count)
        server.clock.advance(200)
        server.run(server.context.engine.maintain())
    assert [each.name for each in admin.list_subscriptions(topic)] == ["busy"]


def test_copies_wait_while_the_target_is_disabled_or_gone(server, admin, topic, raw):
    target = admin.create_queue(unique())
    admin.create_subscription(topic, "s", forward_to=target.name)
    admin.update_queue(target, status="SendDisabled")
    sender = raw.sender(topic)
    raw.send(sender, message())
    assert (counts(admin, topic), summary(server, target.name).active) == ((1, 0), 0)
    admin.delete_queue(target.name)
    raw.send(sender, message())
    assert counts(admin, topic) == (2, 0)
    admin.create_queue(target.name)
    eventually(lambda: summary(server, target.name).active == 2)
