"""The statements of an access policy, as every service's AddPermission writes them."""

import re
from typing import Any

import msgspec

MAX_DEPTH = 32


def parsed_policy(text: str) -> dict[str, Any] | None:
    """None unless it is a JSON object that is shallow enough to be read again from any call."""
    try:
        policy = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None
    level: list[Any] = [policy]
    for _ in range(MAX_DEPTH):
        level = [child for value in level for child in _children(value)]
    return None if level else policy


def _children(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def are_accounts(ids: list[str]) -> bool:
    return bool(ids) and all(re.fullmatch("[0-9]{12}", each) for each in ids)


def statement(label: str, accounts: list[str], actions: list[str], arn: str) -> dict[str, Any]:
    partition = arn.split(":")[1]
    principals = [f"arn:{partition}:iam::{account}:root" for account in accounts]
    return {
        "Sid": label,
        "Effect": "Allow",
        "Principal": {"AWS": _one_or_many(principals)},
        "Action": _one_or_many(actions),
        "Resource": arn,
    }


def _one_or_many(values: list[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else values


def is_labelled(statement: object, label: str) -> bool:
    return isinstance(statement, dict) and statement.get("Sid") == label


def statements_of(policy: dict[str, Any]) -> list[Any]:
    statements = policy.get("Statement", [])
    return statements if isinstance(statements, list) else [statements]
