"""`qrt keys`: the keys that clients encrypt messages with. No command prints key material."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from queue_runtime._crypto.config import KEYS_VARIABLE
from queue_runtime._crypto.keys.document_store import KeyStore
from queue_runtime._crypto.keys.key_set import Key, KeySet
from queue_runtime._model import validation
from queue_runtime._support.environment import own_variables
from queue_runtime_broker.cli.support import options, output
from queue_runtime_broker.cli.support.options import Json, Yes

app = typer.Typer(no_args_is_help=True, help="Manage the keys that encrypt messages.")

Location = Annotated[
    str | None,
    typer.Option(
        "--keys",
        metavar="LOCATION",
        help="A key file, secretsmanager://REGION/SECRET or keyvault://VAULT-HOST/SECRET. "
        f"Default: {KEYS_VARIABLE}.",
    ),
]
NewId = Annotated[
    str | None,
    typer.Option("--id", metavar="ID", help="The new key's id. Default: the date and a suffix."),
]
ExpiresIn = Annotated[
    float | None,
    options.duration("--expires-in", help="When the new key stops encrypting, such as 120d."),
]


@app.command()
def generate(
    location: Location = None,
    key_id: NewId = None,
    expires_in: ExpiresIn = None,
    as_json: Json = False,
) -> None:
    """Add a key. The first one becomes current; a later one waits for `rotate --to`."""
    key = _new_key(key_id, expires_in)

    def add(keys: KeySet | None) -> KeySet:
        return KeySet([key], key.id) if keys is None else keys.adding(key)

    keys = asyncio.run(_store(location).update(add))
    _report(keys, key, as_json)
    if keys.current is not key:
        output.note(f"The key encrypts nothing until: qrt keys rotate --to {key.id}")


@app.command()
def rotate(
    location: Location = None,
    to: Annotated[
        str | None,
        typer.Option("--to", metavar="ID", help="Use this existing key instead of a new one."),
    ] = None,
    key_id: NewId = None,
    expires_in: ExpiresIn = None,
    as_json: Json = False,
) -> None:
    """Encrypt with a new key from now on. The older keys still decrypt their messages."""
    if to is not None and (key_id is not None or expires_in is not None):
        raise typer.BadParameter("--id and --expires-in describe a new key, so not with --to")
    store = _store(location)

    def switch(stored: KeySet | None) -> KeySet:
        keys = _existing(stored, store)
        if to is None:
            key = _new_key(key_id, expires_in)
            return keys.adding(key).using(key.id)
        keys = keys.using(to)
        if keys.current.expired(datetime.now(UTC).timestamp()):
            raise output.Failure(f"key {to!r} has expired, so it cannot encrypt")
        return keys

    keys = asyncio.run(store.update(switch))
    _report(keys, keys.current, as_json)


@app.command()
def retire(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="The key to remove.")],
    location: Location = None,
    yes: Yes = False,
) -> None:
    """Remove a key. Messages, dead letters and session state that use it become unreadable."""
    store = _store(location)
    asyncio.run(store.load()).without(key_id)  # Refuse before asking.
    output.confirm(f"Whatever is encrypted under {key_id} will be unreadable. Retire it?", yes)
    asyncio.run(store.update(lambda keys: _existing(keys, store).without(key_id)))
    output.note(f"Retired {key_id}.")


@app.command("list")
def list_keys(location: Location = None, as_json: Json = False) -> None:
    """Show each key's id and dates."""
    keys = asyncio.run(_store(location).load())
    rows = [_described(keys, key) for key in keys.values()]
    if as_json:
        for row in rows:
            output.json_line(row)
    else:
        output.table(["id", "current", "created", "expires"], [list(r.values()) for r in rows])


def _store(location: str | None) -> KeyStore:
    from queue_runtime._crypto.keys.locations import key_store_at

    if location is None:
        location = own_variables().get(KEYS_VARIABLE)
    if not location:
        raise output.Failure(f"say where the keys are, with --keys or {KEYS_VARIABLE}")
    return key_store_at(location)


def _existing(keys: KeySet | None, store: KeyStore) -> KeySet:
    if keys is None:
        raise store.no_keys_error()
    return keys


def _new_key(key_id: str | None, expires_in: float | None) -> Key:
    if expires_in is None:
        return Key.generate(key_id)
    lifetime = timedelta(seconds=validation.seconds("--expires-in", expires_in, 1))
    return Key.generate(key_id, expires_at=datetime.now(UTC).replace(microsecond=0) + lifetime)


def _described(keys: KeySet, key: Key) -> dict[str, object]:
    return {
        "id": key.id,
        "current": key is keys.current,
        "created_at": key.created_at,
        "expires_at": key.expires_at,
    }


def _report(keys: KeySet, key: Key, as_json: bool) -> None:
    if as_json:
        output.json_line(_described(keys, key))
    else:
        output.line(key.id)
