"""The documented commands reach the broker, on the old tools' ports and with no network."""

import json

from tests.support.documents import ROOT, code_blocks
from tests.support.offline import run_offline

EMULATOR_CLIENT = """
from azure.servicebus import ServiceBusClient, ServiceBusMessage

address = (
    "Endpoint=sb://localhost;SharedAccessKeyName=RootManageSharedAccessKey;"
    "SharedAccessKey=SAS_KEY_VALUE;UseDevelopmentEmulator=true;"
)
with ServiceBusClient.from_connection_string(address) as client:
    client.get_queue_sender("queue.1").send_messages(ServiceBusMessage("hello"))
"""


def test_the_first_sqs_example_works_with_version_1_of_the_aws_cli(tmp_path):
    script = code_blocks(ROOT / "docs" / "sqs.md", "sh")[0][1]
    printed = run_offline(f"{script}\naws --version", tmp_path)
    assert '"QueueUrl": "http://127.0.0.1:9672/000000000000/orders"' in printed
    assert "aws-cli/1." in printed


def test_the_guides_commands_stand_where_the_old_tools_stood(tmp_path):
    namespace = {"Name": "sbemulatorns", "Queues": [{"Name": "queue.1"}]}
    (tmp_path / "Config.json").write_text(json.dumps({"UserConfig": {"Namespaces": [namespace]}}))
    (tmp_path / "elasticmq.conf").write_text("queues { jobs {} }")
    (tmp_path / "emulator_client.py").write_text(EMULATOR_CLIENT)
    commands = code_blocks(ROOT / "docs" / "guides" / "switching.md", "sh")
    script = "".join(f"{command.strip()} &\n" for _, command in commands)
    script += """
    get() { curl -fsS --retry 90 --retry-delay 1 --retry-connrefused "$1"; }
    get localhost:4566/_localstack/health
    get 'localhost:9324/queue/jobs?Action=SendMessage&MessageBody=hello'
    get localhost:5300/health
    python emulator_client.py
    get localhost:5672/v1/testing/sent?queue=queue.1
    """
    printed = run_offline(script, tmp_path)
    assert '"sns": "running"' in printed
    assert "<SendMessageResponse" in printed
    assert '"hello"' in printed
