import http.client
import json
from datetime import timedelta

import msgspec
import pytest
from azure.core.exceptions import HttpResponseError, ResourceExistsError, ResourceNotFoundError

from queue_runtime.errors import InvalidArgument, QueueExists
from queue_runtime_broker.frontends.servicebus import atom, durations
from queue_runtime_broker.server.config import load_config
from tests.support.amqp import Refused, message, sas
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import (
    ADMIN,
    SENDER,
    TEAM,
    admin_of,
    eventually,
    new_queue,
    summary,
    unique,
)


@pytest.fixture(scope="module")
def admin(server):
    with admin_of(server) as client:
        yield client


def request(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.host, server.port, timeout=60)
    try:
        connection.request(
            method, f"{path}{'&' if '?' in path else '?'}api-version=2021-05", body, headers
        )
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def entry(fields):
    description = f'<QueueDescription xmlns="{atom.CONNECT}">{fields}</QueueDescription>'
    return f'<entry xmlns="{atom.ATOM}"><content>{description}</content></entry>'


def test_every_setting_is_kept_and_can_be_changed(server, admin):
    name, target = f"a/.{unique()}", new_queue(server)
    given = {
        "lock_duration": timedelta(seconds=12.5),
        "max_size_in_megabytes": 2048,
        "requires_duplicate_detection": True,
        "requires_session": True,
        "default_message_time_to_live": timedelta(days=2, minutes=1),
        "dead_lettering_on_message_expiration": True,
        "duplicate_detection_history_time_window": timedelta(minutes=3),
        "max_delivery_count": 4,
        "enable_batched_operations": False,
        "user_metadata": " <a>&amp;é ",
        "auto_delete_on_idle": timedelta(hours=1),
        "enable_partitioning": True,
        "enable_express": True,
        "max_message_size_in_kilobytes": 2000,
    }
    admin.create_queue(name, forward_dead_lettered_messages_to=target.upper(), **given)
    queue = admin.get_queue(name.upper())
    assert {field: queue[field] for field in given} == given
    assert queue.forward_dead_lettered_messages_to.endswith(f":{server.port}/{target}")
    before = summary(server, name).settings
    assert (before.lock_ms, before.max_bytes, before.duplicate_window_ms) == (
        12_500,
        2**31,
        180_000,
    )

    admin.update_queue(queue, max_delivery_count=5, forward_dead_lettered_messages_to=None)
    after = summary(server, name).settings
    assert (after.max_delivery_count, after.forward_dead_letters_to) == (5, None)
    with pytest.raises(HttpResponseError, match="RequiresSession cannot be changed"):
        admin.update_queue(queue, requires_session=False)
    with pytest.raises(ResourceExistsError):
        admin.create_queue(name.upper())
    admin.delete_queue(name)
    for attempt in (admin.get_queue, admin.delete_queue, lambda _: admin.update_queue(queue)):
        with pytest.raises(ResourceNotFoundError):
            attempt(name)


def test_an_update_leaves_alone_what_azure_cannot_express(server, admin):
    others = {"lock_ms": 3_600_000, "max_delivery_count": None, "max_message_bytes": 1000}
    name = new_queue(server, **others, protocol_data={"other": b"x"})
    admin.update_queue(admin.get_queue(name), user_metadata="changed")
    settings = summary(server, name).settings
    assert {field: getattr(settings, field) for field in others} == others
    assert (settings.max_bytes, settings.protocol_data["other"]) == (None, b"x")


def test_a_listing_shows_only_what_dotnet_accepts_and_an_update_keeps_the_rest(server, admin):
    def durations_of(queue):
        return [
            queue.lock_duration.total_seconds(),
            queue.default_message_time_to_live.total_seconds(),
            queue.auto_delete_on_idle.total_seconds(),
            queue.duplicate_detection_history_time_window.total_seconds(),
        ]

    short = {"lock_ms": 0, "ttl_ms": 10, "auto_delete_ms": 200_000, "duplicate_window_ms": 5_000}
    name = new_queue(server, **short)
    listed = {queue.name: queue for queue in admin.list_queues()}
    assert durations_of(listed[name]) == [1, 1, 300, 20]
    admin.update_queue(listed[name], user_metadata="changed")
    settings = summary(server, name).settings
    assert {field: getattr(settings, field) for field in short} == short
    admin.update_queue(listed[name], lock_duration="PT2S")
    assert summary(server, name).settings.lock_ms == 2_000


