"""A Celery application that finds the broker in the variables that `qrt env` prints.

The endpoint and credentials go into the URL, so that kombu searches for neither.
"""

import os
from pathlib import Path
from urllib.parse import quote, urlsplit

from celery import Celery

key, secret = (
    quote(os.environ[f"AWS_{name}"], safe="") for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
)
host = urlsplit(os.environ["AWS_ENDPOINT_URL_SQS"]).netloc

app = Celery("celery_app", broker=f"sqs://{key}:{secret}@{host}")
app.conf.task_default_queue = os.environ["TASK_QUEUE"]
app.conf.broker_transport_options = {
    "region": os.environ["AWS_REGION"],
    "is_secure": False,
    "wait_time_seconds": 1,
}


@app.task(bind=True, acks_late=True)
def add(self, left, right, path):
    if left == 0 and not self.request.retries:
        raise self.retry(countdown=0)
    Path(path).write_text(f"{left + right} after {self.request.retries} retries")
