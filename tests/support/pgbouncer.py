"""PgBouncer in transaction mode, in front of a `PostgresServer`."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.postgres import (
    PATIENCE_SECONDS,
    free_port,
    unprivileged_account,
    unprivileged_folder,
)
from tests.support.services import missing

_CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
server_login_retry = 1
ignore_startup_parameters = {ignored}
"""


@contextmanager
def pgbouncer(server, ignored=()):
    """Yields a function that turns one of the server's URLs into one through the pooler."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        missing("PgBouncer")
    folder, port = unprivileged_folder("qrt-pgbouncer-"), free_port()
    (folder / "users.txt").write_text('"postgres" ""\n')
    config = _CONFIG.format(server_port=server.port, port=port, ignored=",".join(ignored))
    (folder / "pgbouncer.ini").write_text(config)
    command = [program, "--quiet", "pgbouncer.ini"]
    process = subprocess.Popen(command, cwd=folder, **unprivileged_account())
    try:
        _wait_until_listening(process, port)
        yield lambda url: url.replace(f":{server.port}/", f":{port}/")
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)


def _wait_until_listening(process, port):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError("PgBouncer did not start")
