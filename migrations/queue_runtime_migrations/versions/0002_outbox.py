"""Format level 2: linked appends, blobs, the background index, the outbox and `qrt_send`."""

from importlib.resources import files
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_LABELS = ("session_id", "correlation_id", "content_type", "subject", "reply_to")
_POSTGRESQL_SCRIPTS = (
    "blobs",
    "statistics",
    "append",
    "outbox",
    "send",
    "grants",
    "events",
    "level",
    "samples",
)


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        schema = _enter_schema()
        _create_tables(sa.text("txid_current()"))
        for script in _POSTGRESQL_SCRIPTS:
            _run(f"postgresql_{script}", schema)
    else:
        _create_tables(None)
        _run("sqlite_send")
        _run("sqlite_events")
    # Every write of level 1 has ended by now, and each has indexed itself.
    op.execute("""
        INSERT INTO qrt_indexed (stream, position, number)
        SELECT stream,
               coalesce((SELECT max(position) FROM qrt_log WHERE stream = known.stream), 0), 0
        FROM (SELECT stream FROM qrt_queues UNION SELECT stream FROM qrt_deleted) AS known
    """)
    op.execute("UPDATE qrt_format SET level = 2")


def _enter_schema() -> str:
    """Create everything beside the existing tables, wherever the search path begins."""
    enter = """
        SELECT set_config('search_path', relnamespace::regnamespace::text, true)
        FROM pg_class WHERE oid = 'qrt_log'::regclass
    """
    return str(op.get_bind().exec_driver_sql(enter).scalar_one())


def _create_tables(current_transaction: sa.TextClause | None) -> None:
    op.create_table(
        "qrt_outbox",
        sa.Column(
            "id",
            sa.BigInteger().with_variant(sa.Integer, "sqlite"),
            sa.Identity(),
            primary_key=True,
        ),
        sa.Column("transaction_id", sa.BigInteger, server_default=current_transaction),
        *_message_columns(),
        # An id must never be used again, or a late drainer could delete the wrong row.
        sqlite_autoincrement=True,
    )
    op.create_index("qrt_outbox_by_queue", "qrt_outbox", ["queue", "id"])
    op.create_index(
        "qrt_outbox_by_transaction",
        "qrt_outbox",
        ["transaction_id"],
        sqlite_where=sa.text("transaction_id IS NOT NULL"),
    )
    op.create_table(
        "qrt_outbox_refused",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("refused_at", sa.BigInteger, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        *_message_columns(),
    )
    op.create_table(
        "qrt_blobs",
        _key("stream"),
        *_integers("first"),
        _key("last"),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("ends", "ids")),
        sa.Column("shares", sa.LargeBinary),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table("qrt_shared", _key("id"), *_integers("copies"), sqlite_with_rowid=False)
    op.create_table(
        "qrt_ids",
        _key("stream"),
        _key("last"),
        *_integers("first", "prefix", "low", "high"),
        sqlite_with_rowid=False,
    )
    op.create_index("qrt_ids_by_prefix", "qrt_ids", ["prefix", "last"])
    op.create_table(
        "qrt_indexed", _key("stream"), *_integers("position", "number"), sqlite_with_rowid=False
    )


def _key(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.BigInteger, primary_key=True, autoincrement=False)


def _integers(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.BigInteger, nullable=False) for name in names]


def _message_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("queue", _NAME, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("created_at", "size")),
        *(sa.Column(name, sa.BigInteger) for name in ("ttl_ms", "delay_ms", "scheduled_for")),
        sa.Column("message_id", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in (*_LABELS, "properties")),
        sa.Column("body", sa.LargeBinary, nullable=False),
    ]


def _run(script: str, schema: str = "") -> None:
    """Drivers take one statement at a time, so a script has two blank lines between statements."""
    text = (files("queue_runtime_migrations") / "sql" / f"0002_{script}.sql").read_text("utf-8")
    for statement in text.split("\n\n\n"):
        op.get_bind().exec_driver_sql(statement.replace("@schema@", schema))
