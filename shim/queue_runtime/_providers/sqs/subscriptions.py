"""Subscriptions on SNS. Each has an SQS queue of its own, which gets its messages raw."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.topics import PolicyFilter, Rule, Subscription, subscription_path
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX
from queue_runtime._providers.sqs import layout, rule_tags
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.caching import describe_all
from queue_runtime._providers.sqs.catalog import Catalog, Extras
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime._providers.sqs.topic_catalog import Topic, name_in
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound, Unsupported


@dataclass(frozen=True, slots=True)
class Found:
    """A subscription as found on SNS."""

    name: str
    arn: str
    attributes: Mapping[str, str]
    queue: Queue | None
    """Its own queue. None if someone else made it."""

    @property
    def policy(self) -> PolicyFilter | None:
        text = self.attributes.get("FilterPolicy")
        if not (text and json.loads(text)):
            return None
        reads_body = self.attributes.get("FilterPolicyScope") == "MessageBody"
        return PolicyFilter(text, "MessageBody" if reads_body else "MessageAttributes")

    @property
    def rules(self) -> list[Rule]:
        return rule_tags.rules_in(self.queue.tags if self.queue else {}, self.policy)

    def described(self, topic: str) -> Subscription:
        rules = tuple(self.rules)
        if self.queue is None:
            return Subscription(self.name, name_in(self.attributes["Endpoint"]), None, rules)
        definition = replace(self.queue.definition, name=self.name)
        return Subscription(self.name, subscription_path(topic, self.name), definition, rules)


def is_local_queue(topic: Topic, listed: Mapping[str, str]) -> bool:
    """Whether a subscription delivers to a queue in its topic's region and account."""
    place = listed["Endpoint"].split(":")[3:5]
    is_confirmed = listed["SubscriptionArn"].startswith("arn:")
    return listed["Protocol"] == "sqs" and is_confirmed and place == topic.arn.split(":")[3:5]


