"""A subscription's rules as they were given, kept in its queue's tags.

SNS holds only the policy that they translate to. The tags are named for that policy, so they count
only while it is in force: a change that stops half-way, or one made in AWS's console, never leaves
rules on show that SNS does not apply.
"""

import base64
import json
import textwrap
import zlib
from collections.abc import Mapping, Sequence

import msgspec

from queue_runtime._model.filters import translation
from queue_runtime._model.rule_documents import RuleDocument
from queue_runtime._model.topics import DEFAULT_RULE_NAME, PolicyFilter, Rule
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs.names import digest
from queue_runtime.errors import InvalidArgument, QueueExists, Unsupported

PREFIX = "queue-runtime-rules-"
_TAG_LENGTH = 256
_MOST_TAGS = 16
_MOST_BYTES = 1024 * 1024
_NAMES = translation.AttributeNames(envelope.ATTRIBUTE_NAME, envelope.ATTRIBUTE)


def policy_for(rules: Sequence[Rule]) -> PolicyFilter | None:
    if len({rule.name.lower() for rule in rules}) < len(rules):
        raise QueueExists("two of the subscription's rules have the same name")
    return translation.policy_for(rules, _NAMES)


def tags_for(rules: Sequence[Rule], policy: PolicyFilter | None) -> dict[str, str]:
    if list(rules) == _implied_by(policy):
        return {}
    data = zlib.compress(msgspec.json.encode(list(map(RuleDocument.of, rules))), 9)
    # A tag's value may hold only a few signs, which include those of Base64.
    parts = textwrap.wrap(base64.b64encode(data).decode(), _TAG_LENGTH)
    if len(parts) > _MOST_TAGS:
        raise Unsupported(
            f"on SNS, a subscription's rules can take {_MOST_TAGS * _TAG_LENGTH * 3 // 4:,} bytes "
            "when compressed: shorten them, or give one PolicyFilter"
        )
    return {_key(policy, number): part for number, part in enumerate(parts)}


def rules_in(tags: Mapping[str, str], policy: PolicyFilter | None) -> list[Rule]:
    parts = [tags.get(_key(policy, number), "") for number in range(_MOST_TAGS)]
    try:
        # The stream marks its own end, so parts that are left from longer rules do no harm.
        data = zlib.decompressobj().decompress(b"".join(map(base64.b64decode, parts)), _MOST_BYTES)
        return [each.rule() for each in msgspec.json.decode(data, type=list[RuleDocument])]
    except (ValueError, zlib.error, msgspec.DecodeError, InvalidArgument):
        return _implied_by(policy)


def _implied_by(policy: PolicyFilter | None) -> list[Rule]:
    return [Rule(DEFAULT_RULE_NAME, policy or True)]


def _key(policy: PolicyFilter | None, number: int) -> str:
    meaning = policy and (policy.scope, json.dumps(json.loads(policy.policy), sort_keys=True))
    return f"{PREFIX}{digest(meaning)[:12]}-{number}"
