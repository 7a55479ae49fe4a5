"""The table in docs/providers.md. `python -m tests.support.capability_table` rewrites it."""

import re
from pathlib import Path

from queue_runtime._model.broker_capabilities import BROKER_CAPABILITIES
from queue_runtime._model.capabilities import FEATURES
from queue_runtime._providers.servicebus.capabilities import STANDARD
from queue_runtime._providers.sqs.capabilities import BROKER_BACKED, DIRECT

PAGE = Path(__file__).parents[2] / "docs" / "providers.md"
COLUMNS = {
    "Broker": BROKER_CAPABILITIES,
    "SQS": DIRECT,
    "SQS with `state`": BROKER_BACKED,
    "Service Bus": STANDARD,
}

_TABLE = re.compile(r"(?<=<!-- capabilities -->\n).*(?=<!-- /capabilities -->)", re.DOTALL)


def table():
    rows = [["Feature", "Meaning", *COLUMNS], ["---"] * (2 + len(COLUMNS))]
    for feature, meaning in FEATURES.items():
        rows.append([f"`{feature}`", meaning, *(column[feature] for column in COLUMNS.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page_with_fresh_table():
    page, count = _TABLE.subn(lambda match: table(), PAGE.read_text())
    assert count == 1, f"{PAGE.name} has lost the comments around its table"
    return page


if __name__ == "__main__":
    PAGE.write_text(page_with_fresh_table())
