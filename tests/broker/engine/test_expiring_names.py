from queue_runtime_broker.engine import expiring_names
from queue_runtime_broker.engine.expiring_names import CONSOLE_SIGN_OUTS as NAMES
from queue_runtime_broker.store.memory import MemoryStore


async def test_a_full_group_forgets_its_earliest_name_and_spares_the_others(monkeypatch):
    monkeypatch.setattr(expiring_names, "MAX_PER_GROUP", 2)
    store = MemoryStore(None)
    ends = {("quiet", "a"): 5, ("busy", "b"): 30, ("busy", "c"): 10, ("busy", "d"): 20}
    for (group, name), until in ends.items():
        await NAMES.add(store, group, name, 0, until)
    assert [name for group, name in ends if await NAMES.has(store, group, name, 1)] == list("abd")
    assert [name for group, name in ends if await NAMES.has(store, group, name, 20)] == ["b"]
