"""moto's server, in a process of its own."""

import atexit
import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import boto3
from botocore.config import Config

# moto checks that a message is visible and then hides it, with no lock, so two of its threads can
# hand out the same one. Here its SQS actions take turns, and a long poll gives up its turn to wait.
# moto's FIFO topics drop no duplicates, so here they remember ids, as SNS does.
# The server ends with its parent: the read returns when the pipe closes.
_SERVE = """
import logging, sys, threading
from moto.server import ThreadedMotoServer
from moto.sns.models import Topic
from moto.sqs.models import Queue
from moto.sqs.responses import SQSResponse

turn = threading.Condition()
call_action = SQSResponse.call_action

def call_action_in_turn(response):
    with turn:
        turn.notify_all()
        return call_action(response)

def publish_once(topic, *arguments, deduplication_id=None, publish=Topic.publish, **options):
    seen = vars(topic).setdefault("seen", {})
    if deduplication_id is None or deduplication_id not in seen:
        seen[deduplication_id] = publish(
            topic, *arguments, deduplication_id=deduplication_id, **options
        )
    return seen[deduplication_id]

Topic.publish = publish_once
SQSResponse.call_action = call_action_in_turn
Queue.wait_for_messages = lambda queue, timeout: turn.wait(0.05)
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""

CREDENTIALS_FILE = Path(__file__).with_name("aws_credentials")
"""Holds the profile that `sqs_url` names."""

_session = functools.cache(boto3.Session)


@contextlib.contextmanager
def moto_server():
    """Yields the endpoint's URL."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _SERVE], **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@functools.cache
def shared_moto():
    """The endpoint of one server for all of this process's tests, so use unique names."""
    running = contextlib.ExitStack()
    atexit.register(running.close)
    return running.enter_context(moto_server())


def sqs_url(endpoint, profile="testing"):
    """What `connect` takes, for moto or for the broker's SQS front end."""
    return f"sqs://us-east-1?endpoint={endpoint}" + (f"&profile={profile}" if profile else "")


def bare_client(endpoint, service="sqs", **config):
    return _session().client(
        service,
        endpoint_url=endpoint,
        region_name="us-east-1",
        aws_access_key_id="testing",
        aws_secret_access_key="testing",
        config=Config(retries={"total_max_attempts": 1}, **config),
    )
