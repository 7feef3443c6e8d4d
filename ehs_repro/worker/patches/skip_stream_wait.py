"""Fault: make the connector's copy stream start without waiting for the model's stream.

The patch also removes the step's wait for the drafter's stream, which would hide the fault. The
case `race-arrivals` detects this fault.
"""

from ehs_repro.worker.planting import connector, rewrite, skip_the_wait_for_the_drafter

rewrite(connector(), "_submit_async_write", {"copy_stream.wait_event(ready_event)": "pass"})
skip_the_wait_for_the_drafter()
