"""Reports the memory accesses of torch operators on CPU tensors to the race checker."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .access_log import Work, access_log
from .footprints import touched_by


def note_operator(work: Work, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Report the reads and writes of one torch operator call to the race checker.

    They are attributed to `work`, the kernel launch or host operation that made the call.
    """
    for storage, footprint, writes in touched_by(op, args, kwargs):
        access_log.note(work, storage, footprint, writes)


class AccessWatcher(TorchDispatchMode):
    """A dispatch mode that reports each torch operator's reads and writes to the race checker.

    They are attributed to `work`, the kernel launch or host operation that is running.
    """

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A copy that the host starts to or from the device is a launch on a stream. The launch
        # reports its own accesses, so they must not also count as the host's.
        is_launch = not self._work.stream_key and (
            "device" in (kwargs or {})
            or any(getattr(each, "is_cuda", False) for each in tree_leaves(args))
        )
        if not is_launch:
            note_operator(self._work, op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
