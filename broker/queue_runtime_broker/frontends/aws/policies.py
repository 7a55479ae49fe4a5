"""The statements of an access policy, as every service's AddPermission writes them."""

import re
from typing import Any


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
