"""ElasticMQ's configuration file as the server's."""

import json

import pytest

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.server.config import load_config
from tests.support.moto import bare_client
from tests.support.server import ServerThread

USUAL = """include classpath("application.conf")

node-address { protocol = http, host = "*", port = 9324, context-path = "" }
rest-sqs { enabled = true, bind-port = 9424, bind-hostname = "0.0.0.0", sqs-limits = strict }
rest-stats { enabled = true, bind-port = 9325 }
generate-node-address = false

queues {
  jobs {
    defaultVisibilityTimeout = 2 minutes  // Resizing is slow.
    delay = 5 seconds
    receiveMessageWait = 1500
    deadLettersQueue { name = "jobs-dead", maxReceiveCount = 3 }
    contentBasedDeduplication = false
    tags { team = media, "cost.centre" = 007 }
  },
  jobs-dead { }
  orders {
    fifo = true
    content-based-deduplication = on
    message-retention-period = 2 days
    maximum-message-size = 64 KiB
    dead-letters-queue { name = orders-dead, max-receive-count = 5 }
  }
  orders-dead { fifo = true }
  "audit.fifo" { fifo = true }
}

aws { region = us-west-2, accountId = 000000000042 }
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "custom.conf").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "custom.conf", {})


def test_boto3_sees_the_queues_as_the_file_has_them(tmp_path, caplog):
    settings = load(tmp_path, USUAL)
    assert (settings.host, settings.port, settings.database) == ("127.0.0.1", 9424, "memory://")
    assert caplog.messages == []
    with ServerThread(config={"sqs": settings.sqs}) as server:
        sqs = bare_client(server.url)
        urls = {url.rpartition("/")[2]: url for url in sqs.list_queues()["QueueUrls"]}
        jobs, orders = (
            sqs.get_queue_attributes(QueueUrl=urls[name], AttributeNames=["All"])["Attributes"]
            for name in ("jobs", "orders.fifo")
        )
        tags = sqs.list_queue_tags(QueueUrl=urls["jobs"])["Tags"]
    assert sorted(urls) == ["audit.fifo", "jobs", "jobs-dead", "orders-dead.fifo", "orders.fifo"]
    assert (jobs["VisibilityTimeout"], jobs["DelaySeconds"]) == ("120", "5")
    assert jobs["ReceiveMessageWaitTimeSeconds"] == "1"
    assert json.loads(jobs["RedrivePolicy"]) == {
        "deadLetterTargetArn": "arn:aws:sqs:us-west-2:000000000042:jobs-dead",
        "maxReceiveCount": 3,
    }
    assert tags == {"team": "media", "cost.centre": "007"}
    assert orders["ContentBasedDeduplication"] == "true"
    assert (orders["MessageRetentionPeriod"], orders["MaximumMessageSize"]) == ("172800", "65536")
    assert "orders-dead.fifo" in orders["RedrivePolicy"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(tmp_path, encoding):
    assert load(tmp_path, USUAL.replace("\n", "\r\n"), encoding) == load(tmp_path, USUAL)


def test_includes_and_substitutions_are_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_DELAY", "7s")
    (tmp_path / "more.conf").write_text("queues.jobs.delay = ${JOB_DELAY}")
    assert load(tmp_path, 'include "more.conf"').sqs.queues["jobs"].delay_seconds == 7


@pytest.mark.parametrize("table", ["messages-storage", "queues-storage"])
def test_storage_keeps_the_data_in_the_data_folder(tmp_path, table):
    assert load(tmp_path, f"{table} {{ enabled = true }}").database_url.endswith("queues.db")


def test_an_unknown_key_gets_a_warning(tmp_path, caplog):
    load(tmp_path, "queue { a {} }\nqueues { b { visibilityTimeout = 5s } }")
    assert "'queue' is unknown" in caplog.text
    assert "'visibilityTimeout' is unknown" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("queues { a { copyTo = b } }", "queues.a: copyTo is not supported"),
        ("queues { a { move-to = b } }", "queues.a: move-to is not supported"),
        ("auto-create-queues { enabled = true }", "auto-create-queues is not supported"),
        ("node-address { context-path = sqs }", "context-path is not supported"),
        ("queues { a { delay = soon } }", "queues.a: .*delay"),
        ("queues { a.fifo { fifo = true } }", "quote a name that has a dot"),
        ("queues { a { deadLettersQueue { name = b } } }", "queues.a: .*maxReceiveCount"),
        ("queues {\n a {\n delay = [1,,] } }", "not valid HOCON at line 3"),
        ("queues { a { delay = ${NOT_SET_ANYWHERE} } }", "NOT_SET_ANYWHERE"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(InvalidArgument, match=f"custom.conf: .*{cause}"):
        load(tmp_path, text)


def test_toml_in_a_conf_file_is_still_toml(tmp_path):
    assert load(tmp_path, "port = 1234").port == 1234
    with pytest.raises(InvalidArgument, match="not valid TOML"):
        load(tmp_path, "[queues.orders]\nsessions = yes")
