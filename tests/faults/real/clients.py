"""Blocking clients on the three protocols. All share the same queues, and note what they see."""

import itertools
import time
from collections import Counter
from contextlib import contextmanager

import boto3
import botocore.exceptions
from azure.servicebus import NEXT_AVAILABLE_SESSION, ServiceBusClient, ServiceBusMessage
from botocore.config import Config

import queue_runtime as qr
from tests.faults.history import (
    ABANDON,
    COMPLETE,
    OK,
    REFUSED,
    RELEASE,
    UNKNOWN,
    Call,
    Delivery,
    Lock,
    Send,
    Transaction,
)

KEY = "testing:testing"
"""Every client signs with this one."""
LOCK_SECONDS = 4
_CLOCK_ERROR = 0.5
"""How far a node's idea of the database's clock may be from this machine's."""

_numbers = itertools.count()


class Client:
    """Make one for each thread. While `careless`, it also abandons messages."""

    queues = sources = ("plain", "unique", "ordered")
    """Those that it sends to, and those that it receives from."""
    with_sessions = ("ordered",)
    batches = (1, 1, 3)

    def __init__(self, door, history, chance):
        self.history = history
        self.chance = chance
        self.careless = True
        self.done = Counter()
        self.progress_times = []
        self.connect(door)

    def step(self, *, sending):
        queue = self.chance.choice(self.queues if sending else self.sources)
        try:
            (self.produce if sending else self.consume)(queue)
        except Exception as error:
            if not self.excuses(error):
                self.history.surprises.append(f"{type(self).__name__} was told {error!r}")

    def produce(self, queue):
        sends = self.compose(call := self.history.begin(), queue)
        self.send(queue, sends)
        self.history.finish(call)
        self.count("sent", len(sends))

    def count(self, what, number):
        self.done[what] += number
        if number:
            self.progress_times.append(time.time())

    def compose(self, call, queue):
        sends = []
        session = None
        if queue in self.with_sessions:
            session = f"s{int(call.start / 5) % 1000}-{self.chance.randrange(2)}"
        for number in itertools.islice(_numbers, self.chance.choice(self.batches)):
            message_id = f"id{number // 2}" if queue == "unique" else f"m{number}"
            sends.append(Send(call, queue, f"m{number}", message_id, session))
        self.history.sends += sends
        return sends

    @contextmanager
    def receiving(self, queue):
        call = self.history.begin()
        try:
            yield call
        finally:
            # Any of these clients can lose a reply: to a retry, or to a closed link.
            if call.outcome != OK or self.retries:
                self.history.unheard[queue].append(Call(call.start))

    def note(self, deliveries):
        self.history.deliveries += deliveries
        self.count("received", len(deliveries))
        return deliveries

    def ending(self, delivery):
        action = ABANDON if self.careless and self.chance.random() < 0.15 else COMPLETE
        delivery.endings.append((action, call := self.history.begin()))
        return action, call

    def finish_if_in_time(self, call, delivery):
        """For protocols that do not report a settlement which came too late."""
        in_time = time.time() < delivery.until - _CLOCK_ERROR
        self.history.finish(call, OK if in_time else UNKNOWN)

    def close(self):
        self.client.close()


def native_url(door):
    return door.url.replace("://", f"://{KEY}@")


def _times(locked_until):
    return {
        "granted_by": locked_until.timestamp() - LOCK_SECONDS,
        "until": locked_until.timestamp(),
    }


def _message(send):
    return qr.Message(send.body, message_id=send.message_id, session_id=send.session)


