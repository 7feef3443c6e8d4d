"""Fault: the connector's writer does not wait for the copy that it saves."""

from ehs_repro.worker.planting import connector, rewrite

rewrite(connector(), "_write_tensors", {"event.synchronize()": "pass"})
