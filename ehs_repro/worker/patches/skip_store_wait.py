"""Fault: make SimpleCPUOffloadConnector copy blocks to the CPU without waiting for the model.

This reverts the wait that fixed https://github.com/vllm-project/vllm/issues/45704. The case
`offload-store-race` detects this fault.
"""

from vllm.v1.simple_kv_offload.copy_backend import DmaCopyBackend

from ehs_repro.worker.planting import rewrite

rewrite(DmaCopyBackend, "_copy_loop", {"stream.wait_event(wait_event)": "pass"})
