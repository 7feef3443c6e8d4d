"""Notes what the host tensors of a block of code touch, operator by operator."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .access_log import Work, access_log
from .footprints import touched_by


def note_operator(work: Work, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for storage, footprint, writes in touched_by(op, args, kwargs):
        access_log.note(work, storage, footprint, writes)


class Watcher(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The host's copy to or from the device is a launch, which notes itself.
        is_launch = not self._work.lane and (
            "device" in (kwargs or {})
            or any(getattr(each, "is_cuda", False) for each in tree_leaves(args))
        )
        if not is_launch:
            note_operator(self._work, op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
