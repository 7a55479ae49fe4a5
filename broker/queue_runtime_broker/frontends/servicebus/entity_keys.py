"""Checks a token against the broker's keys, and then against those of the entity that it is for."""

from collections import defaultdict
from contextlib import suppress
from weakref import WeakSet

from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.frontends.common.access import Access, Key
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.servicebus import authorization_rules, entities, tokens
from queue_runtime_broker.frontends.servicebus.addresses import TopicPath
from queue_runtime_broker.frontends.servicebus.authorization_rules import AuthorizationRule


class _EntityKey(Key):
    """Unlike a pattern, it covers no other entity of the same name, such as a `.fifo` queue."""

    __slots__ = ("__weakref__", "_rule", "owner")

    def __init__(self, owner: str, rule: AuthorizationRule, secret: str) -> None:
        super().__init__(rule.name, secret, rule.rights, queues=())
        self.owner = owner
        self._rule = rule

    def covers(self, queue: str) -> bool:
        if queue == self.owner:
            return True
        topic, _, subscription = queue.rpartition("/subscriptions/")
        return names.with_topic_prefix(topic) == self.owner and "/" not in subscription

    def is_granted_by(self, rule: AuthorizationRule) -> bool:
        """The rule's other secret may have changed, which is how secrets are rotated."""
        return (
            rule.name == self._rule.name
            and set(rule.rights) == set(self._rule.rights)
            and self.secret in (rule.primary_key, rule.secondary_key)
        )


class EntityKeys:
    def __init__(self, context: Context) -> None:
        self._access = context.access
        self._engine = context.engine
        self._in_use: WeakSet[_EntityKey] = WeakSet()
        """The keys that a connection or a request still holds."""

    async def verify(self, token: str, path: str) -> tokens.Claim:
        """The claim that `token` proves. Raises `Unauthorized` unless it covers `path`."""
        try:
            return tokens.verify(self._access, token, path)
        except tokens.WrongSignature:
            if owner := await _owner_of(self._engine, path):
                for rule in authorization_rules.of(owner.settings):
                    for secret in (rule.primary_key, rule.secondary_key):
                        key = _EntityKey(owner.name, rule, secret)
                        with suppress(tokens.WrongSignature):
                            claim = tokens.verify(Access([key]), token, path)
                            # Rules of several entities may share a name, even with a broker's key.
                            key.name = f"{names.without_topic_prefix(owner.name)}:{rule.name}"
                            self._in_use.add(key)
                            return claim
            raise

    async def withdraw_removed(self) -> bool:
        """Withdraw the keys whose rules are gone or differ. Return whether there were any.

        This reads the catalog, because any process may have changed or deleted an entity.
        """
        by_owner: dict[str, list[_EntityKey]] = defaultdict(list)
        for key in self._in_use:
            by_owner[key.owner].append(key)
        removed = []
        for name, keys in by_owner.items():
            owner = await self._engine.find_queue(name)
            rules = authorization_rules.of(owner.settings) if owner else []
            removed += [key for key in keys if not any(map(key.is_granted_by, rules))]
        for key in removed:
            self._in_use.discard(key)
            key.withdraw()
        return bool(removed)


async def _owner_of(engine: Engine, path: str) -> QueueInfo | None:
    path = path.partition("/$")[0]
    if below := TopicPath.parse(path):
        topic = names.with_topic_prefix(below.topic)
        return await engine.directory.find(topic, names.Dialect.SERVICE_BUS)
    return await entities.find(engine, path)