class Subscriptions:
    def __init__(self, api: Api, catalog: Catalog, *, has_state: bool) -> None:
        self._api = api
        self._catalog = catalog
        self._has_state = has_state

    async def listed(self, topic: Topic) -> list[dict[str, str]]:
        """All that SNS lists, by any protocol."""
        action = "sns:list_subscriptions_by_topic"
        return await self._api.pages(action, "Subscriptions", TopicArn=topic.arn)

    async def all(self, topic: Topic) -> list[Found]:
        listed = {
            e["SubscriptionArn"]: e for e in await self.listed(topic) if is_local_queue(topic, e)
        }

        async def describe(arn: str) -> Found | None:
            queue = None
            with contextlib.suppress(QueueNotFound, InvalidArgument):
                queue = await self._catalog.get_if_allowed(name_in(listed[arn]["Endpoint"]))
            try:
                return await self._describe(topic, arn, queue)
            except QueueNotFound:
                return None  # SNS lists a subscription for a while after its removal.

        found = [each for each in await describe_all(describe, list(listed)) if each]
        return sorted(found, key=lambda each: each.name)

    async def get(self, topic: Topic, name: str) -> Found:
        if (found := await self._find(topic, name, await self.own_queue(topic, name))) is None:
            raise _no_such_subscription(name)
        return found

    async def own_queue(self, topic: Topic, name: str) -> Queue | None:
        with contextlib.suppress(QueueNotFound, InvalidArgument):
            queue = await self._catalog.get(subscription_path(topic.sns_name, name))
            if _own_name(topic, queue) == name:
                return queue
        return None

    async def create(
        self, topic: Topic, definition: QueueDefinition, rules: Sequence[Rule]
    ) -> None:
        """A repeat finishes what an interrupted call began, since subscribing comes last."""
        name, policy = definition.name, rule_tags.policy_for(rules)
        tags = rule_tags.tags_for(rules, policy)
        if definition.sessions and not topic.fifo:
            raise Unsupported(
                "on SNS, only a FIFO topic can have a subscription with sessions: "
                f"create one with duplicate_window=300, or with a name that ends in {FIFO_SUFFIX}"
            )
        if definition.duplicate_window is not None and not self._has_state:
            raise Unsupported(
                "on SNS, a subscription cannot drop duplicates: give its topic a duplicate_window"
            )
        path = subscription_path(topic.sns_name, name)
        owner = {layout.SUBSCRIPTION_TAG: f"{topic.sns_name}/{name}"}
        await self._catalog.create(replace(definition, name=path), Extras(tags=owner))
        queue = await self._catalog.get(path)
        if (existing := await self._find(topic, name, queue)) is not None:
            if {rule.name: rule for rule in existing.rules} != {rule.name: rule for rule in rules}:
                raise QueueExists(f"subscription {name!r} exists with other rules")
            return
        await self._replace_tags(queue, tags, None)
        dead_letters = await self._catalog.get(layout.name_in(queue.require_dead_letters()))
        await self.subscribe(topic, queue, policy, raw=True, dead_letters=dead_letters)

    async def subscribe(
        self,
        topic: Topic,
        queue: Queue,
        policy: PolicyFilter | None,
        *,
        raw: bool,
        dead_letters: Queue | None,
    ) -> None:
        """`dead_letters` gets the copies that SNS cannot deliver, which it would drop."""
        attributes = {"RawMessageDelivery": "true"} if raw else {}
        if policy is not None:
            attributes |= {"FilterPolicy": policy.policy, "FilterPolicyScope": policy.scope}
        if dead_letters is not None:
            await self._let_send(topic, dead_letters)
            target = {"deadLetterTargetArn": dead_letters.attributes["QueueArn"]}
            attributes["RedrivePolicy"] = json.dumps(target)
        await self._let_send(topic, queue)
        await self._api.call(
            "sns:subscribe",
            TopicArn=topic.arn,
            Protocol="sqs",
            Endpoint=queue.attributes["QueueArn"],
            Attributes=attributes,
        )

    async def unsubscribe(self, topic: Topic, name: str) -> Queue | None:
        """Return its own queue, which an interrupted call may have left behind."""
        queue = await self.own_queue(topic, name)
        if (found := await self._find(topic, name, queue)) is not None:
            await self._api.call("sns:unsubscribe", SubscriptionArn=found.arn)
        elif queue is None:
            raise _no_such_subscription(name)
        return queue

    async def change_rules(
        self, topic: Topic, name: str, change: Callable[[list[Rule]], Sequence[Rule]]
    ) -> None:
        found = await self.get(topic, name)
        rules = change(found.rules)
        policy = rule_tags.policy_for(rules)
        if found.queue is None:
            await self._set_policy(found, policy)
        else:
            await self._replace_tags(
                found.queue, rule_tags.tags_for(rules, policy), (found, policy)
            )

    async def _replace_tags(
        self, queue: Queue, tags: dict[str, str], between: tuple[Found, PolicyFilter | None] | None
    ) -> None:
        """The old rules' tags stay until the policy in `between` has replaced theirs."""
        call = self._catalog.tag_calls.call
        if tags:
            await call("tag_queue", QueueUrl=queue.url, Tags=tags)
        if between is not None:
            await self._set_policy(*between)
        if old := [key for key in queue.tags.keys() - tags if key.startswith(rule_tags.PREFIX)]:
            await call("untag_queue", QueueUrl=queue.url, TagKeys=old)

    async def _set_policy(self, found: Found, policy: PolicyFilter | None) -> None:
        changes = {"FilterPolicy": policy.policy if policy else "{}"}
        old = found.policy
        if policy is not None and old is not None and policy.scope != old.scope:
            # SNS sets one attribute at a time, and would lose messages between the two.
            raise Unsupported(
                "SNS cannot change a policy and its scope at once: "
                "first set a rule that matches every message"
            )
        if policy is not None and old is None:
            changes = {"FilterPolicyScope": policy.scope} | changes
        for name, value in changes.items():
            await self._api.call(
                "sns:set_subscription_attributes",
                SubscriptionArn=found.arn,
                AttributeName=name,
                AttributeValue=value,
            )

    async def _let_send(self, topic: Topic, queue: Queue) -> None:
        """Without this statement in the queue's policy, AWS drops the topic's messages."""
        statement = {
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": queue.attributes["QueueArn"],
            "Condition": {"ArnEquals": {"aws:SourceArn": topic.arn}},
        }
        await self._catalog.add_to_policy(queue, statement)

    async def _find(self, topic: Topic, name: str, queue: Queue | None) -> Found | None:
        """One that someone else made is named by the last part of its ARN."""
        for each in await self.listed(topic):
            arn, endpoint = each["SubscriptionArn"], each["Endpoint"]
            is_it = endpoint == queue.attributes["QueueArn"] if queue else name_in(arn) == name
            if is_it and is_local_queue(topic, each):
                with contextlib.suppress(QueueNotFound):
                    return await self._describe(topic, arn, queue)
        return None

    async def _describe(self, topic: Topic, arn: str, queue: Queue | None) -> Found:
        reply = await self._api.call("sns:get_subscription_attributes", SubscriptionArn=arn)
        name = queue and _own_name(topic, queue)
        return Found(name or name_in(arn), arn, reply["Attributes"], queue if name else None)


def _own_name(topic: Topic, queue: Queue) -> str | None:
    """The subscription's name, if this library made `queue` for one of `topic`."""
    owner, _, name = queue.tags.get(layout.SUBSCRIPTION_TAG, "").partition("/")
    return name if owner == topic.sns_name else None


def _no_such_subscription(name: str) -> QueueNotFound:
    return QueueNotFound(f"the topic has no subscription named {name[:300]!r}")
