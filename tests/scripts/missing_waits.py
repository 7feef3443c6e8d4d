"""A patch that removes one stream or event synchronization from the newest vLLM.

Tests select which one by prepending `WAIT = "name"` to a copy of this file.
"""

from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.buffer_utils import UvaBufferPool

from ehs_repro.worker.planting import around, connector, rewrite, skip_the_wait_for_the_drafter

EDITS = {
    "ready-record": (connector(), "_submit_async_write", {"ready_event.record()": "pass"}),
    "done-record": (connector(), "_submit_async_write", {"copy_done.record(copy_stream)": "pass"}),
    "done-query": (connector(), "get_finished", {"not event.query()": "False"}),
    "done-answer": (connector(), "get_finished", {"not event.query()": "event.query() is None"}),
    "output-wait": (AsyncOutput, "get_output", {"self.copy_event.synchronize()": "pass"}),
    "output-stream": (AsyncOutput, "__init__", {"copy_stream.wait_stream(main_stream)": "pass"}),
}

if (wait := globals()["WAIT"]) == "one-buffer":
    around(UvaBufferPool, "__init__")(
        lambda make, pool, size, dtype, *_, **__: make(pool, size, dtype, 1)
    )
else:
    rewrite(*EDITS[wait])
if wait == "ready-record":
    skip_the_wait_for_the_drafter()
