"""AddPermission and RemovePermission, which edit a topic's `Policy`. It is not enforced."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.aws import policies
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sns import errors, shapes
from queue_runtime_broker.frontends.sns import topic_attributes as attributes
from queue_runtime_broker.frontends.sns.request import SnsRequest, Topic

_LABEL = re.compile(r"[A-Za-z0-9_-]{1,100}")
_ACTIONS = {*attributes.POLICY_ACTIONS, "Receive", "*"}


async def add_permission(request: SnsRequest, params: shapes.AddPermission) -> None:
    topic = await request.topic_at(params.topic_arn, Right.MANAGE)
    if not _LABEL.fullmatch(params.label):
        raise errors.invalid("Label")
    if not policies.are_accounts(params.account_ids):
        raise errors.invalid("AWSAccountId")
    if not params.action_name or not _ACTIONS.issuperset(params.action_name):
        raise errors.invalid("Policy statement action out of service scope!")
    actions = [f"SNS:{action}" for action in params.action_name]
    statement = policies.statement(params.label, params.account_ids, actions, topic.arn)

    def add(statements: list[Any]) -> list[Any]:
        if any(policies.is_labelled(other, params.label) for other in statements):
            raise errors.invalid("Statement already exists")
        return [*statements, statement]

    await _edit(request, topic, add)


async def remove_permission(request: SnsRequest, params: shapes.RemovePermission) -> None:
    def remove(statements: list[Any]) -> list[Any]:
        return [each for each in statements if not policies.is_labelled(each, params.label)]

    await _edit(request, await request.topic_at(params.topic_arn, Right.MANAGE), remove)


async def _edit(request: SnsRequest, topic: Topic, edit: Callable[[list[Any]], list[Any]]) -> None:
    def change(settings: Settings) -> Settings:
        current = attributes.configured(settings, topic.arn, topic.fifo)["Policy"]
        policy = attributes.document("Policy", current)
        policy["Statement"] = edit(policies.statements_of(policy))
        return attributes.applied(settings, {"Policy": msgspec.json.encode(policy).decode()})

    await request.update(topic, change)
