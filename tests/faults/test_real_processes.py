import pytest

from tests.faults.real.trial import trial
from tests.support.postgres import find_binaries
from tests.support.services import missing

pytestmark = pytest.mark.timeout(400)


async def test_each_fault_once_on_postgresql_behind_pgbouncer():
    if find_binaries() is None:
        missing("the PostgreSQL server binaries")
    violations, tally = await trial("pgbouncer")
    assert violations == []
    assert tally["crash_postgres"] == tally["restore"] == 1
    assert tally["Transacting transactions"] and tally["PostgresApplication sent"]
    assert tally["Sns sent"] and tally["Sns received"]


async def test_each_fault_once_on_sqlite_with_a_file_size_limit_for_a_full_disk():
    violations, tally = await trial("sqlite", mount=False)
    assert violations == []
    assert tally["kill_node"] == tally["fill_disk"] == 1
    assert tally["Transacting transactions"] and tally["SqliteApplication sent"]
    assert tally["Sns sent"] and tally["Sns received"]
