"""Makes vLLM's shared-memory message queues sleep while idle, and support the race checker.

With the checker on, each message carries the sender's vector clock, which says which kernel
launches the sender has waited for.
"""

import time
from types import ModuleType
from typing import Any

from ..cuda.races import clocks
from ..cuda.races.clocks import host_clocks
from ..replacing import around, replace, when_imported


def _send_clock(enqueue: Any, queue: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap MessageQueue.enqueue, to send the thread's vector clock if the race checker is on.

    One thread of a rank can wait for a step, while another learns that the step has finished only
    through a message from the engine. Without the clock, that would be reported as a race.
    """
    return enqueue(
        queue,
        (host_clocks.thread.clock, message) if host_clocks.is_on else message,
        *args,
        **kwargs,
    )


def _receive_clock(dequeue: Any, queue: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap MessageQueue.dequeue, to merge the sender's vector clock into this thread's clock."""
    message = dequeue(queue, *args, **kwargs)
    if host_clocks.is_on:
        clock, message = message
        clocks.join(host_clocks.thread.clock, clock)
    return message


def _prepare(module: ModuleType) -> None:
    # Without a sleep, a reader would spin on a CPU core for a second after each message.
    replace(module, sched_yield=lambda: time.sleep(0.001))
    around(module.MessageQueue, "enqueue")(_send_clock)
    around(module.MessageQueue, "dequeue")(_receive_clock)


def install() -> None:
    when_imported("vllm.distributed.device_communicators.shm_broadcast")(_prepare)
