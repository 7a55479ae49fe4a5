import json
from types import SimpleNamespace

from tests.support.documents import ROOT, code_blocks


def test_the_manuals_example_delivers_its_message(sns, sqs, monkeypatch, capsys):
    clients = {"sns": sns, "sqs": sqs}
    monkeypatch.setattr("boto3.DEFAULT_SESSION", SimpleNamespace(client=clients.get))
    ((_, source),) = code_blocks(ROOT / "docs" / "sns.md", "py")
    exec(source, {})
    assert json.loads(capsys.readouterr().out)["Message"] == "paid"
