"""The three tables that declare queues, and the emulator's Config.json."""

import json

import msgspec
import pytest

import queue_runtime as qr
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.servicebus.durations import NEVER
from queue_runtime_broker.server.config import load_config
from tests.support.server import ServerThread


def every_table(duration):
    return {
        "queues": {"native": {"lock_duration": duration}},
        "sqs": {"queues": {"aws": {"visibility_timeout": duration}}},
        "servicebus": {"queues": {"azure": {"lock_duration": duration}}},
    }


def started_with(config, **options):
    with ServerThread(config=config, **options) as server, qr.sync.connect(server.url) as client:
        return {queue.name: queue for queue in client.list_queues()}


@pytest.mark.parametrize("duration", [90, 90.0, "90", "90s", "1.5m", "1m30s", "PT1M30S"])
def test_every_table_takes_every_spelling_of_a_duration(duration):
    queues = started_with(every_table(duration))
    locks = {name: queue.lock_duration for name, queue in queues.items()}
    assert locks == {"native": 90, "aws": 90, "azure": 90}


@pytest.mark.parametrize("never", ["none", NEVER])
def test_both_spellings_of_never_turn_a_ttl_off(never):
    azure = {"queues": {"azure": {"default_message_time_to_live": never}}}
    queues = started_with({"queues": {"native": {"ttl": never}}, "servicebus": azure})
    assert [queue.ttl for queue in queues.values()] == [None, None]


@pytest.mark.parametrize("table", ["queues", "sqs", "servicebus"])
@pytest.mark.parametrize("duration", ["soon", True, -1, float("nan")])
def test_a_bad_duration_is_refused_with_its_setting(table, duration):
    with pytest.raises(InvalidArgument, match=r"lock_duration|visibility_timeout"):
        load_config(None, {}, **{table: every_table(duration)[table]})


def test_sqs_refuses_part_of_a_second_rather_than_round_it():
    with pytest.raises(InvalidArgument, match="whole number of seconds"):
        load_config(None, {}, sqs=every_table("1500ms")["sqs"])


@pytest.fixture
def emulator(tmp_path):
    def read(text):
        (tmp_path / "Config.json").write_text(text)
        section = load_config(tmp_path / "Config.json", {}).servicebus
        return {"servicebus": msgspec.to_builtins(section)}

    return read


def namespace(**members):
    return json.dumps({"UserConfig": {"Namespaces": [{"Name": "sbemulatorns", **members}]}})


def queue_with(**properties):
    return namespace(Queues=[{"Name": "q", "Properties": properties}])


def test_comments_and_trailing_commas_are_allowed(emulator):
    config = emulator("""// Local development
    {"$schema": "schema.json", "UserConfig": {"Namespaces": [{"Queues": [
        /* first */ {"Name": "q", "Properties": {"UserMetadata": "a // b /* c */ ,}",},},
    ],},],},} // end""")
    assert config["servicebus"]["queues"]["q"]["user_metadata"] == "a // b /* c */ ,}"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (namespace(Entities=[]), "'Entities' is not a key of a namespace.*Queues"),
        (namespace(Queue=[]), "did you mean 'Queues'"),
        (namespace(Queues=[{"Name": "q", "MaxDeliveryCount": 5}]), "belongs in a queue's Prop"),
        (namespace(Queues=[], queues=[{"Name": "q"}]), "Queues is given twice"),
        ('{"UserConfig": {"Namespaces": [{}], "Queues": []}}', "belongs in a namespace"),
        ('{"UserConfig": {"Namespaces": [{}]}, "Queues": []}', "belongs in a namespace"),
        ('{"UserConfig": {"Namespaces": [{"Queues": [{}], "Queues": []}]}}', "given twice"),
        ('{\n"UserConfig": {\n"Namespaces" []}}', "not valid JSON at line 3"),
        ("", "empty"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[-30:],
)
def test_nothing_in_the_file_is_ignored_in_silence(emulator, text, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        emulator(text)


def test_a_new_queue_takes_the_emulators_defaults_and_keeps_them(emulator, tmp_path):
    config = emulator(queue_with(RequiresDuplicateDetection=True))
    for _ in range(2):
        queue = started_with(config, database=f"sqlite:///{tmp_path}/queues.db")["q"]
        assert (queue.max_delivery_count, queue.duplicate_window, queue.ttl) == (3, 20, 3600)


def test_a_queue_that_exists_is_given_no_default_ttl(emulator, tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    started_with({"servicebus": {"queues": {"q": {}}}}, database=database)
    queue = started_with(emulator(queue_with(MaxDeliveryCount=7)), database=database)["q"]
    assert (queue.max_delivery_count, queue.ttl) == (7, None)


def test_the_emulators_shortest_duplicate_window_is_valid(emulator):
    text = queue_with(RequiresDuplicateDetection=True, DuplicateDetectionHistoryTimeWindow="PT5S")
    assert started_with(emulator(text))["q"].duplicate_window == 5
