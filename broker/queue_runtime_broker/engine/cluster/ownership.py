"""Which node owns a queue.

This is rendezvous hashing: the node with the highest hash of its own name and the queue's wins. A
node that joins or leaves therefore moves only the queues that it wins or had won.
"""

from collections.abc import Iterable
from hashlib import blake2b

from queue_runtime_broker.engine import names


def owner_of(queue: str, nodes: Iterable[str]) -> str | None:
    """A subscription's queue has the owner of its topic, since a publish commits to both."""
    topic, is_subscription, _ = queue.partition("/subscriptions/")
    key = names.with_topic_prefix(topic) if is_subscription else queue

    def score(node: str) -> bytes:
        return blake2b(f"{node}\0{key}".encode(errors="surrogatepass"), digest_size=8).digest()

    return max(nodes, key=score, default=None)
