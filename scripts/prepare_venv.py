"""Makes a virtual environment ready, whatever state it is in, and then runs a command, if given.

Usage, from the checkout's root: prepare_venv.py FOLDER run|dev [COMMAND...]
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

_OLDEST_PYTHON = (3, 11)
_INPUTS = ("pyproject.toml", "constraints.txt", "tests/node/package.json")
_PROJECT = {"run": ["--editable", "."], "dev": ["--no-compile", "--editable", ".[dev]"]}


class Venv:
    def __init__(self, folder: Path, lock: int) -> None:
        self._folder = folder
        self._lock = lock
        self._python = str(folder / "bin" / "python")
        self._place = os.fsencode(Path.cwd() / folder)
        self._made_at = folder / ".made-at"
        # A marker exists while its step is under way, so it shows an interrupted one.
        self._creating = folder / ".creating"

    def prepare(self, purpose: str) -> None:
        if not self._usable():
            self._create()
        stamp = self._folder / f".installed-{purpose}"
        inputs = hashlib.sha256(b"".join(Path(name).read_bytes() for name in _INPUTS)).digest()
        whole = os.path.exists(self._folder / "bin" / "qrt") and stamp.exists()
        if not whole or stamp.read_bytes() != inputs:
            stamp.unlink(missing_ok=True)
            self._install(purpose)
            stamp.write_bytes(inputs)

    def _usable(self) -> bool:
        # An environment holds absolute paths, so it does not survive a move or a copy.
        moved = self._made_at.exists() and self._made_at.read_bytes() != self._place
        if moved or self._creating.exists() or not os.path.exists(self._python):
            return False
        unfit = f"sys.prefix == sys.base_prefix or sys.version_info < {_OLDEST_PYTHON}"
        return self._succeeds(self._python, "-c", f"import sys; sys.exit({unfit})")

    def _create(self) -> None:
        if sys.version_info < _OLDEST_PYTHON:
            sys.exit(
                f"{sys.executable} is Python {sys.version.split()[0]}, and 3.11 or later is "
                "needed: name one, as in `make run PYTHON=python3.12`"
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        found = set(os.listdir(self._folder))
        if not found & {"pyvenv.cfg", self._creating.name} and self._holds_files():
            sys.exit(f"{self._folder} is not a virtual environment: move it away, or set VENV")
        self._creating.touch()
        for name in found - {self._creating.name}:
            entry = self._folder / name
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self._run(sys.executable, "-m", "venv", str(self._folder))
        self._made_at.write_bytes(self._place)
        self._creating.unlink()

    def _holds_files(self) -> bool:
        return any(files for _, _, files in os.walk(self._folder))

    def _install(self, purpose: str) -> None:
        print(f"Installing into {self._folder}", file=sys.stderr, flush=True)
        pip = [self._python, "-m", "pip", "--disable-pip-version-check", "--quiet"]
        if not self._succeeds(*pip, "--version"):
            self._run(self._python, "-m", "ensurepip", "--default-pip")
        options = ["--constraint", "constraints.txt", *_PROJECT[purpose]]
        if any(self._folder.glob(".installing-*")):
            # pip takes a package that it had half written for a whole one.
            options.insert(0, "--ignore-installed")
        (self._folder / f".installing-{purpose}").touch()
        self._run(*pip, "install", *options)
        for covered in {"run", purpose}:
            (self._folder / f".installing-{covered}").unlink(missing_ok=True)
        if purpose == "dev" and shutil.which("npm"):
            quietly = ["--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
            self._run("npm", "install", *quietly, folder="tests/node")

    def _succeeds(self, *command: str) -> bool:
        return subprocess.run(command, capture_output=True).returncode == 0

    def _run(self, *command: str, folder: str | None = None) -> None:
        # The child shares the lock, so one that outlives this process still keeps others out.
        if status := subprocess.run(command, cwd=folder, pass_fds=[self._lock]).returncode:
            sys.exit(f"`{' '.join(command)}` failed with status {status}; run make again to retry")


def main(folder: str, purpose: str, *command: str) -> None:
    # Leaving by an exception makes `subprocess.run` end its child.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with open(".venv.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        Venv(Path(folder), lock.fileno()).prepare(purpose)
        fcntl.flock(lock, fcntl.LOCK_UN)
    if command:
        os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
