"""Reports the fusion passes and kernel backends that a rank used, and those that it was denied."""

import contextlib
from collections.abc import Iterator

from ...formats.events import CodePathsTaken
from ...virtual_gpu import code_paths
from ..compat.hooks import Worker
from ..process.event_log import emit


def watch_code_paths(worker: Worker, compiler_passes: set[str]) -> None:
    """Emit a `CodePathsTaken` event now, and again after each batch that adds to it.

    `compiler_passes` holds the names of the fusion passes that have matched in this process.
    """
    kernel_classes, latest = worker.kernel_classes(), None

    def report() -> None:
        nonlocal latest
        taken = CodePathsTaken(
            compiler_passes=sorted(compiler_passes),
            backends=sorted(kernel_classes | code_paths.library_kernels),
            not_exercised=sorted(code_paths.not_exercised),
        )
        if taken != latest:
            emit(latest := taken)

    @contextlib.contextmanager
    def reporting_after() -> Iterator[None]:
        yield
        report()

    report()
    worker.around_forward(reporting_after)
    worker.around_sampling(reporting_after)
