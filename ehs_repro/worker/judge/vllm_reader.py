"""Judges the functions with which vLLM lets a client read and delete a saved file."""

from collections.abc import Iterator

from ...formats.events import ReaderChecked
from ...results import Finding, counted


def reader_faults(checked: ReaderChecked) -> Iterator[Finding]:
    """Yield a finding if the reader ignored the writer's lock, or if the cleanup went wrong."""
    if not checked.waited_for_lock:
        text = "load_hidden_states read a file while its writer still held the lock."
        yield Finding(kind="unfinished-file", message=text, source="load_hidden_states")
    if not checked.kept_file_on_request:
        text = "cleanup_hidden_states deleted the saved file, although keep_hidden_states was set."
        yield Finding(kind="missing-file", message=text, source="cleanup_hidden_states")
    if checked.files_left:
        text = f"cleanup_hidden_states left {counted(checked.files_left, 'file')} behind."
        yield Finding(kind="leak", message=text, source="cleanup_hidden_states")
