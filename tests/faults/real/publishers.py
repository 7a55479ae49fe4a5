"""An SNS publisher on a FIFO topic, and the receiver of the two SQS queues that it feeds."""

import json
from contextlib import closing
from dataclasses import replace

from tests.faults.history import Rules, Selection
from tests.faults.real.clients import Boto3, aws_client

_TOPIC = "events"
_EVERYTHING, _FILTERED = SUBSCRIBED = "everything", "filtered"
"""The first gets every message, wrapped. The second gets some colours, raw."""
_TOPIC_ARN = f"arn:aws:sns:us-east-1:000000000000:{_TOPIC}.fifo"
_COLOURS = "red", "green", "blue"


def create_topic(url, history):
    colours = _COLOURS[:2]
    filtered = {"RawMessageDelivery": "true", "FilterPolicy": _policy(colours)}
    with closing(aws_client("sns", url, read_timeout=60)) as sns:
        sns.create_topic(Name=f"{_TOPIC}.fifo", Attributes={"FifoTopic": "true"})
        _subscribe(sns, _EVERYTHING, {})
        _subscribe(sns, _FILTERED, filtered)
    history.rules[_TOPIC] = Rules(ordered=True, is_topic=True)
    history.rules[_EVERYTHING] = replace(history.rules[_EVERYTHING], fed_by=_TOPIC)
    history.selections[_FILTERED] = [Selection.from_the_start(colours)]


def _subscribe(sns, queue, attributes):
    endpoint = f"arn:aws:sqs:us-east-1:000000000000:{queue}.fifo"
    reply = sns.subscribe(
        TopicArn=_TOPIC_ARN, Protocol="sqs", Endpoint=endpoint, Attributes=attributes
    )
    return reply["SubscriptionArn"]


def _policy(colours):
    return json.dumps({"colour": colours})


class Sns(Boto3):
    """As a sender, it also changes the filter policy now and then."""

    queues, sources = (_TOPIC,), SUBSCRIBED
    with_sessions = (_TOPIC, *SUBSCRIBED)
    batches = (1, 1, 3)

    def connect(self, door):
        super().connect(door)
        self.sns = aws_client("sns", door.url)

    def produce(self, queue):
        if self.chance.random() < 0.1:
            self._change_policy()
        super().produce(queue)

    def _change_policy(self):
        arn = _subscribe(self.sns, _FILTERED, {})
        colours = self.chance.sample(_COLOURS, self.chance.choice((1, 2)))
        self.history.selections[_FILTERED].append(Selection(call := self.history.begin(), colours))
        self.sns.set_subscription_attributes(
            SubscriptionArn=arn, AttributeName="FilterPolicy", AttributeValue=_policy(colours)
        )
        self.history.finish(call)
        self.done["policy changes"] += 1

    def send(self, queue, sends):
        for send in sends:
            send.colour = self.chance.choice(_COLOURS)
        if len(sends) == 1:
            self.sns.publish(TopicArn=_TOPIC_ARN, **_fields(sends[0]))
        else:
            entries = [{"Id": send.body, **_fields(send)} for send in sends]
            self.sns.publish_batch(TopicArn=_TOPIC_ARN, PublishBatchRequestEntries=entries)

    def _subject(self, queue, body):
        published = json.loads(body)["Message"] if queue == _EVERYTHING else body
        return self.history.subject(published, queue)

    def close(self):
        super().close()
        self.sns.close()


def _fields(send):
    return {
        "Message": send.body,
        "MessageGroupId": send.session,
        "MessageDeduplicationId": send.body,
        "MessageAttributes": {"colour": {"DataType": "String", "StringValue": send.colour}},
    }