def test_a_name_reaches_its_fifo_queue_and_no_new_queue_takes_it(server, admin):
    name = unique()
    admin.create_queue(f"{name}.fifo", requires_session=True)
    assert admin.get_queue(name).requires_session
    with pytest.raises(ResourceExistsError, match=r"\.fifo"):
        admin.create_queue(name, requires_session=True)
    with pytest.raises(ResourceExistsError, match=r"\.fifo"):
        admin.create_queue(name)


def test_a_repeated_delete_spares_the_fifo_queue_of_the_same_name(admin):
    name = unique()
    admin.create_queue(name)
    admin.create_queue(f"{name}.fifo", requires_session=True)
    admin.delete_queue(name)
    with pytest.raises(ResourceNotFoundError):
        admin.delete_queue(name)
    assert admin.get_queue(f"{name}.fifo").requires_session


def test_forwarding_disabling_and_idle_deletion_take_effect(server, admin, raw):
    source, target = unique(), unique()
    admin.create_queue(target)
    queue = admin.create_queue(source, forward_to=target, auto_delete_on_idle="PT5M")
    sender = raw.sender(source)
    raw.send(sender, message())
    eventually(lambda: admin.get_queue_runtime_properties(target).active_message_count == 1)
    admin.update_queue(queue, status="SendDisabled")
    with pytest.raises(Refused, match="entity-disabled"):
        raw.send(sender, message())
    server.clock.advance(600)
    server.run(server.context.engine.maintain())
    with pytest.raises(ResourceNotFoundError):
        admin.get_queue(source)


def test_a_key_lists_and_manages_only_its_queues(keyed):
    other = new_queue(keyed)
    with admin_of(keyed, TEAM) as team, admin_of(keyed, SENDER) as sender:
        names = [team.create_queue(f"team-page-{n}").name for n in range(5)]
        listed = [queue.name for queue in team.list_queues(max_page_size=2)]
        assert [name for name in listed if "page" in name] == names
        assert other not in listed
        for attempt in (
            lambda: team.get_queue(other),
            lambda: team.create_queue("elsewhere"),
            lambda: team.create_queue("team-leak", forward_to=other),
            lambda: sender.delete_queue(other),
            lambda: list(sender.list_queues()),
        ):
            with pytest.raises(HttpResponseError) as caught:
                attempt()
            assert caught.value.status_code == 401
    assert request(keyed, "DELETE", f"/{other}")[0] == 401
    assert request(keyed, "DELETE", f"/{other}", Authorization=sas(ADMIN, "sb://h/x"))[0] == 401


@pytest.mark.parametrize(
    ("setting", "header"),
    [
        ("ForwardTo", "ServiceBusSupplementaryAuthorization"),
        ("ForwardDeadLetteredMessagesTo", "ServiceBusDlqSupplementaryAuthorization"),
    ],
)
def test_a_token_for_one_queue_needs_a_second_token_to_forward(keyed, setting, header):
    source, target = unique(), new_queue(keyed)
    body, own = entry(f"<{setting}>{target}</{setting}>"), sas(ADMIN, f"sb://h/{source}")
    for second, status in [
        ({}, 401),
        ({header: own}, 401),
        ({header: sas(TEAM)}, 401),
        ({header: sas(ADMIN, f"h:1/{target}")}, 201),
    ]:
        assert request(keyed, "PUT", f"/{source}", body, Authorization=own, **second)[0] == status


