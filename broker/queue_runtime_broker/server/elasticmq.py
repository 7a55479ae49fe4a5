"""Reads ElasticMQ's configuration file, which is HOCON, as this server's settings."""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import hocon

from queue_runtime.errors import InvalidArgument

_PORT = 9324

# Nearly every file includes ElasticMQ's defaults from its jar. This module supplies them instead.
_CLASSPATH_INCLUDE = re.compile(r'include\s+(required\()?classpath\("[^"\n]*"\)(?(1)\))')

_READ_TABLES = {
    "auto-create-queues",
    "aws",
    "messages-storage",
    "node-address",
    "queues",
    "queues-storage",
    "rest-sqs",
}
# These configure ElasticMQ's runtime and its own statistics server.
_IGNORED_TABLES = {"akka", "elasticmq", "generate-node-address", "pekko", "rest-stats"}

_DURATIONS = {
    "default-visibility-timeout": "visibility_timeout",
    "delay": "delay_seconds",
    "message-retention-period": "message_retention_period",
    "receive-message-wait": "receive_message_wait_time_seconds",
}

_log = logging.getLogger("queue_runtime.server")


def settings_from(text: str, file: Path) -> dict[str, Any]:
    """What a TOML file with the same meaning would have held."""
    try:
        config = hocon.parse(_CLASSPATH_INCLUDE.sub("", text), base_dir=str(file.parent))
        return _settings(config)
    except (hocon.ParseError, hocon.ResolveError) as error:
        raise InvalidArgument(f"not valid HOCON at line {error.line}: {error}") from None
    except hocon.ConfigError as error:
        raise InvalidArgument(str(error)) from None


def _settings(config: hocon.Config) -> dict[str, Any]:
    if config.get("node-address.context-path"):
        raise InvalidArgument("node-address.context-path is not supported: SQS is served at /")
    if _is_on(config, "auto-create-queues.enabled"):
        raise InvalidArgument("auto-create-queues is not supported: list the queues under `queues`")
    _warn_of_unused(set(config) - _READ_TABLES - _IGNORED_TABLES)

    sqs: dict[str, Any] = {
        "queues": _queues(config.get_config("queues")) if "queues" in config else {}
    }
    aws = {"aws.region": "region", "aws.accountId": "account_id", "aws.account-id": "account_id"}
    sqs |= {ours: config.get_string(path) for path, ours in aws.items() if config.has(path)}
    port = config.get_int("rest-sqs.bind-port") if config.has("rest-sqs.bind-port") else _PORT
    settings = {"port": port, "sqs": sqs}
    if not _is_on(config, "messages-storage.enabled") and not _is_on(
        config, "queues-storage.enabled"
    ):
        settings["database"] = "memory://"
    return settings


def _queues(config: hocon.Config) -> dict[str, dict[str, Any]]:
    queues = {}
    fifo_names = {}
    for name in config:
        try:
            fifo, table = _queue(config.get_config(_quoted(name)))
        except (hocon.ConfigError, InvalidArgument) as error:
            raise InvalidArgument(f"queues.{name}: {error}") from None
        if fifo:
            fifo_names[name] = name = f"{name.removesuffix('.fifo')}.fifo"
        queues[name] = table
    for table in queues.values():
        if (target := table.get("dead_letter_queue")) in fifo_names and target not in queues:
            table["dead_letter_queue"] = fifo_names[target]
    return queues


def _queue(config: hocon.Config) -> tuple[bool, dict[str, Any]]:
    """Whether it is a FIFO queue, and its table for `[sqs.queues]`."""
    keys = _keys(config)
    table: dict[str, Any] = {}
    for theirs, ours in _DURATIONS.items():
        if key := keys.pop(theirs, None):
            # ElasticMQ drops a fraction of a second.
            table[ours] = int(config.get_duration(key, "s"))
    if key := keys.pop("maximum-message-size", None):
        table["maximum_message_size"] = int(config.get_bytes(key))
    if (key := keys.pop("content-based-deduplication", None)) and config.get_boolean(key):
        table["content_based_deduplication"] = True
    if key := keys.pop("dead-letters-queue", None):
        policy = config.get_config(key)
        table["dead_letter_queue"] = policy.get_string("name")
        count = _keys(policy).get("max-receive-count", "maxReceiveCount")
        table["max_receive_count"] = policy.get_int(count)
    if key := keys.pop("tags", None):
        tags = config.get_config(key)
        table["tags"] = {name: tags.get_string(_quoted(name)) for name in tags}
    for theirs in ("copy-to", "move-to"):
        if (key := keys.pop(theirs, None)) and config.get(key):
            raise InvalidArgument(f"{key} is not supported: subscribe the queues to an SNS topic")
    if isinstance(config.get("fifo"), dict):
        raise InvalidArgument('quote a name that has a dot in it, as in "orders.fifo"')
    _warn_of_unused(keys[name] for name in keys.keys() - {"created", "fifo", "last-modified"})
    fifo = _is_on(config, "fifo")
    if not fifo:
        # ElasticMQ accepts this on a standard queue, where it does nothing.
        table.pop("content_based_deduplication", None)
    return fifo, table


def _keys(config: hocon.Config) -> dict[str, str]:
    """Each key by its spelling in ElasticMQ 2, which has `move-to` where version 1 has `moveTo`."""
    return {re.sub("[A-Z]", r"-\g<0>", key).lower(): key for key in config}


def _is_on(config: hocon.Config, path: str) -> bool:
    return config.has(path) and config.get_boolean(path)


def _quoted(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)


def _warn_of_unused(keys: Iterable[str]) -> None:
    """This is no error, because ElasticMQ ignores such keys, and substitutions may use them."""
    for key in sorted(keys):
        _log.warning("the ElasticMQ setting %r is unknown, and has no effect", key[:100])
