"""A real HAProxy on loopback."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

from tests.support.server import PATIENCE
from tests.support.services import missing


@contextmanager
def haproxy(config, is_ready, environment=None, log=None):
    program = shutil.which("haproxy", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        missing("HAProxy")
    command = [program, "-db", "-f", config]
    with subprocess.Popen(command, env=environment or {}, stderr=log) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            yield
        finally:
            process.terminate()
