"""The product as it was at an earlier commit, taken from git's history."""

import io
import os
import subprocess
import tarfile
import tomllib
from pathlib import Path

from tests.support.documents import ROOT

RELEASE = "32732ef"
"""The first release, whose programs and data must keep working."""

_PACKAGES = ("shim", "broker", "migrations")


class NoSuchCommit(Exception):
    pass


def extract(commit: str, folder: Path) -> dict[str, str]:
    """Write the commit's packages into `folder`. Return the environment variables with which a
    Python process imports them instead of this checkout's."""
    command = ["git", "archive", commit, "pyproject.toml", *_PACKAGES]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise NoSuchCommit(
            f"the commit {commit} in git's history (`git fetch --unshallow` gets it)"
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    # Its client finds providers by entry points, which may have moved since.
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    providers = project.get("entry-points", {}).get("queue_runtime.providers", {})
    (metadata := folder / "shim" / "queue_runtime-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: queue-runtime\nVersion: 0\n")
    lines = [f"{scheme} = {target}\n" for scheme, target in providers.items()]
    (metadata / "entry_points.txt").write_text("[queue_runtime.providers]\n" + "".join(lines))
    return {"PYTHONPATH": os.pathsep.join(str(folder / package) for package in _PACKAGES)}
