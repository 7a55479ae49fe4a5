"""On a standard queue, a message group is a tenant."""

import gzip
from pathlib import Path

from tests.support.server import ServerThread
from tests.support.sqs_frontend import SqsQueue, sqs_client

RELEASED = Path(__file__).parents[3] / "fixtures" / "v1" / "broker.sqlite.gz"


def send_a_backlog_and_one_more(queue):
    entries = [{"Id": str(n), "MessageBody": "noisy", "MessageGroupId": "a"} for n in range(10)]
    queue.send_message_batch(Entries=entries)
    queue.send("quiet", "b")


def test_one_tenants_backlog_does_not_delay_another(standard):
    send_a_backlog_and_one_more(standard)
    assert standard.bodies(3) == ["noisy", "quiet", "noisy"]


def test_a_level_1_database_serves_the_oldest_message_first(tmp_path):
    (tmp_path / "old.db").write_bytes(gzip.decompress(RELEASED.read_bytes()))
    with ServerThread(database=f"sqlite:///{tmp_path}/old.db") as server:
        queue = SqsQueue.create(sqs_client(server.url))
        send_a_backlog_and_one_more(queue)
        assert queue.bodies() + queue.bodies() == ["noisy"] * 10 + ["quiet"]
