"""Running tools that may ignore their endpoint settings where only loopback exists."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import services

_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
# The command is the first process of its own PID namespace, so all that it starts ends with it.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def offline(*command):
    """The same command line, in a network of its own. Every port is free there."""
    ip = shutil.which("ip", path=_PATH)
    allowed = shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"]).returncode == 0
    if not (ip and allowed):
        services.missing("network namespaces, with unshare and ip")
    return [*_UNSHARE, "sh", "-c", '"$0" link set lo up && exec "$@"', ip, *map(str, command)]


def run_offline(script, folder):
    """Run a bash script with none of this machine's settings, and return what it printed."""
    environment = {"PATH": _PATH, "HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    done = subprocess.run(
        offline("bash", "-eu", "-c", script),
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
