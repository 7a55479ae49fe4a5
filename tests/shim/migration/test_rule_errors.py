"""Whether a subscription dead-letters a copy whose rule failed moves with it."""

import pytest

from queue_runtime import migration
from tests.support.servicebus_frontend import admin_of

SETTING = "dead_lettering_on_filter_evaluation_exceptions"


@pytest.mark.parametrize(("old", "new"), [("azure", "broker"), ("broker", "azure")])
async def test_the_setting_moves_from_and_to_service_bus(connect, places, old, new):
    topic, given = f"{connect.prefix}events", {"drops": False, "keeps": True}
    with admin_of(places.server(old)) as admin:
        admin.create_topic(topic)
        for name, value in given.items():
            admin.create_subscription(topic, name, **{SETTING: value})

    source, target = await connect(old), await connect(new)
    await migration.migrate(source, target, ["events"], accept_losses=["size limit"])

    with admin_of(places.server(new)) as admin:
        assert {each.name: each[SETTING] for each in admin.list_subscriptions(topic)} == given
