"""Other clients. Whole programs are given nothing but the variables that `qrt env` prints."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kombu
import pytest

from tests.support.services import missing
from tests.support.sns_frontend import sns_client
from tests.support.sqs_frontend import KEYS, SqsQueue, eventually, sqs_client, unique

NODE_TESTS = Path(__file__).parents[3] / "node"


def environment_for(server, home):
    fixed = {"PATH": os.environ["PATH"], "HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}
    url = server.url if server.context.access.open else server.url_for(KEYS["admin"])
    command = [sys.executable, "-m", "queue_runtime_broker.cli", "env", "--json", "--url", url]
    variables = json.loads(subprocess.check_output(command, cwd=home, env=fixed))
    assert variables["AWS_ENDPOINT_URL_SQS"] == server.url
    return fixed | variables


@pytest.mark.parametrize("which", ["open_server", "keyed_server"])
def test_the_javascript_sdk(request, which, tmp_path):
    if not (shutil.which("node") and (NODE_TESTS / "node_modules/@aws-sdk/client-sqs").is_dir()):
        missing("Node.js, and `npm install` in tests/node")
    environment = environment_for(request.getfixturevalue(which), tmp_path)
    done = subprocess.run(
        ["node", "sqs.mjs"], cwd=NODE_TESTS, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def test_a_celery_worker_runs_and_retries_tasks(keyed_server, tmp_path):
    name = unique("celery")
    environment = environment_for(keyed_server, tmp_path) | {"TASK_QUEUE": name}
    place = {"cwd": Path(__file__).parent, "env": environment}
    results = [tmp_path / f"result-{n}" for n in range(5)]
    calls = [f"add.delay({n}, 10, {str(path)!r})" for n, path in enumerate(results)]
    script = ";".join(["from celery_app import add", *calls])
    subprocess.run([sys.executable, "-c", script], check=True, **place)
    queue = SqsQueue(sqs_client(keyed_server.url), name)
    assert queue.counts() == (5, 0, 0)

    command = [sys.executable, "-m", "celery", "-A", "celery_app", "worker", "--concurrency=1"]
    with subprocess.Popen(command, **place) as worker:
        try:
            eventually(lambda: worker.poll() is not None or queue.counts() == (0, 0, 0), 150)
        finally:
            worker.terminate()
    assert [path.read_text() for path in results] == [
        f"{n + 10} after {int(n == 0)} retries" for n in range(5)
    ]


def test_kombu_fans_out_through_sns(keyed_server):
    # The URL holds the endpoint and the credentials, so that kombu searches for neither.
    url = keyed_server.url_for(KEYS["admin"]).replace("http", "sqs", 1)
    options = {"region": "us-east-1", "is_secure": False, "supports_fanout": True}
    exchange = kombu.Exchange(unique("news"), type="fanout")
    queues, received = [kombu.Queue(unique("reader"), exchange) for _ in range(2)], []
    with (
        kombu.Connection(url, transport_options=options | {"wait_time_seconds": 0}) as connection,
        connection.Consumer(queues, on_message=received.append),
    ):
        connection.Producer(exchange=exchange).publish({"headline": "é"})
        while len(received) < len(queues):
            connection.drain_events(timeout=60)
        for message in received:
            message.ack()
    assert [message.payload for message in received] == [{"headline": "é"}] * 2
    sns, sqs = sns_client(keyed_server.url), sqs_client(keyed_server.url)
    arn = sns.create_topic(Name=exchange.name)["TopicArn"]
    assert len(sns.list_subscriptions_by_topic(TopicArn=arn)["Subscriptions"]) == 2
    assert [SqsQueue(sqs, queue.name).counts() for queue in queues] == [(0, 0, 0)] * 2
