"""Fault: make the connector save an aborted request's cache blocks in reverse order.

The case `abort-decoding` detects this fault.
"""

from typing import Any

from vllm.v1.request import RequestStatus

from ehs_repro.worker.planting import around, connector


@around(connector(), "request_finished")
def reverse(finish: Any, instance: Any, request: Any, blocks: list[int]) -> Any:
    aborted = request.status == RequestStatus.FINISHED_ABORTED
    return finish(instance, request, blocks[::-1] if aborted else blocks)
