"""Driving the broker's SNS front end with boto3."""

import functools
import json

from tests.support.sqs_frontend import KEYS, SqsQueue, sqs_client, unique


def sns_client(url, key=KEYS["admin"], region="us-east-1"):
    return sqs_client(url, key, region, "sns")


def redrive_policy(queue):
    return json.dumps({"deadLetterTargetArn": queue.arn})


class SnsTopic:
    """One topic. Any boto3 method can be called on it without `TopicArn`."""

    def __init__(self, sns, sqs, arn):
        self.sns = sns
        self.sqs = sqs
        self.arn = arn
        self.name = arn.rpartition(":")[2]

    @classmethod
    def create(cls, sns, sqs, *, fifo=False, prefix="t", **attributes):
        name = unique(prefix) + (".fifo" if fifo else "")
        if fifo:
            attributes["FifoTopic"] = "true"
        return cls(sns, sqs, sns.create_topic(Name=name, Attributes=attributes)["TopicArn"])

    def __getattr__(self, method):
        return functools.partial(getattr(self.sns, method), TopicArn=self.arn)

    def attributes(self):
        return self.get_topic_attributes()["Attributes"]

    def set(self, name, value):
        self.set_topic_attributes(AttributeName=name, AttributeValue=value)

    def send(self, message="hello", group=None, **fields):
        if group is not None:
            fields["MessageGroupId"] = group
        return self.publish(Message=message, **fields)

    def feed(self, queue_arn, **attributes):
        reply = self.subscribe(Protocol="sqs", Endpoint=queue_arn, Attributes=attributes)
        return SnsSubscription(self.sns, reply["SubscriptionArn"])

    def queue(self, *, raw=False, fifo=False, **attributes):
        """A new queue that is subscribed with these attributes, and has the `subscription`."""
        queue = SqsQueue.create(self.sqs, fifo=fifo)
        if raw:
            attributes["RawMessageDelivery"] = "true"
        queue.subscription = self.feed(queue.arn, **attributes)
        return queue


class SnsSubscription:
    def __init__(self, sns, arn):
        self.sns = sns
        self.arn = arn

    def attributes(self):
        return self.sns.get_subscription_attributes(SubscriptionArn=self.arn)["Attributes"]

    def set(self, name, value):
        self.sns.set_subscription_attributes(
            SubscriptionArn=self.arn, AttributeName=name, AttributeValue=value
        )

    def end(self):
        self.sns.unsubscribe(SubscriptionArn=self.arn)


def notifications(queue):
    return [json.loads(body) for body in queue.bodies()]
