import random

import pytest

from queue_runtime_broker.core.state.table import Table


@pytest.mark.parametrize("seed", range(4))
def test_a_table_behaves_like_a_sorted_dict(seed):
    pick, table, expected = random.Random(seed), Table(3, 2, []), {}
    for _ in range(300):
        start = pick.randrange(30_000)
        numbers = range(start, start + pick.choice((1, 5, 400)) * 2, pick.choice((1, 2)))
        keys = [number.to_bytes(2) for number in numbers]
        if pick.random() < 0.6:
            added = {key: key + pick.randbytes(1) for key in keys if key not in expected}
            table.add(list(added.values()))
            expected |= added
        else:
            removed = [expected.pop(key) for key in keys if key in expected]
            assert table.select(keys, remove=True) == removed
        key = pick.choice((pick.randrange(30_000).to_bytes(2), keys[0]))
        record = pick.choice((None, key + pick.randbytes(1)))
        assert table.put(key, record) == expected.pop(key, None)
        expected |= {key: record} if record else {}
        lower = max((k for k in expected if k < key), default=None)
        assert table.before(key) == expected.get(lower)
        assert table.has_before(key) == (lower is not None)
        sharing = [expected[k] for n in range(256) if (k := key[:1] + bytes([n])) in expected]
        assert table.get(key) == expected.get(key)
        assert list(table.scan(key[:1])) == sharing
        assert table.first(key[:1]) == next(iter(sharing), None)
    copy = Table(3, 2, [])
    for piece in table.packed():
        copy.extend(piece)
    assert list(copy.scan()) == list(table.scan()) == sorted(expected.values())
    assert copy.count == table.count == len(expected)
