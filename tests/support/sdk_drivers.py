"""The same few calls on the queue `jobs` through each SDK, with retries off.

`receive` waits for one message, and returns its body and id. `complete` settles the latest.
"""

import json
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import boto3
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from botocore.config import Config


class Boto3:
    protocol = "sqs"

    def __init__(self, server):
        config = Config(retries={"total_max_attempts": 1})
        self.sqs = boto3.client("sqs", **server.boto3_options, config=config)
        self.queue = {"QueueUrl": self.sqs.get_queue_url(QueueName="jobs")["QueueUrl"]}

    def send(self, body, delay=0):
        self.sqs.send_message(**self.queue, MessageBody=body, DelaySeconds=delay)

    def receive(self):
        (self.last,) = self.sqs.receive_message(**self.queue, WaitTimeSeconds=20)["Messages"]
        return self.last["Body"], self.last["MessageId"]

    def complete(self):
        self.sqs.delete_message(**self.queue, ReceiptHandle=self.last["ReceiptHandle"])

    def close(self):
        self.sqs.close()


class Azure:
    protocol = "servicebus"

    def __init__(self, server):
        self.stack = ExitStack()
        client = ServiceBusClient.from_connection_string(server.connection_string, retry_total=0)
        self.client = self.stack.enter_context(client)
        self.sender = client.get_queue_sender("jobs")
        self.receiver = client.get_queue_receiver("jobs")

    def send(self, body, delay=0):
        due = datetime.now(UTC) + timedelta(seconds=delay) if delay else None
        self.sender.send_messages(ServiceBusMessage(body, scheduled_enqueue_time_utc=due))

    def receive(self):
        (self.last,) = self.receiver.receive_messages(1, max_wait_time=20)
        return str(self.last), self.last.message_id

    def complete(self):
        self.receiver.complete_message(self.last)

    def close(self):
        self.stack.close()


class Node:
    """`process` runs tests/node/remote_control.mjs."""

    def __init__(self, process, protocol):
        self.process = process
        self.protocol = protocol

    def _call(self, *words):
        print(json.dumps([self.protocol, *words]), file=self.process.stdin, flush=True)
        outcome = json.loads(self.process.stdout.readline())
        if "error" in outcome:
            raise RuntimeError(outcome["error"])
        return outcome["result"]

    def send(self, body, delay=0):
        self._call("send", body, delay)

    def receive(self):
        return tuple(self._call("receive"))

    def complete(self):
        self._call("complete")

    def close(self):
        self._call("close")
