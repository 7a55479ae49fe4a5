"""Redrive policies and message move tasks."""

import json

from queue_runtime._model.clock import ManualClock
from tests.support.server import ServerThread
from tests.support.sqs_frontend import SqsQueue, eventually, refused, sqs_client, string


def dead_letter(source, target, bodies, group=None):
    source.redrive_to(target)
    for body in bodies:
        source.send(body, group)
    while source.receive(VisibilityTimeout=0):
        pass


def latest_task(queue):
    return queue.client.list_message_move_tasks(SourceArn=queue.arn)["Results"][0]


def task_in(queue, status):
    return eventually(lambda: (task := latest_task(queue))["Status"] == status and task)


def test_a_message_moves_at_the_receive_after_its_last(sqs, standard, sqs_clock):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead, 2)
    sent = standard.send(MessageAttributes={"n": string("1", "Number.int")})
    for _ in range(2):
        [original] = standard.receive()
        sqs_clock.advance(30)
    assert (standard.counts(), dead.counts()) == ((1, 0, 0), (0, 0, 0))
    assert standard.receive() == []

    [message] = dead.receive()
    assert message["MessageId"] == sent["MessageId"]
    assert message["MessageAttributes"] == original["MessageAttributes"]
    assert message["Attributes"]["ApproximateReceiveCount"] == "3"
    assert message["Attributes"]["SentTimestamp"] == original["Attributes"]["SentTimestamp"]
    assert message["Attributes"]["DeadLetterQueueSourceArn"] == standard.arn
    assert dead.list_dead_letter_source_queues()["queueUrls"] == [standard.url]
    assert standard.list_dead_letter_source_queues()["queueUrls"] == []


def test_without_a_policy_a_message_is_delivered_for_ever(sqs, standard):
    standard.redrive_to(SqsQueue.create(sqs))
    standard.set_queue_attributes(Attributes={"RedrivePolicy": ""})
    standard.send()
    assert all(standard.receive(VisibilityTimeout=0) for _ in range(12))


def test_dead_lettering_unblocks_a_group(sqs, fifo):
    dead = SqsQueue.create(sqs, fifo=True)
    fifo.redrive_to(dead)
    fifo.send("poison", "g")
    fifo.send("next", "g")
    fifo.hide(fifo.receive(1)[0], 0)
    assert fifo.bodies() == ["next"]
    [message] = dead.receive()
    assert message["Attributes"]["MessageGroupId"] == "g"
    assert message["Attributes"]["MessageDeduplicationId"] == message["MessageId"]


def test_bad_redrive_policies(sqs, standard, fifo):
    dead = SqsQueue.create(sqs)
    for policy in [
        {"deadLetterTargetArn": dead.arn},
        {"maxReceiveCount": 1},
        {"deadLetterTargetArn": dead.arn, "maxReceiveCount": 0},
        {"deadLetterTargetArn": dead.arn, "maxReceiveCount": 1001},
        {"deadLetterTargetArn": dead.arn, "maxReceiveCount": True},
        {"deadLetterTargetArn": dead.name, "maxReceiveCount": 1},
        {"deadLetterTargetArn": dead.arn + "x", "maxReceiveCount": 1},
        {"deadLetterTargetArn": fifo.arn, "maxReceiveCount": 1},
    ]:
        with refused("InvalidParameterValue", "RedrivePolicy"):
            standard.set_queue_attributes(Attributes={"RedrivePolicy": json.dumps(policy)})
    assert "RedrivePolicy" not in standard.attributes()


def test_a_dead_letter_queue_chooses_its_sources(sqs, standard):
    allow = {"redrivePermission": "byQueue", "sourceQueueArns": [standard.arn]}
    dead = SqsQueue.create(sqs, RedriveAllowPolicy=json.dumps(allow))
    standard.redrive_to(dead)
    with refused("InvalidParameterValue", "RedriveAllowPolicy"):
        SqsQueue.create(sqs).redrive_to(dead)


