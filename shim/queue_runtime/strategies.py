"""Session strategies: functions from a message to its session id.

Pass one, or any function of your own, as `client.queue(name, session_strategy=…)`.
"""

import hashlib
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from queue_runtime._model import validation
from queue_runtime._model.limits import MAX_ID_LENGTH
from queue_runtime._model.messages import Message
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument

__all__ = ["SessionStrategy", "by_entity", "by_repository", "by_time_window"]

SessionStrategy = Callable[[Message], str | None]

# SQS is the strictest: printable ASCII without spaces.
_NOT_PORTABLE = re.compile(r"[^!-~]")
_DIGEST_DIGITS = 32
_CI_EVENTS = ("check_run", "check_suite", "workflow_run", "workflow_job")


def by_entity(*, or_repository: bool = False) -> SessionStrategy:
    """One session per pull request, issue, branch or tag of a GitHub webhook payload.

    Ids look like `octo/app/pull_request/7`. An event about none of those is an error, unless
    `or_repository` puts it in its repository's session.
    """

    def entity_session(message: Message) -> str | None:
        payload = _payload(message)
        repository = _repository(payload)
        if entity := _pull_request(payload) or _issue(payload) or _ref(payload):
            return f"{repository}/{entity}"
        if or_repository:
            return repository
        raise InvalidArgument(
            "the event is about no pull request, issue, branch or tag; "
            "by_entity(or_repository=True) accepts such events"
        )

    return entity_session


def by_repository() -> SessionStrategy:
    """One session per repository of a GitHub webhook payload, such as `octo/app`."""
    return lambda message: _repository(_payload(message))


def by_time_window(
    window: Duration, *, time_of: Callable[[Message], datetime] | None = None
) -> SessionStrategy:
    """One session per `window`, named for its start, such as `2030-01-31T09:00:00Z`.

    Windows count from the Unix epoch. A message belongs to the time it is sent, or `time_of(it)`.
    """
    length = validation.seconds("window", window, 1)
    if length != int(length):
        raise InvalidArgument(f"window must be whole seconds, not {length}")

    def window_session(message: Message) -> str:
        moment = time_of(message) if time_of else datetime.now(UTC)
        seconds = validation.aware_time("the result of time_of", moment).timestamp()
        return f"{datetime.fromtimestamp(seconds // length * length, UTC):%Y-%m-%dT%H:%M:%SZ}"

    return window_session


def session_id_for(message: Message, strategy: SessionStrategy) -> str:
    """The strategy's id for `message`, in a form that every provider accepts."""
    try:
        chosen = strategy(message)
    except Exception as error:
        cause = error if isinstance(error, InvalidArgument) else repr(error)
        raise InvalidArgument(f"the session strategy gave no session id: {cause}") from error
    if chosen is None or chosen == "":
        raise InvalidArgument("the session strategy gave no session id, so order cannot be kept")
    if not isinstance(chosen, str):
        raise InvalidArgument(f"a session strategy must return a str, not {type(chosen).__name__}")
    if len(chosen) <= MAX_ID_LENGTH and not _NOT_PORTABLE.search(chosen):
        return str.__str__(chosen)
    digest = hashlib.sha256(chosen.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_DIGITS]
    return f"{_NOT_PORTABLE.sub('_', chosen[: MAX_ID_LENGTH - _DIGEST_DIGITS - 1])}~{digest}"


def _payload(message: Message) -> Any:
    try:
        return json.loads(message.body)
    except ValueError:
        raise InvalidArgument("the body is not JSON") from None


def _at(value: Any, *path: str | int) -> Any:
    for step in path:
        try:
            value = value[step]
        except (KeyError, IndexError, TypeError):
            return None
    return value


def _repository(payload: Any) -> str:
    name = _at(payload, "repository", "full_name")
    if not isinstance(name, str) or not name:
        raise InvalidArgument("the body has no repository.full_name")
    return name


def _pull_request(payload: Any) -> str | None:
    number = _at(payload, "pull_request", "number")
    # A comment on a pull request arrives as a comment on an issue.
    if _at(payload, "issue", "pull_request") is not None:
        number = _at(payload, "issue", "number")
    for event in _CI_EVENTS:
        number = number or _at(payload, event, "pull_requests", 0, "number")
    return f"pull_request/{number}" if number else None


def _issue(payload: Any) -> str | None:
    number = _at(payload, "issue", "number")
    return f"issue/{number}" if number else None


def _ref(payload: Any) -> str | None:
    ref = _at(payload, "ref")
    if isinstance(ref, str):
        for kind, stem in (("branch", "refs/heads/"), ("tag", "refs/tags/")):
            if _at(payload, "ref_type") == kind:
                return f"{kind}/{ref}"
            if ref.startswith(stem):
                return f"{kind}/{ref.removeprefix(stem)}"
    branch = _at(payload, "check_run", "check_suite", "head_branch")
    for event in _CI_EVENTS:
        branch = branch or _at(payload, event, "head_branch")
    return f"branch/{branch}" if branch else None
