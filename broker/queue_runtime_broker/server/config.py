"""Loads the settings: options win over variables, and variables over the file."""

import difflib
import functools
import io
import logging
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import rapidjson

from queue_runtime._client.options import VARIABLES as CLIENT_VARIABLES
from queue_runtime._model.limits import MIB
from queue_runtime._support.environment import PREFIX, own_variables
from queue_runtime._support.paths import absolute_path
from queue_runtime._support.text_files import encoding_of
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.server.plugins import PLUGINS
from queue_runtime_broker.server.settings import ServerSettings

CONFIG_VARIABLE = f"{PREFIX}CONFIG"
KEY_VARIABLE = f"{PREFIX}KEY"

_MAX_FILE_BYTES = 16 * MIB

_log = logging.getLogger("queue_runtime.server")

Tree = dict[str, Any]


def load_config(
    config_file: str | Path | None = None,
    environment: Mapping[str, str] | None = None,
    **overrides: Any,
) -> ServerSettings:
    """Each override is a top-level setting or a table. One that is None is ignored."""
    environment = own_variables(environment)
    path = config_path(config_file, environment)
    tree = _from_file(path) if path else {}
    _merge(tree, _from_environment(environment))
    _merge(tree, _coerced({name: value for name, value in overrides.items() if value is not None}))
    settings = documents.read(tree, ServerSettings, "setting")
    settings.definitions()  # This raises if a declared queue is invalid.
    return settings


def config_path(
    given: str | Path | None, environment: Mapping[str, str] | None = None
) -> Path | None:
    found = given or own_variables(environment).get(CONFIG_VARIABLE)
    return Path(found) if found else None


@functools.cache
def variables() -> dict[str, tuple[str, ...]]:
    """Each environment variable, and the path of the setting that it sets."""
    paths: list[tuple[str, ...]] = []
    for field in msgspec.structs.fields(ServerSettings):
        if isinstance(field.type, type) and issubclass(field.type, Section):
            paths += [(field.name, name) for name in field.type.__struct_encode_fields__]
        else:
            paths.append((field.name,))
    return {PREFIX + "_".join(path).upper(): path for path in paths}


def misspelled_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Maps each variable that nearly names a setting to the name that was probably meant.

    These get only a warning, because an unknown variable may be meant for a client.
    """
    known = [name.removeprefix(PREFIX) for name in (*variables(), CONFIG_VARIABLE, KEY_VARIABLE)]
    found = {}
    for name in own_variables(environment):
        short = name.removeprefix(PREFIX)
        if short not in known and name not in CLIENT_VARIABLES:
            for near in difflib.get_close_matches(short, known, n=1, cutoff=0.75):
                found[name] = PREFIX + near
    return found


def empty_location_variables(environment: Mapping[str, str]) -> list[str]:
    """The variables that say where the data is, and that count as unset because they are empty."""
    given = own_variables(environment)
    names = (CONFIG_VARIABLE, f"{PREFIX}DATABASE", f"{PREFIX}DATA_DIR")
    return [name for name in names if given.get(name) == ""]


def _coerced(tree: Tree) -> Tree:
    coerced = documents.coerced(tree, msgspec.inspect.type_info(ServerSettings), "setting")
    assert isinstance(coerced, dict)
    return coerced


def _merge(tree: Tree, later: Tree) -> None:
    for name, value in later.items():
        if isinstance(value, dict) and isinstance(tree.get(name), dict):
            _merge(tree[name], value)
        else:
            tree[name] = value


def _from_environment(environment: Mapping[str, str]) -> Tree:
    tree: Tree = {}
    for name, path in variables().items():
        value: Any = environment.get(name)
        if not value:
            continue
        for part in reversed(path):
            value = {part: value}
        try:
            _merge(tree, value := _coerced(value))
            _check_setting(value, path)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: {error}") from None
    if (key := environment.get(KEY_VARIABLE)) is not None:
        # An empty value is an error, so that a missing secret cannot leave the server open.
        name, _, secret = key.partition(":")
        if not name or not secret:
            raise InvalidArgument(f"{KEY_VARIABLE} must have the form name:secret")
        _merge(tree, _coerced({"keys": {name: {"secret": secret, "rights": ["manage"]}}}))
    return tree


def _check_setting(tree: Tree, path: tuple[str, ...]) -> None:
    """Check one setting's type and range now, so that an error can name its variable."""
    value: Any = tree
    kind: Any = ServerSettings
    for part in path:
        value = value[part]
        kind = next(f.type for f in msgspec.structs.fields(kind) if f.encode_name == part)
    documents.read(value, kind, "setting")