def test_dead_letters_wait_for_a_deleted_dead_letter_queue_to_return(sqs, standard):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead)
    dead.delete_queue()
    standard.send()
    assert standard.bodies(VisibilityTimeout=0) == ["hello"]
    assert standard.bodies() == []
    sqs.create_queue(QueueName=dead.name)
    assert eventually(dead.bodies) == ["hello"]


def test_a_task_returns_each_message_to_its_own_source(sqs, standard):
    other, dead = SqsQueue.create(sqs), SqsQueue.create(sqs)
    dead_letter(standard, dead, "ab")
    dead_letter(other, dead, "c")
    sqs.start_message_move_task(SourceArn=dead.arn)
    task = task_in(dead, "COMPLETED")

    assert task["ApproximateNumberOfMessagesMoved"] == 3
    assert task["ApproximateNumberOfMessagesToMove"] == 3
    assert not {"TaskHandle", "DestinationArn"} & set(task)
    assert (dead.bodies(), other.bodies()) == ([], ["c"])
    returned = standard.receive()
    assert [message["Body"] for message in returned] == ["a", "b"]
    assert returned[0]["Attributes"]["ApproximateReceiveCount"] == "1"
    assert "DeadLetterQueueSourceArn" not in returned[0]["Attributes"]


def test_a_fifo_task_keeps_order_and_is_not_deduplicated(sqs, fifo):
    dead = SqsQueue.create(sqs, fifo=True)
    dead_letter(fifo, dead, "abc", "g")
    sqs.start_message_move_task(SourceArn=dead.arn, DestinationArn=fifo.arn)
    assert task_in(dead, "COMPLETED")["DestinationArn"] == fifo.arn
    assert fifo.bodies() == ["a", "b", "c"]


def test_a_task_keeps_to_its_rate_and_can_be_cancelled(sqs, standard, sqs_clock):
    dead = SqsQueue.create(sqs)
    dead_letter(standard, dead, "abcdefg")
    arguments = {"SourceArn": dead.arn, "MaxNumberOfMessagesPerSecond": 2}
    handle = sqs.start_message_move_task(**arguments)["TaskHandle"]
    eventually(lambda: standard.counts()[0] == 2)
    assert latest_task(dead)["TaskHandle"] == handle
    with refused("InvalidParameterValue", "already a task running"):
        sqs.start_message_move_task(**arguments)
    sqs_clock.advance(1)
    eventually(lambda: standard.counts()[0] == 4)

    assert sqs.cancel_message_move_task(TaskHandle=handle)["ApproximateNumberOfMessagesMoved"] == 4
    sqs_clock.advance(5)
    assert latest_task(dead)["Status"] == "CANCELLED"
    assert (standard.counts()[0], dead.counts()[0]) == (4, 3)
    with refused("ResourceNotFoundException"):
        sqs.cancel_message_move_task(TaskHandle=handle)

    sqs.start_message_move_task(SourceArn=dead.arn)
    task_in(dead, "COMPLETED")
    tasks = sqs.list_message_move_tasks(SourceArn=dead.arn, MaxResults=10)["Results"]
    assert [task["ApproximateNumberOfMessagesMoved"] for task in tasks] == [3, 4]


def test_a_task_fails_when_its_destination_goes(sqs, standard, sqs_clock):
    dead, destination = SqsQueue.create(sqs), SqsQueue.create(sqs)
    dead_letter(standard, dead, "abc")
    sqs.start_message_move_task(
        SourceArn=dead.arn, DestinationArn=destination.arn, MaxNumberOfMessagesPerSecond=1
    )
    eventually(lambda: destination.counts()[0] == 1)
    destination.delete_queue()
    sqs_clock.advance(1)
    assert task_in(dead, "FAILED")["FailureReason"] == "AWS.SimpleQueueService.NonExistentQueue"
    assert dead.bodies() == ["b", "c"]


