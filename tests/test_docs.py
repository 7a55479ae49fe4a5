"""The manual's examples run, and its links and names exist."""

import ast
import asyncio
import inspect
import os
import re
import shlex
from unittest.mock import patch

import boto3
import pytest

import queue_runtime as qr
from tests.support.cli import qrt
from tests.support.documents import ROOT, code_blocks, python_blocks
from tests.support.server import ServerThread

DOCUMENTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = ROOT / "docs" / "guides"


@pytest.mark.parametrize(
    "document", list(filter(python_blocks, DOCUMENTS)), ids=lambda path: str(path.relative_to(ROOT))
)
def test_the_samples_run(document, tmp_path, monkeypatch):
    """A document's ```python blocks run in order, in one namespace, on an empty broker."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    environment = {"QUEUE_RUNTIME_URL": f"sqlite:///{tmp_path}/samples.db"}
    with patch.dict(os.environ, environment), asyncio.Runner() as runner:
        for lines_before, source in python_blocks(document):
            # The blank lines make a traceback point into the document.
            source = "\n" * lines_before + source
            code = compile(source, document, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(code, namespace)):
                runner.run(result)


def test_the_documents_name_every_export_and_no_other():
    text = "\n".join(document.read_text() for document in DOCUMENTS)
    assert [name for name in qr.__all__ if not re.search(rf"\b{name}\b", text)] == []
    assert set(re.findall(r"\bqr\.(\w+)", text)) - set(qr.__all__) == set()


def prose(document):
    return re.sub(r"```.*?```", "", document.read_text(), flags=re.DOTALL)


def anchors(document):
    headings = re.findall(r"^#+ (.*)", prose(document), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_reaches_a_file_and_a_heading():
    broken = []
    for document in DOCUMENTS:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(document)):
            target = document.parent / path if path else document
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{document.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\((docs/[^)#]*)", prose(DOCUMENTS[0]))}
    assert set(DOCUMENTS[1:]) - linked == set()


def run_commands(script):
    """Runs a block of `export` and `qrt` lines, and returns what each `qrt` printed."""
    outputs = []
    for line in script.splitlines():
        program, *words = shlex.split(os.path.expandvars(line))
        if program == "export":
            os.environ.update(word.split("=", 1) for word in words)
        else:
            assert program == "qrt"
            outputs.append(qrt(*words).text)
    return outputs


def test_the_local_broker_guide_sends_through_both_sdks():
    guide = GUIDES / "local-broker.md"
    with ServerThread() as server, patch.dict(os.environ):
        (variables,) = qrt("env", "--json", "--data-dir", server.data_dir, "--url", server.url).json
        assert variables["AWS_ENDPOINT_URL_SQS"] == server.url
        os.environ.update(variables)
        # The guide's boto3 client gets these credentials directly, so that it searches for none.
        session = boto3.Session(variables["AWS_ACCESS_KEY_ID"], variables["AWS_SECRET_ACCESS_KEY"])
        with patch("boto3.DEFAULT_SESSION", session):
            for _, source in code_blocks(guide, "py"):
                exec(source, {})
        queues, peeked, log = run_commands(code_blocks(guide, "sh")[-1][1])
    assert "invoices" in queues
    assert "welcome" in peeked
    assert "servicebus" in log


def test_the_migration_guide_moves_its_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, script),) = code_blocks(GUIDES / "migrating.md", "sh")
    with patch.dict(os.environ):
        assert "paid" in run_commands(script)[-1]


def test_every_source_path_in_the_manual_exists():
    roots = [ROOT, ROOT / "broker" / "queue_runtime_broker", ROOT / "shim" / "queue_runtime"]
    text = "\n".join(map(prose, DOCUMENTS))
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py|/))`", text)
    assert "core/evolve.py" in paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
