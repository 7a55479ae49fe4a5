import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from azure.servicebus.management import ServiceBusAdministrationClient

import queue_runtime as qr
from tests.support.documents import ROOT, python_blocks


def test_the_manuals_tests_pass_in_a_project_with_no_configuration(tmp_path):
    blocks = [code for _, code in python_blocks(ROOT / "docs/testing.md")]
    (tmp_path / "test_manual.py").write_text("\n\n".join(blocks))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout
    assert f"{sum(code.count('def test_') for code in blocks)} passed" in result.stdout


def test_an_unmodified_application_reaches_the_server(tmp_path):
    shutil.copytree(Path(__file__).with_name("project"), tmp_path, dirs_exist_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "7 passed" in result.stdout


def test_queue_environment_lets_the_administration_client_trust_the_server(queue_environment):
    address = os.environ["SERVICEBUS_CONNECTION_STRING"]
    with ServiceBusAdministrationClient.from_connection_string(address) as admin:
        assert admin.create_queue("jobs").name == "jobs"


class TestSharingOneBroker:
    @pytest.fixture(params=["file", "server"])
    def queue_url(self, request, tmp_path):
        if request.param == "file":
            return f"sqlite:///{tmp_path}/queues.db"
        return request.getfixturevalue("queue_server").url

    async def test_the_async_client_gets_what_the_sync_one_sent(
        self, queue_client, sync_queue_client
    ):
        assert await queue_client.list_queues() == []
        await queue_client.create_queue(qr.QueueDefinition("jobs"))
        await asyncio.to_thread(sync_queue_client.queue("jobs").send, "shared")
        assert [m.text for m in await queue_client.queue("jobs").receive()] == ["shared"]


@pytest.mark.parametrize("run", ["first", "second"])
def test_a_tests_topics_and_subscriptions_are_gone_by_the_next(queue_server, run):
    with qr.sync.connect(queue_server.url) as client:
        assert client.list_topics() == []
        client.create_topic(qr.TopicDefinition("events"))
        client.create_subscription("events", qr.QueueDefinition("audit"), filter=f"run = '{run}'")
