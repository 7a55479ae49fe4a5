"""What each rule does with one message. The field names are the JavaScript SDK's."""

from datetime import UTC, datetime

AT, LATER = datetime(2020, 1, 2, tzinfo=UTC), datetime(2021, 1, 1, tzinfo=UTC)
GUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
PROPERTIES = {
    "n": 27,
    "negative": -7,
    "real": 1.5,
    "text": "27",
    "Colour": "red",
    "quote": "it's",
    "lines": "a\nb",
    "percent": "50%",
    "flag": True,
    "nothing": None,
    "at": AT,
    "a.b": 1,
    "x]y": 2,
    "größe": 3,
    "Label": "a user's",
}
FIELDS = {
    "messageId": "id",
    "correlationId": "correlation",
    "to": "billing",
    "replyTo": "replies",
    "subject": "paid",
    "sessionId": "s",
    "replyToSessionId": "reply session",
    "contentType": "text/plain",
}
MESSAGE = FIELDS | {"partitionKey": "s", "applicationProperties": PROPERTIES}


def sql(expression, **parameters):
    named = {f"@{name}": value for name, value in parameters.items()}
    return {"sqlExpression": expression} | ({"sqlParameters": named} if named else {})


MATCHING = [
    # Grammar
    "1=1",
    "n = 27 AND n <> 1 AND n != 2 AND n < 28 AND n <= 27 AND n > 26 AND n >= 27",
    "1=1 OR 1=0 AND 1=0",
    "NOT NOT (n = 27)",
    "1 + 2 * 3 = 7 AND (1 + 2) * 3 = 9 AND 7 - 2 - 1 = 4",
    "--n = 27 AND -+n = -27",
    "n IN (1, 20 + 7) AND colour NOT IN ('blue')",
    # Names, case and literals
    '[a.b] = 1 AND "a.b" = 1 AND [x]]y] = 2 AND größe = 3',
    "USER.COLOUR = 'red' and Sys.label = 'paid' aNd P('n') = 27",
    "quote = 'it''s' AND real = 1.5 AND 1.5E3 = 1500 AND flag = TRUE AND flag <> false",
    "9223372036854775807 > n",
    "Label = 'a user''s' AND property('col' + 'our') = 'red'",
    "newid() <> newid()",
    # System properties
    "sys.MessageId = 'id' AND sys.CorrelationId = 'correlation' AND sys.Label = 'paid'",
    "sys.To = 'billing' AND sys.ReplyTo = 'replies' AND sys.ContentType = 'text/plain'",
    "sys.SessionId = 's' AND sys.ReplyToSessionId = 'reply session' AND sys.PartitionKey = 's'",
    "sys.ViaPartitionKey IS NULL AND sys.DeadLetterSource IS NULL",
    "sys.SequenceNumber = 1 AND sys.EnqueuedSequenceNumber = 1 AND sys.DeliveryCount = 1",
    "sys.EnqueuedTimeUtc > at AND sys.ScheduledEnqueueTimeUtc < at AND sys.Size > 100",
    "sys.ExpiresAtUtc - sys.EnqueuedTimeUtc = sys.TimeToLive",
    "EXISTS(sys.LockToken) AND EXISTS(sys.LockedUntilUtc)",
    "EXISTS(sys.State) AND EXISTS(sys.ForcePersistence)",
    # Parameters keep their types
    sql("n = @N AND text = @t AND flag = @f AND real = @r", n=27, t="27", f=True, r=1.5),
    sql("at = @same AND at < @later AND @later - at > at - @same", same=AT, later=LATER),
    # Missing is not null
    "absent IS NULL AND NOT EXISTS(absent)",
    "nothing IS NULL AND EXISTS(nothing) AND n IS NOT NULL",
    "NULL = NULL AND nothing = NULL AND nothing <> 'x' AND NOT (nothing LIKE '%')",
    "EXISTS(sys.ViaPartitionKey) AND sys.ViaPartitionKey <> 'x'",
    "NOT (1=0 AND absent = 1) AND NOT (absent = 1 AND 1=0)",
    "absent = 1 OR 1=1",
    "1=1 OR 1/0 = 1",
    "n IN (27, 'text')",
    # Types
    "n = 27.0 AND n + real = 28.5",
    "negative / 2 = -3 AND negative % 2 = -1 AND 7 % -2 = 1",
    "real / 0 > 1.0E300",
    "colour + n = 'red27' AND n + colour = '27red'",
    f"newid() <> '{GUID}'",
    "colour LIKE 'r_d' AND colour LIKE '%d' AND colour NOT LIKE 'r.d' AND colour NOT LIKE '[r]ed'",
    "flag LIKE 'True' AND n LIKE '2%'",
    "percent LIKE '50!%' ESCAPE '!?' AND colour NOT LIKE 're!%' ESCAPE '!'",
    "colour LIKE 're%' ESCAPE '' AND colour LIKE 'red!' ESCAPE '!'",
    # Correlation filters
    *({field: value} for field, value in FIELDS.items()),
    FIELDS | {"applicationProperties": {"COLOUR": "red", "n": 27, "real": 1.5, "flag": True}},
    {"applicationProperties": {"at": AT}},
]

