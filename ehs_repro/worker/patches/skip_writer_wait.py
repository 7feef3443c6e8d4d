"""Fault: the connector's writer thread saves the states without waiting for their copy.

The case `race-arrivals` detects this fault.
"""

from ehs_repro.worker.planting import connector, rewrite

rewrite(connector(), "_write_tensors", {"event.synchronize()": "pass"})
