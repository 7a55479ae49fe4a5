"""Checks a token against the broker's keys, and then against those of the entity that it is for."""

from contextlib import suppress

from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.frontends.common.access import Access, Key
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.servicebus import authorization_rules, entities, tokens
from queue_runtime_broker.frontends.servicebus.addresses import TopicPath
from queue_runtime_broker.frontends.servicebus.authorization_rules import AuthorizationRule


class _EntityKey(Key):
    """Unlike a pattern, it covers no other entity of the same name, such as a `.fifo` queue."""

    __slots__ = ("_owner",)

    def __init__(self, owner: str, rule: AuthorizationRule, secret: str) -> None:
        super().__init__(rule.name, secret, rule.rights, queues=())
        self._owner = owner

    def covers(self, queue: str) -> bool:
        if queue == self._owner:
            return True
        topic, _, subscription = queue.rpartition("/subscriptions/")
        return names.with_topic_prefix(topic) == self._owner and "/" not in subscription


async def verify(context: Context, token: str, path: str) -> tokens.Claim:
    """The claim that `token` proves. Raises `Unauthorized` unless it covers `path`."""
    try:
        return tokens.verify(context.access, token, path)
    except tokens.WrongSignature:
        if owner := await _owner_of(context.engine, path):
            for rule in authorization_rules.of(owner.settings):
                for secret in (rule.primary_key, rule.secondary_key):
                    key = _EntityKey(owner.name, rule, secret)
                    with suppress(tokens.WrongSignature):
                        claim = tokens.verify(Access([key]), token, path)
                        # Rules of several entities may share a name, even with a broker's key.
                        key.name = f"{names.without_topic_prefix(owner.name)}:{rule.name}"
                        return claim
        raise


async def _owner_of(engine: Engine, path: str) -> QueueInfo | None:
    path = path.partition("/$")[0]
    if below := TopicPath.parse(path):
        topic = names.with_topic_prefix(below.topic)
        return await engine.directory.find(topic, names.Dialect.SERVICE_BUS)
    return await entities.find(engine, path)
