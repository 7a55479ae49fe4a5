"""Paths as settings give them, and as SQLite URLs spell them."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from queue_runtime.errors import InvalidArgument

_MISTAKES = {
    r"\$\{.*\}|^\$[A-Za-z_]\w*$|^%[A-Za-z_]\w+%$": "a variable that nothing has expanded",
    r"[\r\n]": "a line ending, as a script saved on Windows leaves",
    r"^[\"']": "a quote that no shell has removed",
    r"\s#\s": "a comment, which an env file allows only on a line of its own",
}


def absolute_path(given: str | os.PathLike[str], folder: Path | None = None) -> Path:
    """With `~` expanded, and relative to `folder` or else to the working folder."""
    path = _with_home(Path(given))
    try:
        path = ((folder or Path()) / path).absolute()
    except FileNotFoundError:
        raise InvalidArgument(
            f"{str(path)!r} is relative to the working folder, which has been deleted"
        ) from None
    # Creating a path with such a mistake would put data in the wrong place.
    for step in (path, *path.parents):
        for pattern, mistake in _MISTAKES.items():
            if re.search(pattern, step.name) and not os.path.lexists(step):
                raise InvalidArgument(
                    f"{step.name!r} in the path {str(path)!r} seems to hold {mistake}; "
                    "if the name is meant, create it first"
                )
    return path


def _with_home(path: Path) -> Path:
    if not str(path).startswith("~"):
        return path
    first, *others = path.parts
    home = Path(os.path.expanduser(first))
    # Python takes an empty HOME for the root folder.
    if home.is_absolute() and (first != "~" or os.environ.get("HOME") != ""):
        return home.joinpath(*others)
    if os.path.lexists(first):
        return path
    cause = "HOME names no folder" if first == "~" else f"there is no user {first[1:]!r}"
    raise InvalidArgument(f"cannot expand {str(path)!r}, since {cause}: give the path in full")


def sqlite_url(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def path_in_url(spelled: str) -> Path:
    """The file that the path of a SQLite URL names, absolute and with symbolic links resolved."""
    path = absolute_path(unquote(spelled))
    as_typed = Path(os.path.expanduser(spelled))
    only_file = os.path.exists(as_typed) and not os.path.exists(path)
    only_folder = os.path.isdir(as_typed.parent) and not os.path.isdir(path.parent)
    if "%" in spelled and (only_file or only_folder):
        raise InvalidArgument(
            f"the URL names {str(path)!r}, because % starts an escape in a URL: "
            f"for {spelled!r}, write {sqlite_url(Path(spelled))}"
        )
    return Path(os.path.realpath(path))
