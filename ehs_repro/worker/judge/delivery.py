"""Whether a client could read a file, and whether it has the form that clients expect."""

import torch

from ..compat.storage import KEYS
from .records import RequestRecord, Run, Saved


def check_protocol(run: Run, record: RequestRecord, saved: Saved) -> None:
    first, last = saved.first, saved.last
    if last is None:
        return
    if record.finished and not saved.was_told and last.digest:
        run.report(
            record, "missing-path", "its states were saved, but its reply does not say where"
        )
    elif record.finished and record.spec.own_path and "-chosen" not in (saved.path or ""):
        run.note("The connector did not save a request where it asked.")
    if last.lock == "held":
        run.report(record, "lock-held", "its lock is never released, so a client waits for ever")
    if first is None:
        return
    if first.lock == "missing" or last.lock == "missing":
        when = "when its path was returned" if first.lock == "missing" else "after the write"
        text = f"its lock file did not exist {when}, and vLLM's own reader opens it unasked"
        run.report(record, "missing-lock", text)
    elif last.digest and first.digest != last.digest:
        moment = "its lock was granted" if first.lock == "granted" else "its path was returned"
        state = "was still to be changed" if first.digest else "did not exist yet"
        run.report(record, "unfinished-file", f"when {moment}, its file {state}")


def check_failed_write(run: Run, record: RequestRecord, saved: Saved | None) -> None:
    """The client of a request that the storage did not take has to be told."""
    if saved and saved.unreadable:
        run.report(record, "unfinished-file", "the failure has left a broken file behind")
    elif not record.finished:
        run.note("When the storage fails, the engine stops, and its clients get an error.")
    elif saved and saved.was_told:
        text = "its write failed, but its reply names the file, and has no error"
        run.report(record, "missing-file", text, detail="named-in-reply")
    else:
        run.note("When the storage fails, the reply names no path.")


def check_format(run: Run, record: RequestRecord, saved: Saved, dtype: torch.dtype) -> bool:
    """Before any cast. Says whether the values can still be compared."""
    tensors = saved.tensors or {}
    if set(tensors) != set(KEYS):
        run.report(record, "wrong-format", f"its keys are {sorted(tensors)}, not {sorted(KEYS)}")
    comparable = set(KEYS) <= set(tensors)
    for key, right, rank in zip(KEYS, (dtype, torch.int64), (3, 1), strict=True):
        if (tensor := tensors.get(key)) is None:
            continue
        # An outside connector has a format of its own; only its values have to be right.
        of_a_kind = saved.is_outside and tensor.is_floating_point() == right.is_floating_point
        if tensor.dtype != right and not of_a_kind:
            names = (str(each).removeprefix("torch.") for each in (tensor.dtype, right))
            text = "its {} are {}, not {}".format(key, *names)
            run.report(record, "wrong-format", text, detail="token-ids" if rank == 1 else None)
        if tensor.dim() != rank and not (saved.is_outside and rank == 1):
            text = f"its {key} have shape {list(tensor.shape)}, with {tensor.dim()} axes for {rank}"
            run.report(record, "wrong-shape", text)
            comparable = False
    return comparable
