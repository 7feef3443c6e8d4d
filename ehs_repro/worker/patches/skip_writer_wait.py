"""Fault: make the connector save hidden states without waiting for their copy from the GPU.

The case `race-arrivals` detects this fault.
"""

from ehs_repro.worker.planting import connector, rewrite

rewrite(connector(), "_write_tensors", {"event.synchronize()": "pass"})