def _from_file(path: Path) -> Tree:
    try:
        file = absolute_path(path)
        text = _read_text(file)
        match path.suffix.lower():
            case ".json":
                tree = _from_json(text)
            case ".conf" if not _holds_our_toml(text):
                from queue_runtime_broker.server import elasticmq

                tree = elasticmq.settings_from(text, file)
            case _:
                tree = _from_toml(text)
        if not tree:
            _log.warning("%s holds no settings, so the defaults apply", path)
        return _with_absolute_paths(_coerced(tree), file.parent)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise InvalidArgument(f"{path} is nested too deeply") from None
    except documents.UnknownField as error:
        text = str(error)
        if error.field in ServerSettings.__struct_fields__:
            text = (
                f"{text.rpartition('; ')[0]}; if it is the server's, move it above the first table"
            )
        raise InvalidArgument(f"{path}: {text}") from None
    except (ValueError, InvalidArgument) as error:
        raise InvalidArgument(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidArgument(f"the file is over the limit of {_MAX_FILE_BYTES // MIB} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _holds_our_toml(text: str) -> bool:
    """Programs written against the first release may keep TOML in a `.conf` file."""
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        # HOCON has no table headers, so this is TOML with a mistake in it.
        return re.search(r"(?m)^\[\[?\w+[].]", text) is not None
    return not tables or not tables.keys().isdisjoint(ServerSettings.__struct_fields__)


def _from_toml(text: str) -> Tree:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Text pasted from a web page can hold quotes and spaces that only look like ASCII.
        place = re.search(r"line (\d+), column (\d+)", str(error))
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        hint = "" if found.isascii() else f", at {unicodedata.name(found, ascii(found))}"
        raise InvalidArgument(f"not valid TOML: {error}{hint}") from None


class _JsonDecoder(rapidjson.Decoder):
    """Refuses a repeated key, since one of its values would be lost."""

    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: list[tuple[str, Any]]) -> Tree:
        members: Tree = {}
        for key, value in pairs:
            if key in members and members[key] != value and not documents.is_remark(key):
                raise InvalidArgument(f"{key[:100]!r} is given twice in one object")
            members[key] = value
        return members


def _parsed_json(text: str) -> object:
    """Accepts comments and trailing commas, as .NET does in its configuration files."""
    try:
        return _JsonDecoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except rapidjson.JSONDecodeError as error:
        found = re.fullmatch(r"Parse error at offset (\d+): (.*)", str(error))
        if found is None:
            raise
        line = text.encode().count(b"\n", 0, int(found[1])) + 1
        raise InvalidArgument(f"not valid JSON at line {line}: {found[2]}") from None


def _from_json(text: str) -> Tree:
    document = _parsed_json(text)
    if not isinstance(document, dict):
        raise InvalidArgument("the file must hold a JSON object")
    readers = [plugin.from_json for plugin in PLUGINS if plugin.from_json is not None]
    if not readers or document.keys() & set(ServerSettings.__struct_fields__):
        return document
    tree: Tree = {}
    for reader in readers:
        _merge(tree, reader(document))
    return tree


def _with_absolute_paths(tree: Tree, folder: Path) -> Tree:
    """Paths in a file are relative to the file, wherever the server is started."""

    def absolute(table: object, *names: str) -> Tree:
        values = table.items() if isinstance(table, dict) else ()
        paths = {k: v for k, v in values if k in names and isinstance(v, str) and v}
        return {name: str(absolute_path(path, folder)) for name, path in paths.items()}

    tree |= absolute(tree, "data_dir")
    if paths := absolute(tree.get("tls"), "cert_file", "key_file"):
        tree["tls"] |= paths
    if isinstance(keys := tree.get("keys"), dict):
        for name, key in keys.items():
            paths = absolute(msgspec.structs.asdict(key), "secret_file")
            keys[name] = msgspec.structs.replace(key, **paths)
    return tree
