"""Fault: the blocks of an aborted request are saved in reverse order."""

from typing import Any

from vllm.v1.request import RequestStatus

from ehs_repro.worker.planting import around, connector


@around(connector(), "request_finished")
def reverse(finish: Any, own: Any, request: Any, blocks: list[int]) -> Any:
    aborted = request.status == RequestStatus.FINISHED_ABORTED
    return finish(own, request, blocks[::-1] if aborted else blocks)
