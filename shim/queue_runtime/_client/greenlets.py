"""Sharing a thread with gevent.

After `patch_all()` a thread is a greenlet, but asyncio records the running loop for the whole
system thread. Every greenlet would then seem to be inside our loop, and Django would refuse its
queries. So the record is taken away whenever a greenlet yields, and given back when it resumes.
"""

import asyncio
import sys
from typing import Any
from weakref import WeakKeyDictionary


def threads_are_greenlets() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def keep_loops_to_their_greenlets() -> None:
    import gevent
    import greenlet

    hub = gevent.get_hub()
    suspended: WeakKeyDictionary[object, asyncio.AbstractEventLoop] = WeakKeyDictionary()

    def on_switch(event: Any, greenlets: Any) -> None:
        origin, target = greenlets
        # gevent always switches through its hub. SQLAlchemy's own switches stay inside a loop.
        if target is hub:
            if (running := asyncio._get_running_loop()) is not None:
                suspended[origin] = running
                asyncio._set_running_loop(None)
        elif origin is hub and (resumed := suspended.pop(target, None)) is not None:
            asyncio._set_running_loop(resumed)
        if earlier_tracer is not None:
            earlier_tracer(event, greenlets)

    earlier_tracer = greenlet.gettrace()
    greenlet.settrace(on_switch)
