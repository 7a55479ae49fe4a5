"""`qr.sync` in a program that gevent has patched, beside Django."""

import subprocess
import sys

import pytest

START = """
from gevent import monkey
monkey.patch_all()

import os, sys
import django, gevent
from django.conf import settings
from django.db import connection
import queue_runtime as qr

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
django.setup()

def query():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT 7").fetchone()[0]

client = qr.sync.connect(sys.argv[1])
client.create_queue(qr.QueueDefinition("jobs"))
queue = client.queue("jobs")
"""


def printed(program, url):
    command = [sys.executable, "-c", START + program, url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_django_queries_work_after_sends_and_during_a_receive(request, tmp_path, database):
    program = """
waiting = gevent.spawn(queue.receive, wait=60)
gevent.sleep(0.01)
print(query())
views = [gevent.spawn(lambda: queue.send("x") and query()) for _ in range(3)]
print(*[view.get() for view in views], waiting.get()[0].text, query())
"""
    url = f"sqlite:///{tmp_path}/queues.db"
    if database == "postgres":
        url = request.getfixturevalue("postgres_url")
    assert printed(program, url) == ["7", "7", "7", "7", "x", "7"]


def test_django_queries_work_in_a_workers_handler():
    program = """
def handler(message):
    try:
        print(query())
    finally:
        worker.stop()

queue.send("x")
worker = qr.sync.Worker(queue, handler)
worker.run()
"""
    assert printed(program, "memory://") == ["7"]


def test_a_forked_child_sends_and_queries(tmp_path):
    program = """
queue.send("parent")
if not (child := os.fork()):
    queue.send("child")
    print(query(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(*[message.text for message in queue.receive(10)])
"""
    assert printed(program, f"sqlite:///{tmp_path}/queues.db") == ["7", "parent", "child"]
