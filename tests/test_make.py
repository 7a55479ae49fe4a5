"""The Makefile, on a small project whose `qrt` only waits, so that no registry is needed."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.services import missing

CHECKOUT = Path(__file__).parent.parent

PYTHON = f"PYTHON={shlex.quote(sys.executable)}"

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import zipfile

FILES = {
    "METADATA": "Metadata-Version: 2.1\\nName: small\\nVersion: 1\\n",
    "WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
    "entry_points.txt": "[console_scripts]\\nqrt = small:main\\n",
    "RECORD": "",
}

def build_editable(folder, config_settings=None, metadata_directory=None):
    with open("builds", "a") as builds:
        builds.write("x")
    with zipfile.ZipFile(f"{folder}/small-1-py3-none-any.whl", "w") as wheel:
        wheel.write("small.py")
        for name, text in FILES.items():
            wheel.writestr(f"small-1.dist-info/{name}", text)
    return "small-1-py3-none-any.whl"
"""
PROGRAM = """
import signal, sys

def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped")))
    print("serving", flush=True)
    signal.pause()
"""

pytestmark = pytest.mark.xdist_group("make")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if shutil.which("make") is None:
        missing("make")
    folder = tmp_path_factory.mktemp("clone") / "My Project é"
    (folder / "tests/node").mkdir(parents=True)
    shutil.copy(CHECKOUT / "Makefile", folder)
    shutil.copytree(CHECKOUT / "scripts", folder / "scripts")
    files = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "small.py": PROGRAM}
    for name, text in (files | {"constraints.txt": "", "tests/node/package.json": ""}).items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def make_run(clone):
    started = []

    def start():
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PIP_"))}
        make = subprocess.Popen(
            ["make", "run", PYTHON],
            cwd=clone,
            env=environment | {"PIP_NO_INDEX": "1"},
            stdout=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )
        started.append(make)
        return make

    yield start
    for make in started:
        with suppress(ProcessLookupError):
            os.killpg(make.pid, signal.SIGKILL)
        make.wait()
        make.stdout.close()


def serves(make):
    return b"serving\n" in make.stdout


def test_two_at_once_mend_a_half_made_environment_with_one_install(clone, make_run):
    shutil.rmtree(clone / ".venv", ignore_errors=True)
    (clone / "builds").write_text("")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", clone / ".venv"], check=True)
    both = make_run(), make_run()
    assert all(map(serves, both))
    assert (clone / "builds").read_text() == "x"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_to_make_alone_stops_the_broker_cleanly(make_run, name):
    make = make_run()
    assert serves(make)
    make.send_signal(getattr(signal, name))
    assert make.stdout.read() == b"stopped\n"


def test_an_environment_whose_python_is_gone_is_made_again(clone, make_run):
    shutil.rmtree(clone / ".venv", ignore_errors=True)
    (clone / ".venv/bin").mkdir(parents=True)
    (clone / ".venv/pyvenv.cfg").touch()
    (clone / ".venv/bin/python").symlink_to(clone / "uninstalled")
    assert serves(make_run())


def test_a_folder_that_is_no_environment_is_left_alone(clone):
    (clone / "notes").mkdir()
    (clone / "notes/today.txt").write_text("keep")
    command = ["make", "run", "VENV=notes", PYTHON]
    done = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    assert "notes is not a virtual environment" in done.stderr
    assert os.listdir(clone / "notes") == ["today.txt"]