NOT_MATCHING = [
    "1=0",
    "(1=1 OR 1=0) AND 1=0",
    "NOT 1=1 AND 1=0",
    "colour = 'RED'",
    "colour LIKE 'R%'",
    "colour = 'red '",
    'colour = "red"',
    "lines LIKE '%'",
    "'" + "a" * 300 + "' LIKE '" + "%a" * 100 + "%b'",
    "absent = 1",
    "absent <> 1",
    "NOT (absent = 1)",
    "NOT (absent < 'x')",
    "NOT (absent + 1 = 2)",
    "absent NOT IN (1)",
    "absent NOT LIKE 'x'",
    "1=1 AND absent = 1",
    "NOT (1=0 OR absent = 1)",
    "1=0 AND 1/0 = 1",
    *({field: value.upper()} for field, value in FIELDS.items()),
    {"subject": "paid", "to": "shipping"},
    {"subject": "paid", "applicationProperties": {"colour": "RED"}},
    {"applicationProperties": {"n": 27, "absent": 1}},
    {"applicationProperties": {"n": "27"}},
]

FAILING = [
    "n / 0 = 1",
    "n % 0 = 1",
    "9223372036854775807 + n > 0",
    "colour < 'z'",
    "flag > FALSE",
    "newid() < newid()",
    "newid() = 'no GUID'",
    "at > '2019-01-01'",
    "text = 27",
    "flag = 1",
    "n IN ('text', 27)",
]

_SYNTAX = "There was an error parsing the SQL expression."

# Each has a filter, an action and a part of the complaint.
REFUSED = [
    ("n = = 1", None, _SYNTAX),
    ("n == 2", None, "line=1, column=3, Token in error= ="),
    ("a.b = 1", None, "scope"),
    ("like = 1", None, _SYNTAX),
    ("n = 9223372036854775808", None, "9223372036854775808"),
    ("n = .5", None, _SYNTAX),
    ("n = 1.", None, _SYNTAX),
    ("n = 0x1F", None, _SYNTAX),
    ("n = 1 /* why */", None, _SYNTAX),
    ("n BETWEEN 1 AND 2", None, _SYNTAX),
    ("TRUE", None, _SYNTAX),
    ("flag", None, _SYNTAX),
    (" ", None, "<EOF>"),
    ("sys.Subject = 'paid'", None, "Subject"),
    ("sys.Body = 'x'", None, "Body"),
    ("upper(colour) = 'RED'", None, "upper"),
    ("newid(1) = 1", None, "newid"),
    ("colour LIKE 5", None, "expected a string"),
    ("n = @missing", None, "@missing"),
    (sql("n = 1", unused=1), None, "@unused"),
    ("n = " + "1" * 1_021, None, "1,024"),
    ({}, None, "at least one"),
    ("1=1", "SET x = 1 = 1", _SYNTAX),
    ("1=1", "SET a = 1, SET b = 2", _SYNTAX),
    ("1=1", "SET sys.SequenceNumber = 1", "SequenceNumber"),
    ("1=1", "SET a = 1;" * 33, "32"),
]

ABSENT = "absent"

# An action, and the properties and fields in which its copy differs from the message.
ACTIONS = [
    ("SET added = n + 1; SET half = n / 2.0;", {"added": 28, "half": 13.5}, {}),
    ("SET a = 1; SET b = a + 1; REMOVE a", {"b": 2}, {}),
    ("SET COLOUR = 'blue'", {"Colour": "blue"}, {}),
    ("SET n = 1.5; SET negative = 2.5; SET text = 5", {"n": 2, "negative": 2, "text": "5"}, {}),
    ("SET a = NULL; SET b = absent", {"a": None, "b": None}, {}),
    ("REMOVE colour; REMOVE absent", {"Colour": ABSENT}, {}),
    (sql("SET added = @value", value="given"), {"added": "given"}, {}),
    ("SET was = sys.To + sys.ReplyToSessionId", {"was": "billingreply session"}, {}),
    (
        "SET sys.Label = 'new'; SET sys.ContentType = 'a/b'",
        {},
        {"subject": "new", "contentType": "a/b"},
    ),
    ("SET sys.PartitionKey = 'other'", {}, {"partitionKey": "other"}),
    ("SET sys.TimeToLive = '00:02:00'", {}, {"timeToLive": 120_000}),
    ("SET sys.Label = NULL", {}, {}),
    (
        "SET sys.ScheduledEnqueueTimeUtc = at; SET when = sys.ScheduledEnqueueTimeUtc",
        {"when": AT},
        {},
    ),
    # As on Azure, the sender's values of these six win.
    (
        "SET sys.MessageId = 'x'; SET sys.CorrelationId = 'x'; SET sys.To = 'x';"
        "SET sys.ReplyTo = 'x'; SET sys.SessionId = 'x'; SET sys.ReplyToSessionId = 'x'",
        {},
        {},
    ),
]

FAILING_ACTIONS = [
    ("SET before = 1; SET n = 'text'; SET after = 1", {"before": 1}),
    ("SET a = 1 / 0", {}),
    ("REMOVE sys.Label", {}),
]
