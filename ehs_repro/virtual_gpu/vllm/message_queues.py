"""The queues between vLLM's engine and its ranks."""

import time
from types import ModuleType
from typing import Any

from ..cuda.races import clocks
from ..cuda.races.clocks import host_clocks
from ..replacing import around, replace, when_imported


def _send_clock(enqueue: Any, queue: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
    """One thread of a rank waits for a step, and another hears of it only through the engine."""
    return enqueue(
        queue,
        (host_clocks.thread.clock, message) if host_clocks.is_on else message,
        *args,
        **kwargs,
    )


def _receive_clock(dequeue: Any, queue: Any, *args: Any, **kwargs: Any) -> Any:
    message = dequeue(queue, *args, **kwargs)
    if host_clocks.is_on:
        clock, message = message
        clocks.join(host_clocks.thread.clock, clock)
    return message


def _prepare(module: ModuleType) -> None:
    # A reader would keep a core busy for a second after each message.
    replace(module, sched_yield=lambda: time.sleep(0.001))
    around(module.MessageQueue, "enqueue")(_send_clock)
    around(module.MessageQueue, "dequeue")(_receive_clock)


def install() -> None:
    when_imported("vllm.distributed.device_communicators.shm_broadcast")(_prepare)