def test_a_task_fails_on_a_message_with_no_source(sqs, standard):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead)
    dead.send("sent directly")
    sqs.start_message_move_task(SourceArn=dead.arn)
    assert task_in(dead, "FAILED")["FailureReason"] == "CouldNotDetermineMessageSource"
    assert dead.bodies() == ["sent directly"]


def test_bad_tasks(sqs, standard, fifo):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead)
    for fields, code in [
        ({"SourceArn": standard.arn}, "InvalidParameterValue"),
        ({"SourceArn": "nonsense"}, "InvalidParameterValue"),
        ({"SourceArn": dead.arn + "x"}, "ResourceNotFoundException"),
        ({"DestinationArn": dead.arn + "x"}, "ResourceNotFoundException"),
        ({"DestinationArn": dead.arn}, "InvalidParameterValue"),
        ({"DestinationArn": fifo.arn}, "InvalidParameterValue"),
        ({"MaxNumberOfMessagesPerSecond": 501}, "InvalidParameterValue"),
    ]:
        with refused(code):
            sqs.start_message_move_task(**{"SourceArn": dead.arn} | fields)
    with refused("InvalidParameterValue", "TaskHandle"):
        sqs.cancel_message_move_task(TaskHandle="nonsense")


def test_a_task_survives_a_restart(tmp_path):
    clock, database = ManualClock(), f"sqlite:///{tmp_path}/queues.db"
    with ServerThread(clock=clock, database=database) as server:
        sqs = sqs_client(server.url)
        source, dead = SqsQueue.create(sqs), SqsQueue.create(sqs)
        dead_letter(source, dead, "abcd")
        sqs.start_message_move_task(SourceArn=dead.arn, MaxNumberOfMessagesPerSecond=2)
        eventually(lambda: source.counts()[0] == 2)
    clock.advance(1)
    with ServerThread(clock=clock, database=database) as server:
        source.client = dead.client = sqs_client(server.url)
        eventually(lambda: source.counts()[0] == 4)
        assert task_in(dead, "COMPLETED")["ApproximateNumberOfMessagesMoved"] == 4
        assert source.bodies() == list("abcd")


def test_two_servers_running_one_task_move_each_message_once(tmp_path):
    clock, database = ManualClock(), f"sqlite:///{tmp_path}/queues.db"
    with ServerThread(clock=clock, database=database) as server:
        sqs = sqs_client(server.url)
        source, dead = SqsQueue.create(sqs), SqsQueue.create(sqs)
        dead_letter(source, dead, "abcdefgh")
        sqs.start_message_move_task(SourceArn=dead.arn, MaxNumberOfMessagesPerSecond=1)
        with ServerThread(clock=clock, database=database):
            for moved in range(1, 9):
                eventually(lambda expected=moved: source.counts()[0] == expected)
                clock.advance(1)
            assert task_in(dead, "COMPLETED")["ApproximateNumberOfMessagesMoved"] == 8
        assert source.bodies() == list("abcdefgh")


def test_a_policy_reads_back_compact(sqs, standard):
    dead = SqsQueue.create(sqs)
    standard.redrive_to(dead, "3")
    expected = f'{{"deadLetterTargetArn":"{dead.arn}","maxReceiveCount":3}}'
    assert standard.attributes()["RedrivePolicy"] == expected


def test_a_queue_that_is_its_own_dead_letter_queue_keeps_delivering(sqs, standard):
    standard.redrive_to(SqsQueue.create(sqs))
    standard.redrive_to(standard)
    policy = json.loads(standard.attributes()["RedrivePolicy"])
    assert policy == {"deadLetterTargetArn": standard.arn, "maxReceiveCount": 1}
    assert standard.list_dead_letter_source_queues()["queueUrls"] == [standard.url]
    standard.send()
    assert all(standard.receive(VisibilityTimeout=0) for _ in range(20))
    standard.set_queue_attributes(Attributes={"RedrivePolicy": ""})
    assert "RedrivePolicy" not in standard.attributes()