class Native(Client):
    retries = True

    def connect(self, door):
        self.client = qr.sync.connect(native_url(door), timeout=3, circuit_breaker=False)

    def excuses(self, error):
        return isinstance(error, qr.TransientError | qr.LockLost)

    def send(self, queue, sends):
        results = self.client.queue(queue).send_batch(map(_message, sends))
        for send, result in zip(sends, results, strict=True):
            send.duplicate = result.duplicate

    def consume(self, queue):
        if queue != "ordered":
            self._work(self.client.queue(queue), queue, None, [])
            return
        call = self.history.begin()
        if session := self.client.queue(queue).accept_session(wait=0.2):
            facts = {"queue": queue, "subject": session.session_id, **_times(session.locked_until)}
            held = [Lock(call=self.history.finish(call), **facts)]
            self.history.session_locks += held
            try:
                for _ in range(3):
                    if not self._work(session, queue, held[0], held):
                        break
            finally:
                for lock in held:
                    # A settlement that a restore has undone leaves its message for the close.
                    if not any(map(self.history.stands, lock.successes(COMPLETE, ABANDON))):
                        lock.endings.append((RELEASE, self.history.begin()))
                session.close()

    def _work(self, receiver, queue, holder, held):
        with self.receiving(queue) as call:
            messages = receiver.receive(5, wait=0 if holder else 0.2)
            self.history.finish(call)
        deliveries = self.note([self._delivery(call, queue, one, holder) for one in messages])
        held += deliveries
        for message, delivery in zip(messages, deliveries, strict=True):
            action, call = self.ending(delivery)
            try:
                self._settle(receiver, message, delivery, action, call)
            except qr.LockLost:
                # An earlier attempt may have worked, and a restore have undone it since.
                if all(rewind.before(call) for rewind in self.history.rewinds):
                    self.history.finish(call, REFUSED)
                raise
            self.history.finish(call)
        return messages

    def _settle(self, receiver, message, delivery, action, call):
        getattr(receiver, action)(message)

    def _delivery(self, call, queue, message, holder):
        return Delivery(
            call=call,
            queue=queue,
            subject=message.text,
            count=message.delivery_count,
            session=message.session_id,
            sequence=message.sequence_number,
            holder=holder,
            **_times(message.locked_until),
        )


class Transacting(Native):
    """Sends to two queues at once. While `careless`, it also sends with some settlements."""

    batches = (1,)

    def produce(self, queue):
        call = self.history.begin()
        with self._transaction(call, (queue, self.chance.choice(self.queues))):
            pass

    def _settle(self, receiver, message, delivery, action, call):
        if not self.careless or self.chance.random() < 0.5:
            super()._settle(receiver, message, delivery, action, call)
            return
        completed = [delivery] if action == COMPLETE else []
        with self._transaction(call, [self.chance.choice(self.queues)], completed) as transaction:
            getattr(transaction, action)(receiver, message)

    @contextmanager
    def _transaction(self, call, queues, completed=()):
        sends = [send for queue in queues for send in self.compose(call, queue)]
        self.history.transactions.append(Transaction(call, sends, list(completed)))
        with self.client.transaction() as transaction:
            for send in sends:
                transaction.send(send.queue, _message(send))
            yield transaction
        self.history.finish(call)
        for send, result in zip(sends, transaction.results, strict=True):
            send.duplicate = result.duplicate
        self.count("transactions", 1)


def aws_client(service, url, read_timeout=3):
    return boto3.session.Session().client(
        service,
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id="testing",
        aws_secret_access_key="testing",
        config=Config(retries={"total_max_attempts": 1}, read_timeout=read_timeout),
    )


