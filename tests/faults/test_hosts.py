import shutil
import subprocess
import sys

import pytest

from tests.support.documents import ROOT
from tests.support.offline import offline
from tests.support.postgres import find_binaries
from tests.support.services import missing


@pytest.mark.timeout(400)
def test_a_failover_loses_nothing_although_commits_stopped_waiting_for_the_replica():
    for program in ("patroni", "etcd", "/usr/sbin/nft", "/usr/sbin/haproxy"):
        if shutil.which(program) is None:
            missing(program)
    if find_binaries() is None:
        missing("the PostgreSQL server binaries")
    options = "--faults", "1", "--kind", "interrupt_commits", "--no-upgrade"
    command = offline(sys.executable, "-m", "tests.faults.hosts", *options)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "hosts: 0 violations" in done.stdout
