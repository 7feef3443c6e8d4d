"""Uses the functions with which vLLM lets a client read and delete a saved file."""

import fcntl
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from safetensors.torch import save_file

from ....formats.events import ReaderChecked
from ...compat import storage
from ...process.event_log import emit

_SECONDS_LOCKED = 0.05


def check_vllm_reader(directory: Path) -> None:
    """Have vLLM read a file whose lock is held for a moment and then delete it, and log the result.

    The file is made for this purpose, so that the run's own files are kept.
    """
    module = storage.connector_module()
    with tempfile.TemporaryDirectory(dir=directory) as folder, ThreadPoolExecutor(1) as client:
        path = Path(folder, "locked.safetensors")
        save_file({key: torch.zeros(1) for key in storage.KEYS}, path)
        lock_path = storage.lock_of(path)
        assert lock_path, "every release on which invariants are checked has lock files"
        with lock_path.open("wb") as lock:  # Closing it releases the lock.
            fcntl.flock(lock, fcntl.LOCK_EX)
            reading = client.submit(module.load_hidden_states, str(path))
            waited = not wait([reading], _SECONDS_LOCKED).done
        reading.result()
        module.cleanup_hidden_states(str(path), keep_hidden_states=True)
        if kept := path.exists():
            module.cleanup_hidden_states(str(path))
        left = len([*path.parent.iterdir()])
        emit(ReaderChecked(waited_for_lock=waited, kept_file_on_request=kept, files_left=left))
