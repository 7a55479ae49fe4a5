"""Azure's SQL filters and actions, a table for each part of the language."""

from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.filters.router import Facts, Router
from queue_runtime_broker.core.filters.rules import (
    Rule,
    SqlAction,
    SqlFilter,
    check_rule,
    values_of,
)

GUID = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
PROPERTIES = {
    "n": 27, "d": 1.5, "s": "Text", "digits": "27", "flag": True, "nil": None, "id": GUID,
    "t": NOON, "later": NOON + timedelta(hours=1), "lines": "a\nb", "a.b": 1, 'q]"': 1, "größe": 1,
    "Label": "mine", "p": 1, "long": "a" * 40_000,
}  # fmt: skip
SYSTEM = {"Label": "subject", "MessageId": "m", "TimeToLive": timedelta(hours=1)}
READABLE = """MessageId CorrelationId To ReplyTo Label SessionId ReplyToSessionId ContentType
    PartitionKey ViaPartitionKey SequenceNumber EnqueuedSequenceNumber DeliveryCount EnqueuedTimeUtc
    ScheduledEnqueueTimeUtc ExpiresAtUtc TimeToLive Size LockToken LockedUntilUtc DeadLetterSource
    State ForcePersistence"""


def copies(rule):
    check_rule(rule)
    return Router([("s", rule)]).route(Facts(PROPERTIES, b"", SYSTEM), uuid4)


def truth(text, parameters=None):
    """True, False, None for unknown, or the error's description."""
    for result, expression in ((True, text), (False, f"NOT ({text})")):
        for copy in copies(Rule("r", filter=SqlFilter(expression, values_of(parameters or {})))):
            return copy.error[1] if copy.error else result
    return None


def act(text):
    (copy,) = copies(Rule("r", action=SqlAction(text)))
    return copy


@pytest.mark.parametrize(
    "text",
    [
        "1=1", "1=1 OR 1=0 AND 1=0", "NOT 1=1 OR 1=1", "NOT NOT n = 27", "((n) + 1) * 2 = 56",
        "1 + 2 * 3 = 7", "10 - 2 - 3 = 5", "--n = 27", "n--1 = 28", "-+n = -27",
        "n <> 1 AND n != 1 AND n < 28 AND n <= 27 AND n > 26 AND n >= 27",
        "[a.b] = 1", '"a.b" = 1', '[q]]"] = 1', '"q]""" = 1', "GRÖßE = 1", "p = 1",
        "USER.N = 27 aNd SYS.label = 'subject'", "Label = 'mine'", "'it''s' LIKE 'it_s'",
        "1.5E3 = 1500", "9223372036854775807 > -9223372036854775808", "flag = TRUE",
        "property('N') = 27", "P('di' + 'gits') = '27'", "NEWID() <> newid()",
        "sys.DeliveryCount = 1", "sys.ScheduledEnqueueTimeUtc < t", "sys.To = NULL",
        "gone IS NULL", "nil IS NULL", "sys.To IS NULL", "n IS NOT NULL", "EXISTS(nil)",
        "EXISTS(sys.To)", "NULL = NULL", "NULL <> 'x'", "nil + 1 = NULL", "nil IN (1, NULL)",
        "gone = 1 OR 1=1", "1=1 OR s = 1", "n IN (27, 'x')", "n IN (gone, 27)", "n NOT IN (1, 2)",
        "n = 27.0", "9007199254740993 = 9007199254740992.0", "-7 / 2 = -3", "-7 % 2 = -1",
        "7 % -2 = 1", "-7.5 % 2 = -1.5", "1.0 / 0 > 1E308", "-1 / 0.0 < -1E308",
        "s + n = 'Text27'", "d + s + flag + nil = '1.5TextTrue'", "'' + 2.0 = '2'",
        f"id = '{str(GUID).upper()}'", f"'{{{GUID}}}' = id", "t < later",
        "later - t = sys.TimeToLive", "t + sys.TimeToLive = later",
        "s LIKE 'T%t'", "s LIKE '%e_t%'", "s NOT LIKE 'T_t'", "flag LIKE 'True'", "n LIKE '2_'",
        "'[a].*' LIKE '[a].*'", "'5%' LIKE '5!%' ESCAPE '!?'", "'a!' LIKE 'a!' ESCAPE ''",
        "'a' LIKE 'a!' ESCAPE '!'", "lines LIKE '%\n%'", "'27' LIKE digits",
    ],
)  # fmt: skip
def test_true(text):
    assert truth(text) is True


