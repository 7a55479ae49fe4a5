"""An action's input and reply, independent of the protocol that carries them."""

from typing import Any

from msgspec import Struct

Reply = dict[str, Any]


class Shape(Struct, rename="pascal", kw_only=True, omit_defaults=True, gc=False):
    """The base of every input. AWS calls the structures in its service models shapes."""
