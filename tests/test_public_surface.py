"""Pins what programs may rely on. A line of public_surface.txt may be added, never taken away.

`python -m tests.test_public_surface` prints today's list.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer

import queue_runtime as qr
from queue_runtime_broker.cli.main import app

PINNED = Path(__file__).with_name("public_surface.txt")


def _of_function(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_"):
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            yield f"{name}({parameter.name}{where})"


def _of_class(name, cls):
    yield name
    yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:] if _exported(base))
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name}" for member in cls)
        return
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    if cls.__name__ not in MADE_BY_THE_LIBRARY and inspect.isfunction(vars(cls).get("__init__")):
        yield from _of_function(name, cls.__init__)
    for member, value in vars(cls).items():
        value = getattr(value, "__func__", value)
        if member.startswith("_"):
            continue
        if inspect.isfunction(value):
            yield from _of_function(f"{name}.{member}", value)
        elif isinstance(value, property):
            yield f"{name}.{member}"


def _exported(cls):
    return cls.__name__ in qr.__all__ and getattr(qr, cls.__name__) is cls


MADE_BY_THE_LIBRARY = {
    *("Capabilities", "Client", "Context", "DeadLetters", "Health", "HistoryEvent", "HistoryPage"),
    *("PastQueue", "Queue", "QueueHealth", "ReceivedMessage", "Receiver", "Resources", "Session"),
    *("Subscription", "Topic", "Transaction"),
}


def _of_module(name, module):
    for member in module.__all__:
        value, path = getattr(module, member), f"{name}.{member}"
        if inspect.ismodule(value):
            yield from _of_module(path, value)
        elif inspect.isclass(value):
            yield from _of_class(path, value)
        else:
            yield from _of_function(path, value) if inspect.isfunction(value) else [path]


def _of_command(name, command):
    yield name
    for parameter in command.params:
        options = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{name} {option}" for option in options if option.startswith("-"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _of_command(f"{name} {word}", subcommand)


def surface():
    return sorted({*_of_module("qr", qr), *_of_command("qrt", typer.main.get_command(app))})


def test_nothing_pinned_is_gone():
    assert sorted(set(PINNED.read_text().splitlines()) - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    print("\n".join(surface()))
