"""Fuzz rules with atheris, which is not among the project's dependencies:

    pip install atheris
    python -m tests.fuzz.rules -max_total_time=600 -timeout=5 -rss_limit_mb=1024

An input's first byte picks the target. test_rules_targets.py runs the targets without atheris.
"""

import contextlib
import itertools
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

if __name__ == "__main__":
    import atheris

    _importing = atheris.instrument_imports(include=["queue_runtime_broker"])
else:
    _importing = contextlib.nullcontext()

with _importing:
    from queue_runtime._model import properties
    from queue_runtime.errors import InvalidArgument
    from queue_runtime_broker.core.filters.router import Facts, Router
    from queue_runtime_broker.core.filters.rules import (
        PolicyFilter,
        Rule,
        SqlAction,
        SqlFilter,
        check_rule,
    )

TIME = datetime(9999, 12, 31, tzinfo=UTC)
VALUES = ["text", 2**63 - 1, 1.5, True, None, UUID(int=1), TIME, b"\xff", float("nan"), "10.0.0.1"]
SYSTEM = {"Label": "label", "TimeToLive": timedelta(days=2), "EnqueuedTimeUtc": TIME}


def route(router, facts):
    numbers = itertools.count()
    return router.route(facts, lambda: UUID(int=next(numbers)))


def without_index(rules):
    router = Router(rules)
    router._index = SimpleNamespace(candidates=lambda _: range(len(router._rules)))
    return router


def exercise(rule, body=b""):
    """A rule is refused, or it routes without raising, as it would without the index."""
    try:
        check_rule(rule)
    except InvalidArgument as error:
        assert str(error).isprintable()
        return
    indexed, plain = Router([("s", rule)]), without_index([("s", rule)])
    for shift in range(0, len(VALUES), 3):
        given = dict(zip("abcdefghij", VALUES[shift:], strict=False))
        facts = Facts(given, body, SYSTEM)
        copies = route(indexed, facts)
        assert repr(copies) == repr(route(plain, facts))
        for copy in copies:
            properties.checked_relayed(copy.properties or {})


def sql_filter(data):
    exercise(Rule("r", filter=SqlFilter(data.decode(errors="surrogateescape"))))


def sql_action(data):
    exercise(Rule("r", action=SqlAction(data.decode(errors="surrogateescape"))))


def policy(data):
    text, _, body = data.partition(b"\n")
    for scope in ("MessageAttributes", "MessageBody"):
        exercise(Rule("r", filter=PolicyFilter(text.decode(errors="surrogateescape"), scope)), body)


TARGETS = [sql_filter, sql_action, policy]


def run_one(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


def seeds():
    return [
        b"\0a = 'text' AND (b % 2 - -c / 1.5E3 >= 0 OR NOT [e] IS NULL) AND EXISTS(user.d)",
        b"\0b IN (1, 2.5, NULL) AND p('a' + c) NOT LIKE '%e_!%%' ESCAPE '!' OR f <> newid()",
        b'\0g + sys.TimeToLive > sys.EnqueuedTimeUtc OR "a" LIKE sys.Label OR d = TRUE',
        b"\1SET a = b * 2; SET b = '7'; SET sys.TimeToLive = '1.02:00:00.5'; REMOVE c;",
        b"\1SET x = g - g; SET g = '2020-01-01'; SET sys.To = h + 'x'; SET c = -i; SET f = a",
        b'\2{"a":["text",1,null,{"wildcard":"t*x*"},{"cidr":"10.0.0.0/8"}],"z":[{"exists":false}]}',
        b'\2{"$or":[{"a":{"b":[{"numeric":[">",1,"<=",3]}]}},{"c":[{"anything-but":{"prefix":"x"}},'
        b'{"anything-but":[1]},{"equals-ignore-case":"Y"}]}]}\n{"a":[{"b":[[2]]}],"a.b":1,"c":"y"}',
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(seeds()):
            Path(corpus, f"seed-{index}").write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], run_one)
        atheris.Fuzz()