@pytest.mark.parametrize(
    "text",
    [
        "1=0", "s = 'text'", "s = 'Text '", "s LIKE 'text'", "s LIKE 'T.*'", "EXISTS(gone)",
        "n IS NULL", "nil LIKE '%'", "nil < 1", "nil >= nil", "gone = 1 AND 1=0", "1=0 AND s = 1",
        "lines LIKE '%'", "lines LIKE 'a_b'", "'5x' LIKE '5!%' ESCAPE '!'", "'a' LIKE 'a%a'",
        "0.0 / 0 = 0.0 / 0", "long LIKE '" + "%a" * 400 + "%b%'",
    ],
)  # fmt: skip
def test_false(text):
    assert truth(text) is False


@pytest.mark.parametrize(
    "text",
    [
        "gone = 1", "gone < 'x'", "gone = NULL", "gone + 1 = 2", "-gone = 1", "gone IN (1)",
        "n IN (1, gone)", "gone LIKE '%'", "s LIKE gone", "gone = 1 AND 1=1", "gone = 1 OR 1=0",
        "p('gone') = 1", '"Text" = s', "MessageId = 'm'",
    ],
)  # fmt: skip
def test_unknown(text):
    assert truth(text) is None


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("digits = 27", "Operator '==' cannot be applied to operands of type 'string' and 'long'"),
        ("s < 'z'", "'<'"), ("flag > FALSE", "'bool'"), ("flag = 1", "'bool' and 'long'"),
        ("id < id", "Guid"), ("id = 'x'", "cannot be converted"), ("t > '2020-01-01'", "DateTime"),
        ("s - 1 = 1", "'-'"), ("-s = 1", "'-'"), ("1/0 = 1", "by zero"), ("1 % 0 = 1", "by zero"),
        ("9223372036854775807 + 1 > 0", "overflow"), ("-9223372036854775808 / -1 > 0", "overflow"),
        ("gone = 1 AND s = 1", "'=='"), ("n IN ('x', 27)", "'=='"), ("s LIKE n", "a string"),
        ("p(n) = 1", "a string"), ("long + 'a' = ''", "32,768"), ("s LIKE long", "1,024"),
        ("long LIKE '%" + "a_" * 100 + "%'", "too long"),
    ],
)  # fmt: skip
def test_fails_on_a_message(text, description):
    assert description in truth(text)


@pytest.mark.parametrize("name", READABLE.split())
def test_system_property_is_readable(name):
    rule = Rule("r", filter=SqlFilter(f"sys.{name.upper()} = 'x'"))
    (copy,) = Router([("s", rule)]).route(Facts({}, b"", {name: "x"}), uuid4)
    assert copy.error is None


def test_parameters_keep_their_types():
    given = {"@T": NOON, "@d": timedelta(hours=1), "@s": "27"}
    assert truth("t = @t AND later - t = @D AND digits = @s", given) is True


@pytest.mark.parametrize(
    "text",
    [
        "", " ", "a = .5", "a = 1.", "a = 0x1F", "a == 1", "a = 1 /* c */", "a = 1 -- c d", "TRUE",
        "flag", "NOT flag", "a = 1 AND b", "a BETWEEN 1 AND 2", "a.b = 1", "sys.Subject = 'x'",
        "sys.Body = 'x'", "a = 9223372036854775808", "a = 1E999", "(a = 1) = TRUE", "a = 1 = 1",
        "(a = 1) + 1 = 2", "lower(a) = 'x'", "newid(1) = a", "p() = 1", "p('a', 'b') = 1",
        "a LIKE 1", "a LIKE NULL", "a LIKE 'x' ESCAPE 1", "a = @missing", "a IN ()", "a = 'open",
        "_a = 1", "like = 1", "[] = 1", "1 IS NULL", "EXISTS(1)", "a NOT = 1", "(a = 1",
        "(" * 33 + "a = 1" + ")" * 33,
    ],
)  # fmt: skip
def test_bad_filter_is_refused(text):
    with pytest.raises(InvalidArgument, match=r"^There was an error parsing the SQL expression\."):
        check_rule(Rule("r", filter=SqlFilter(text)))


def test_syntax_error_gives_its_position():
    with pytest.raises(InvalidArgument, match="line=2, column=8, Token in error= OR,"):
        check_rule(Rule("r", filter=SqlFilter("a = 1\nAND b = OR")))


