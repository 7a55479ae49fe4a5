"""AddPermission and RemovePermission, which edit a queue's `Policy`. It is not enforced."""

import json
from typing import Any

from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.aws.queue_data import data_of
from queue_runtime_broker.frontends.aws import policies
from queue_runtime_broker.frontends.aws.errors import missing_parameter
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import batches, errors, shapes
from queue_runtime_broker.frontends.sqs import queue_attributes as attributes
from queue_runtime_broker.frontends.sqs.service import SqsRequest

_MAX_ACTIONS = 7
_SHAREABLE = frozenset(
    {
        "*",
        "ChangeMessageVisibility",
        "DeleteMessage",
        "GetQueueAttributes",
        "GetQueueUrl",
        "ListDeadLetterSourceQueues",
        "PurgeQueue",
        "ReceiveMessage",
        "SendMessage",
    }
)


async def add_permission(request: SqsRequest, params: shapes.AddPermission) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)
    arn = request.arn_prefix + queue.sqs_name
    statement = _statement(params, arn)

    def add(settings: Settings) -> Settings:
        policy, statements = _policy(settings)
        if any(policies.is_labelled(other, params.label) for other in statements):
            raise errors.invalid_value("Label", params.label, "Already exists.")
        policy = policy or {"Version": "2012-10-17", "Id": f"{arn}/SQSDefaultPolicy"}
        return _with_policy(settings, policy, [*statements, statement])

    await request.update(queue, add)


async def remove_permission(request: SqsRequest, params: shapes.RemovePermission) -> None:
    queue = await request.queue_at(params.queue_url, Right.MANAGE)

    def remove(settings: Settings) -> Settings:
        policy, statements = _policy(settings)
        kept = [
            statement
            for statement in statements
            if not policies.is_labelled(statement, params.label)
        ]
        if len(kept) == len(statements):
            raise errors.invalid_value(
                "Label", params.label, "can't find label on existing policy."
            )
        return _with_policy(settings, policy, kept)

    await request.update(queue, remove)


def _statement(params: shapes.AddPermission, arn: str) -> dict[str, Any]:
    actions, accounts = params.actions, params.account_ids or []
    if not batches.ENTRY_ID.fullmatch(params.label):
        reason = "Can only include alphanumeric characters, hyphens, or underscores. 1 to 80 long."
        raise errors.invalid_value("Label", params.label, reason)
    if not actions:
        raise missing_parameter("Actions")
    if len(actions) > _MAX_ACTIONS:
        found = f"{len(actions)} Actions were found"
        raise errors.over_limit(f"{found}, maximum allowed is {_MAX_ACTIONS}.")
    for action in actions:
        if action not in _SHAREABLE:
            reason = "Only the queue owner is allowed to invoke this action."
            raise errors.invalid_value("ActionName", f"SQS:{action}", reason)
    if not policies.are_accounts(accounts):
        raise errors.invalid_value("PrincipalId", f"[{', '.join(accounts)}]", "Unable to verify.")
    return policies.statement(params.label, accounts, [f"SQS:{a}" for a in actions], arn)


def _policy(settings: Settings) -> tuple[dict[str, Any], list[Any]]:
    policy = attributes.policy_document(data_of(settings).attributes.get("Policy", "{}"))
    return policy, policies.statements_of(policy)


def _with_policy(settings: Settings, policy: dict[str, Any], statements: list[Any]) -> Settings:
    text = json.dumps(policy | {"Statement": statements}, separators=(",", ":"))
    given = attributes.checked({"Policy": text if statements else ""}, settings.sessions)
    return attributes.applied(settings, given, None)
