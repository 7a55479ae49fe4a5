"""The tests' moto must keep the promise of SQS on which the contract tests rely."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import moto


def test_moto_hands_a_message_to_only_one_of_several_receivers(monkeypatch):
    # Frequent thread switches make the race in moto's receive show in about one round of three.
    monkeypatch.setattr(moto, "_SERVE", f"import sys; sys.setswitchinterval(1e-5)\n{moto._SERVE}")
    with moto.moto_server() as endpoint, ThreadPoolExecutor(6) as pool:
        sqs = moto.bare_client(endpoint)

        def drain(url):
            bodies = []
            while batch := sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=3).get("Messages"):
                bodies += [int(message["Body"]) for message in batch]
            return bodies

        for number in range(10):
            queue = sqs.create_queue(
                QueueName=f"q{number}", Attributes={"VisibilityTimeout": "600"}
            )
            entries = [{"Id": str(n), "MessageBody": str(n)} for n in range(30)]
            for start in range(0, 30, 10):
                sqs.send_message_batch(QueueUrl=queue["QueueUrl"], Entries=entries[start:][:10])
            received = [n for got in pool.map(drain, [queue["QueueUrl"]] * 6) for n in got]
            assert sorted(received) == list(range(30))