def test_the_standard_tiers_message_size_can_be_enforced():
    config = {"servicebus": {"enforce_standard_tier": True}}
    with ServerThread(config=config) as server, admin_of(server) as admin:
        for create in (admin.create_queue, admin.create_topic):
            with pytest.raises(HttpResponseError, match="at most 256 on the Standard tier"):
                create("large", max_message_size_in_kilobytes=257)
        admin.create_topic("large", max_message_size_in_kilobytes=256)
        older = admin.get_queue(new_queue(server, max_message_bytes=2**20))
        admin.update_queue(older, max_delivery_count=2)
        assert admin.get_queue(older.name).max_message_size_in_kilobytes == 1024


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ('<!DOCTYPE e [<!ENTITY a "b">]>' + entry("<UserMetadata>&a;</UserMetadata>"), "entities"),
        ("<entry>", "well-formed"),
        ('<?xml version="1.0" encoding="nonsense"?><a/>', "well-formed"),
        ("<a>" * 9_000 + "</a>" * 9_000, "QueueDescription"),
        (entry("<Colour>red</Colour>"), "'Colour' is not a queue setting"),
        (entry("<RequiresSession>maybe</RequiresSession>"), "RequiresSession is not valid"),
        (entry("<Status>Deleting</Status>"), "Status is not valid"),
        (entry("<LockDuration>60</LockDuration>"), "ISO 8601"),
        (entry("<LockDuration>PT6M</LockDuration>"), "at most PT5M"),
        (entry("<AutoDeleteOnIdle>PT1M</AutoDeleteOnIdle>"), "at least PT5M"),
        (entry("<MaxDeliveryCount>0</MaxDeliveryCount>"), "from 1 to"),
        (entry("<ForwardTo>nowhere</ForwardTo>"), "not a queue"),
        (entry(f"<UserMetadata>{'&#x1F600;' * 513}</UserMetadata>"), "1,024 characters"),
        (entry(" " * 70_000), "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_description_is_refused_with_its_cause(server, body, complaint):
    status, text = request(server, "PUT", "/refused", body)
    assert (status in (400, 403), complaint in text) == (True, True), text
    assert server.run(server.context.engine.find_queue("refused")) is None


@pytest.mark.parametrize("path", ["/%00%3Cb%3E", "/$Resources/queues?$top=-1", "/"])
def test_a_bad_url_gets_well_formed_xml(server, path):
    method = "GET" if "?" in path else "PUT"
    status, text = request(server, method, path, entry(""))
    assert (status, atom.fromstring(text).findtext("Code")) == (400, "400")


@pytest.mark.parametrize(
    "text", ["PT0S", "PT0.001S", "PT59.999S", "P1D", "P400DT1H2M3.5S", durations.NEVER]
)
def test_durations_survive_a_round_trip(text):
    assert durations.format_iso(durations.parse("it", text)) == text


def emulator_config(tmp_path, queues):
    namespace = {"Name": "sbemulatorns", "Queues": queues, "Topics": [{"Name": "topic.1"}]}
    document = {"UserConfig": {"Namespaces": [namespace], "Logging": {"Type": "File"}}}
    (tmp_path / "Config.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return load_config(tmp_path / "Config.json", {}).servicebus


def test_the_emulators_config_declares_queues(tmp_path):
    properties = {"LockDuration": "PT20S", "ForwardTo": "", "ForwardDeadLetteredMessagesTo": "last"}
    queues = [{"Name": "queue.1", "Properties": properties}, {"name": "last"}]
    section = emulator_config(tmp_path, queues)
    assert list(section.topics) == ["topic.1"]
    declared = {name: msgspec.to_builtins(queue) for name, queue in section.queues.items()}
    database = f"sqlite:///{tmp_path / 'queues.db'}"
    for lock_ms in (20_000, 40_000):
        declared["queue.1"]["lock_duration"] = durations.format_iso(lock_ms)
        with ServerThread(database=database, config={"servicebus": {"queues": declared}}) as server:
            settings = summary(server, "queue.1").settings
        assert (settings.lock_ms, settings.forward_dead_letters_to) == (lock_ms, "last")


def test_a_declared_session_queue_may_not_hide_its_fifo_namesake():
    declared = {name: {"requires_session": True} for name in ("orders.fifo", "orders")}
    with (
        pytest.raises(QueueExists, match=r"'orders\.fifo'.*exists, as queue 'orders'"),
        ServerThread(config={"servicebus": {"queues": declared}}),
    ):
        pass


@pytest.mark.parametrize(
    ("queues", "complaint"),
    [
        ([{"Name": "a", "Properties": {"LockDurration": "PT1M"}}], "LockDurration"),
        ([{"Name": "a"}, {"Name": "A"}], "Name of its own"),
        ({"Name": "a"}, "Queues must be an array"),
    ],
)
def test_a_bad_emulator_config_is_refused(tmp_path, queues, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        emulator_config(tmp_path, queues)