class Boto3(Client):
    queues = ("plain", "ordered")  # On a standard queue SQS has no way to name a duplicate.
    batches = (1,)  # An SQS batch is not all or nothing.
    retries = False

    def connect(self, door):
        self.client = aws_client("sqs", door.url)

    def excuses(self, error):
        if isinstance(error, botocore.exceptions.ClientError):
            status, text = error.response["ResponseMetadata"]["HTTPStatusCode"], str(error)
            excused = "Throttl", "ReceiptHandle", "disk is too full"
            return status > 500 or any(words in text for words in excused)
        return isinstance(
            error, botocore.exceptions.HTTPClientError | botocore.exceptions.ConnectionError
        )

    def _url(self, queue):
        return f"{queue}.fifo" if queue in self.with_sessions else queue

    def send(self, queue, sends):
        (send,) = sends
        fifo = {"MessageGroupId": send.session, "MessageDeduplicationId": send.body}
        self.client.send_message(
            QueueUrl=self._url(queue), MessageBody=send.body, **(fifo if send.session else {})
        )

    def consume(self, queue):
        with self.receiving(queue) as call:
            messages = self.client.receive_message(
                QueueUrl=self._url(queue), MaxNumberOfMessages=4, AttributeNames=["All"]
            ).get("Messages", [])
            self.history.finish(call)
        deliveries = self.note([self._delivery(call, queue, one) for one in messages])
        for message, delivery in zip(messages, deliveries, strict=True):
            action, call = self.ending(delivery)
            receipt = {"QueueUrl": self._url(queue), "ReceiptHandle": message["ReceiptHandle"]}
            if action == COMPLETE:
                self.client.delete_message(**receipt)
            else:
                self.client.change_message_visibility(**receipt, VisibilityTimeout=0)
            self.finish_if_in_time(call, delivery)

    def _subject(self, queue, body):
        return body

    def _delivery(self, call, queue, message):
        return Delivery(
            call=call,
            queue=queue,
            subject=self._subject(queue, message["Body"]),
            count=int(message["Attributes"]["ApproximateReceiveCount"]),
            session=message["Attributes"].get("MessageGroupId"),
            holder=call,
            granted_by=call.end + _CLOCK_ERROR,
            until=call.start + LOCK_SECONDS - _CLOCK_ERROR,
        )


class Azure(Client):
    retries = True

    def connect(self, door):
        self.client = ServiceBusClient.from_connection_string(
            f"Endpoint=sb://localhost:{door.port};SharedAccessKeyName=testing;"
            "SharedAccessKey=testing;UseDevelopmentEmulator=true",
            retry_total=0,
        )

    def excuses(self, error):
        """The SDK turns a broken connection into errors of many kinds, its own slips included."""
        return True

    def produce(self, queue):
        with self.client.get_queue_sender(queue) as self._sender:
            for _ in range(5):
                super().produce(queue)

    def send(self, queue, sends):
        messages = [
            ServiceBusMessage(s.body, message_id=s.message_id, session_id=s.session) for s in sends
        ]
        self._sender.send_messages(messages, timeout=3)

    def consume(self, queue):
        session = NEXT_AVAILABLE_SESSION if queue == "ordered" else None
        with (
            self.receiving(queue) as call,
            self.client.get_queue_receiver(queue, session_id=session, max_wait_time=1) as receiver,
        ):
            messages = receiver.receive_messages(4, max_wait_time=0.5)
            self.history.finish(call)
            deliveries = self.note([self._delivery(call, queue, m, receiver) for m in messages])
            for delivery in deliveries if session else ():
                # A session ends with its connection, which the SDK may not notice.
                delivery.endings.append((RELEASE, Call(call.start)))
            for message, delivery in zip(messages, deliveries, strict=True):
                self._settle(receiver, message, delivery)

    def _settle(self, receiver, message, delivery):
        action, call = self.ending(delivery)
        getattr(receiver, f"{action}_message")(message)
        if action == COMPLETE and delivery.session is None:
            # The SDK need not wait for the outcome, so look.
            peeked = receiver.peek_messages(1, sequence_number=delivery.sequence, timeout=3)
            if delivery.sequence not in [one.sequence_number for one in peeked]:
                self.finish_if_in_time(call, delivery)

    def _delivery(self, call, queue, message, receiver):
        return Delivery(
            call=call,
            queue=queue,
            subject=str(message),
            count=message.delivery_count + 1,
            session=message.session_id,
            sequence=message.sequence_number,
            holder=call,
            **_times((receiver.session or message).locked_until_utc),
        )
