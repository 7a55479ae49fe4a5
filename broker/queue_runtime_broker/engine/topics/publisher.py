"""Runs linked calls, adding a routing plan to each step that sends to a topic.

The plan says which streams the call needs, so it is made before the call is submitted. If the
topic's rules have changed by the time of the commit, the call is planned again.
"""

from typing import Any

from msgspec.structs import replace

from queue_runtime.errors import QueueNotFound, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.publishing import PublishDue
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.admission import Admission
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.topics.planning import Planner

_ATTEMPTS = 20


class Publisher:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, admission: Admission) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._admission = admission

    async def run_linked(self, linked: cmd.Linked, actor: str) -> list[Any]:
        if not any(names.is_topic(queue) for queue, _ in linked.steps):
            return await self._admission.run_linked(linked, actor)
        for _ in range(_ATTEMPTS):
            planned = await self._planned(linked)
            try:
                return await self._admission.run_linked(planned, actor)
            except cmd.RulesChanged:
                continue
            except QueueNotFound:
                # This raises if the missing queue is one that the caller named. If it is a
                # subscription's, the topic catches up, and the next plan leaves the queue out.
                for queue in sorted({step.queue for step in linked.steps}):
                    await self._admission.run(queue, cmd.Describe(), actor)
        raise Throttled("the topic's subscriptions kept changing under the call; try again")

    async def publish_due(
        self, topic: str, planner: Planner, due: dict[int, cmd.NewMessage]
    ) -> None:
        """Route messages that have waited in the topic, given by their sequence numbers."""
        plan = await planner.plan([planner.shared(each) for each in due.values()], list(due))
        steps = [cmd.Step(topic, PublishDue(list(due)))]
        try:
            await self._admission.run_linked(cmd.Linked(steps, fan_outs={0: plan}), "")
        except QueueNotFound:
            await self._admission.run(topic, cmd.Describe(), "")
            raise

    async def _planned(self, linked: cmd.Linked) -> cmd.Linked:
        steps, fan_outs = list(linked.steps), {}
        for index, (queue, command) in enumerate(steps):
            if names.is_topic(queue) and isinstance(command, cmd.Send):
                planner = await self.planner(queue)
                messages = [planner.shared(message) for message in command.new_messages]
                steps[index] = cmd.Step(queue, replace(command, new_messages=messages))
                fan_outs[index] = await planner.plan(messages)
        return replace(linked, steps=steps, fan_outs=fan_outs)

    async def planner(self, topic: str) -> Planner:
        return Planner(self._runtime, topic, await self.state_of(topic))

    async def latest_planner(self, topic: str) -> Planner:
        """For a plan that no commit will check. It first catches up with other processes."""
        await self._admission.run(topic, cmd.Describe(), "")
        return await self.planner(topic)

    async def state_of(self, topic: str) -> QueueState:
        """The topic's state in this process. It may be behind the log, or ahead of it."""
        stream = self._runtime.streams.get(topic)
        if stream is not None and stream.replica is not None:
            stream.mark_used(self._runtime.loop.time())
            return stream.replica.state
        async with self._scheduler.loaded(topic) as replica:
            return replica.state