def test_a_pasted_no_break_space_is_a_space_and_an_invisible_character_is_spelled_out():
    assert truth("n\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}27") is True
    with pytest.raises(InvalidArgument, match=r"column=1, Token in error= \\u200b"):
        truth("n\N{ZERO WIDTH SPACE} = 27")


def test_unused_parameter_is_refused():
    with pytest.raises(InvalidArgument, match="@x"):
        check_rule(Rule("r", filter=SqlFilter("1=1", values_of({"@x": 1}))))


def test_text_over_the_limit_is_refused():
    with pytest.raises(InvalidArgument, match="1,024"):
        check_rule(Rule("r", filter=SqlFilter("1=1".ljust(1025))))


@pytest.mark.parametrize(
    "text",
    [
        "1=1".ljust(1024), "0+" * 500 + "n=27", "-" * 1000 + "n=27", "NOT " * 250 + "n=27",
        "NOT(1=0 OR n=27 AND " * 32 + "n=27" + ")" * 32, "-(0+1*" * 32 + "n" + ")" * 32 + "=27",
    ],
    ids=range(6),
)  # fmt: skip
def test_largest_filters_evaluate(text):
    assert truth(text) is True


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("SET N = 1.5", "n", 2), ("SET n = 2.5", "n", 2), ("SET n = '5'", "n", 5),
        ("SET s = 5", "s", "5"), ("SET d = 2", "d", 2.0), ("SET flag = 'false'", "flag", False),
        ("SET nil = 1", "nil", 1), ("SET x = 1.5", "x", 1.5), ("SET n = NULL", "n", None),
        ("SET x = gone", "x", None), ("SET x = 1; SET y = X + 1;", "y", 2),
        ("SET x = 1 SET y = 2", "y", 2), ("REMOVE N; SET n = 'new'", "n", "new"),
        ("REMOVE gone", "RuleName", "r"), ("SET rulename = RuleName + '!'", "RuleName", "r!"),
        ("SET x = later - t", "x", "01:00:00"),
        ("SET sys.Label = 'a'; SET x = sys.Label", "x", "a"),
    ],
)  # fmt: skip
def test_action_sets_a_property(text, name, value):
    copy = act(text)
    assert (copy.error, repr(copy.properties[name])) == (None, repr(value))


def test_action_removes_a_property():
    assert act("REMOVE user.S").properties.keys() ^ PROPERTIES.keys() == {"s", "RuleName"}


@pytest.mark.parametrize(
    ("text", "system"),
    [
        ("SET sys.label = 5", {"Label": "5"}),
        ("SET sys.TimeToLive = '02:00:00'", {"TimeToLive": timedelta(hours=2)}),
        ("SET sys.TimeToLive = '1.00:00:00.5'", {"TimeToLive": timedelta(1, 0.5)}),
        ("SET sys.ScheduledEnqueueTimeUtc = t", {"ScheduledEnqueueTimeUtc": NOON}),
        ("SET sys.SessionId = s", {"SessionId": "Text"}),
        ("SET sys.Label = NULL", None),
        ("SET sys.MessageId = 'the sender set one'", None),
    ],
)
def test_action_sets_a_system_property(text, system):
    copy = act(text)
    assert (copy.error, copy.system) == (None, system)


@pytest.mark.parametrize(
    "text",
    [
        "SET n = 'text'", "SET n = 1E30", "SET n = 0.0 / 0", "SET id = 1", "REMOVE sys.Label",
        "SET sys.TimeToLive = 'soon'", "SET sys.TimeToLive = '00:00:00'", "SET sys.SessionId = ''",
        "SET sys.Label = long", "SET x = long; SET y = long", "SET s = s + s + s;" * 20,
    ],
)  # fmt: skip
def test_failed_action_keeps_its_earlier_statements(text):
    copy = act(f"SET before = 1; {text} SET after = 1")
    assert copy.error[0] == "RuleActionException"
    assert copy.properties.keys() & {"before", "after"} == {"before"}
    assert copy.properties["DeadLetterSource"] == "FilteringEngine"


@pytest.mark.parametrize(
    "text",
    [
        "", ";", "SET a = 1, SET b = 2", "SET x = 1 = 1", "SET x = (1 = 1)", "SET a", "a = 1",
        "SET sys.Size = 1", "SET sys.ViaPartitionKey = 'x'", "REMOVE sys.Nothing", "SET a = 1;;",
        "SET a = 1;" * 33,
    ],
)  # fmt: skip
def test_bad_action_is_refused(text):
    with pytest.raises(InvalidArgument, match="error parsing"):
        check_rule(Rule("r", action=SqlAction(text)))
