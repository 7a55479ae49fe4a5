"""The Java and Go SDKs, each through the same scenario, on a broker of its own with a key.

`make test-sdks` runs this file, after build.sh has compiled the cases. To add a case, write a JUnit
method in java/ or a test function in go/. If both languages must have it, also list it in SCENARIO.
To run only some, set SDK_CASES to a regular expression for their names, such as `azureLocks`.
"""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest

from queue_runtime_broker.frontends.common.access import Key, Right
from tests.support.server import ServerProcess

BUILD = Path(__file__).parent / "build"
KEY = Key("sdks", "a-secret-for-the-sdks", Right)
CHOSEN = os.environ.get("SDK_CASES", "")

ON_BOTH_CLOUDS = (
    *("Send", "Batch", "Properties", "Locks", "Settlement", "DeadLetters", "Sessions"),
    *("Scheduling", "Topics", "Administration", "Restart"),
)
SCENARIO = {cloud + step for cloud in ("Aws", "Azure") for step in ON_BOTH_CLOUDS}
SCENARIO |= {"AzureDeferral", "AzureTimeToLive"}


@pytest.fixture
def broker(tmp_path):
    config = f'[keys.{KEY.name}]\nsecret = "{KEY.secret}"\nrights = ["send", "listen", "manage"]'
    database = f"sqlite:///{tmp_path}/broker.db"
    with ServerProcess(tmp_path, database=database, config=config, arguments=["--testing"]) as it:
        yield it


@pytest.fixture
def restart_url(broker):
    """A POST to /stop or /kill under it ends the broker in that way, and starts it again."""

    class Restart(BaseHTTPRequestHandler):
        def do_POST(self):
            {"/stop": broker.stop, "/kill": broker.kill}[self.path]()
            broker.start()
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer((broker.host, 0), Restart) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{broker.host}:{server.server_port}"
        server.shutdown()


@pytest.fixture
def run(broker, restart_url):
    """Runs a program with the variables of `qrt env`, and with those that the cases read."""
    fixed = {"PATH": os.environ["PATH"], "HOME": str(broker.folder), "LC_ALL": "C.UTF-8"}
    qrt_env = [sys.executable, "-m", "queue_runtime_broker.cli", "env", "--json"]
    printed = subprocess.check_output(
        [*qrt_env, "--url", broker.url_for(KEY)], cwd=broker.folder, env=fixed
    )
    environment = fixed | json.loads(printed)
    environment |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "BROKER_URL": broker.url,
        "BROKER_KEY_NAME": KEY.name,
        "BROKER_KEY_SECRET": KEY.secret,
        "BROKER_RESTART_URL": restart_url,
    }

    def run(*command):
        log = broker.folder / "cases.txt"
        try:
            with log.open("w") as output:
                subprocess.run(command, env=environment, stdout=output, stderr=output, check=True)
        finally:
            print(log.read_text(), broker.output)
        return log.read_text()

    return run


def check(passed):
    """`passed` has each case that ran, and is false for one that was skipped."""
    assert passed
    assert [name for name in passed if not passed[name]] == []
    if not CHOSEN:
        assert SCENARIO - set(passed) == set()


def test_go(run):
    output = run(BUILD / "go-cases", "-test.v", f"-test.run=(?i){CHOSEN}")
    results = re.findall(r"--- (\w+): Test(\S+)", output)
    check({name: result == "PASS" for result, name in results})


def test_java(run, tmp_path):
    cases = BUILD / "java/test-classes"
    run(
        *("java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        *("-cp", f"{cases}:{(BUILD / 'java/classpath').read_text()}"),
        *("org.junit.platform.console.ConsoleLauncher", "execute", f"--scan-classpath={cases}"),
        *(f"--include-methodname=(?i).*#.*({CHOSEN}).*", f"--reports-dir={tmp_path}"),
        "--config=junit.jupiter.execution.timeout.default=90s",
        *("--disable-banner", "--disable-ansi-colors"),
    )
    report = ElementTree.parse(tmp_path / "TEST-junit-jupiter.xml")
    passed = {}
    for case in report.iter("testcase"):
        name = case.get("name").removesuffix("()")
        passed[name[0].upper() + name[1:]] = case.find("skipped") is None
    check(passed)
