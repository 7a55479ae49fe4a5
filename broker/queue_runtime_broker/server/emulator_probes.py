"""What LocalStack, ElasticMQ and the Service Bus emulator answer on their health paths."""

import json
from collections.abc import Iterable


def healthy_bodies(aws_services: Iterable[str]) -> dict[str, bytes]:
    """Health checks often search the text, so it has LocalStack's space after each colon."""
    services = {"services": dict.fromkeys(aws_services, "running")}
    stages = {"BOOT": True, "START": True, "READY": True, "SHUTDOWN": False}
    documents: dict[str, object] = {
        # All three tools have used this path.
        "/health": {"status": "healthy", **services},
        "/_localstack/health": services,
        "/_localstack/init": {"completed": stages, "scripts": []},
        "/_localstack/init/ready": {"completed": True, "scripts": []},
    }
    return {path: f"{json.dumps(document)}\n".encode() for path, document in documents.items()}
