"""Checks that a client could read each saved file, and that the file has the expected format."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from ...formats.events import Event, FileSaved
from ...results import Finding
from ..compat.storage import KEYS
from .records import RequestRecord, Run, Saved


def _report_ignored_path(run: Run, record: RequestRecord) -> None:
    """Report a file that is not where its request asked. Only some engines promise that."""
    if "custom-paths" not in run.settings:
        run.note("The connector did not save to the hidden_states_path that a request asked for.")
    else:
        text = "there is no file at the hidden_states_path that the request asked for"
        run.report(record, "missing-file", text)


def check_protocol(run: Run, record: RequestRecord, saved: Saved) -> None:
    """Report faults in how a request's saved hidden-states file reaches the client.

    These are a response without the file's path, a .lock file that is missing or never released,
    and a file that the client can read before it is completely written.
    """
    first, last = saved.first, saved.last
    if last is None:
        return
    if record.finished and not saved.was_path_reported and last.digest:
        run.report(
            record,
            "missing-path",
            "the hidden states were saved, but the response does not give the file's path",
        )
    elif record.finished and record.spec.own_path and "-chosen" not in (saved.path or ""):
        _report_ignored_path(run, record)
    if record.spec.forbidden_path and "-chosen" in (saved.path or ""):
        text = "the file was saved at the client's own path, although allow_custom_save_path is off"
        run.report(record, "forbidden-path", text)
    if last.lock == "held":
        text = "the lock on the saved file was never released, so a client would wait forever"
        run.report(record, "lock-held", text)
    if first is None:
        return
    if first.lock == "missing" or last.lock == "missing":
        when = "when vLLM returned the path" if first.lock == "missing" else "after the write"
        text = (
            f"the saved file's .lock file did not exist {when}, but vLLM's own reader always "
            "opens the .lock file"
        )
        run.report(record, "missing-lock", text)
    elif last.digest and first.digest != last.digest:
        moment = "the client got the lock" if first.lock == "granted" else "vLLM returned the path"
        state = "was not completely written" if first.digest else "did not exist yet"
        run.report(record, "unfinished-file", f"the hidden-states file {state} when {moment}")


def rewritten_files(events: Sequence[Event]) -> Iterator[Finding]:
    """Yield a finding if a file was written twice, as when every rank saves it.

    A client may read or delete a file as soon as the first write has released the lock.
    """
    writes = Counter(event.name for event in events if isinstance(event, FileSaved))
    if (most := max(writes.values(), default=0)) > 1:
        text = f"A file was written {most} times, so a client could read or delete it in between."
        yield Finding(kind="unfinished-file", message=text)


def check_failed_write(run: Run, record: RequestRecord, saved: Saved | None) -> None:
    """Check a request whose file write was made to fail, as on a full disk.

    It is a finding if an unreadable file remains, or if the response gives a path and no error.
    """
    if saved and saved.unreadable:
        run.report(record, "unfinished-file", "the failed write left an unreadable file behind")
    elif not record.finished:
        run.note(
            "Check passed: when saving the hidden states fails, the engine stops and its clients "
            "get an error."
        )
    elif saved and saved.was_path_reported:
        text = "saving the hidden states failed, but the response gives a file path and no error"
        run.report(record, "missing-file", text, detail="named-in-reply")
    else:
        run.note(
            "Check passed: when saving the hidden states fails, the response contains no file path."
        )


def check_format(run: Run, record: RequestRecord, saved: Saved, dtype: torch.dtype) -> bool:
    """Report wrong keys, dtypes or numbers of dimensions in a request's saved file.

    `dtype` is the dtype that the hidden states should have. Return True if the values can still be
    compared.
    """
    tensors = saved.tensors or {}
    if set(tensors) != set(KEYS):
        text = f"the saved file has the keys {sorted(tensors)}, but should have {sorted(KEYS)}"
        run.report(record, "wrong-format", text)
    comparable = set(KEYS) <= set(tensors)
    for key, right, dimensions in zip(KEYS, (dtype, torch.int64), (3, 1), strict=True):
        if (tensor := tensors.get(key)) is None:
            continue
        # An external connector may use its own format. Only its values have to be right.
        is_acceptable_dtype = (
            saved.is_external and tensor.is_floating_point() == right.is_floating_point
        )
        if tensor.dtype != right and not is_acceptable_dtype:
            names = (str(each).removeprefix("torch.") for each in (tensor.dtype, right))
            text = "the saved {} are {}, but should be {}".format(key, *names)
            run.report(
                record, "wrong-format", text, detail="token-ids" if dimensions == 1 else None
            )
        if tensor.dim() != dimensions and not (saved.is_external and dimensions == 1):
            text = f"the saved {key} have shape {list(tensor.shape)}, but should be {dimensions}-D"
            run.report(record, "wrong-shape", text)
            comparable = False
    return comparable
