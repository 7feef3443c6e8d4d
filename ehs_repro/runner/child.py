"""The command-line process's handle on one worker, a subprocess that runs vLLM."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ..system.redaction import redact

MAX_OUTPUT_BYTES = 64 << 20
_MARKER = b"[EHS_REPRO"


class EndedError(Exception):
    """The worker process closed its output, which normally means that it exited."""


class FloodError(Exception):
    """The worker process printed more than 64 MB (MAX_OUTPUT_BYTES) in reply to one message."""


class Child:
    """Sends messages to a worker process, reads and logs its output, and kills it.

    `stdin`, `output` and `lifeline` are pipe file descriptors that this object takes over. Closing
    `lifeline` kills the worker. `status` is a function that waits for the process and returns its
    exit status.
    """

    def __init__(
        self, stdin: int, output: int, lifeline: int, log: Path, status: Callable[[], int | None]
    ) -> None:
        self.log = log
        self._stdin = os.fdopen(stdin, "wb")
        self._output = os.fdopen(output, "rb", buffering=0)
        self._lifeline = os.fdopen(lifeline, "wb")
        self._log = log.open("ab", buffering=0)
        self._status = status
        self._kill_lock = threading.Lock()
        self._partial_line = bytearray()
        self._protocol_lines: deque[str] = deque()
        self._bytes_printed = 0

    @property
    def closed(self) -> bool:
        return self._output.closed

    def send(self, message: BaseModel) -> None:
        """Send a message to the worker as one line of JSON."""
        self._bytes_printed = 0
        with suppress(BrokenPipeError):
            # If the worker has died, the next read raises EndedError and the caller gets its
            # status.
            self._stdin.write(message.model_dump_json().encode() + b"\n")
            self._stdin.flush()

    def next_marked_line(self, deadline: float) -> str:
        """Return the worker's next line that starts with "[EHS_REPRO", logging all its output.

        Raise TimeoutError once `time.monotonic()` passes `deadline`, EndedError if the output ends,
        and FloodError if the worker prints too much.
        """
        while not self._protocol_lines:
            wait = deadline - time.monotonic()
            if wait <= 0 or not select.select([self._output], [], [], wait)[0]:
                raise TimeoutError
            self._consume(self._output.read(1 << 16))
        return self._protocol_lines.popleft()

    def _consume(self, chunk: bytes) -> None:
        """Log the complete lines in a chunk of output, and queue those that start "[EHS_REPRO"."""
        if not chunk:
            raise EndedError
        self._bytes_printed += len(chunk)
        if self._bytes_printed > MAX_OUTPUT_BYTES:
            raise FloodError
        self._partial_line += chunk
        if b"\n" in chunk:
            *lines, self._partial_line = self._partial_line.split(b"\n")
            self._write_log(b"\n".join([*lines, b""]))
            self._protocol_lines += (
                line.decode(errors="replace") for line in lines if line.startswith(_MARKER)
            )

    def _write_log(self, whole_lines: bytes | bytearray) -> None:
        """Append the worker's output to its log file, with secrets redacted.

        Pass only whole lines, because a secret that is split between two calls would not be
        redacted.
        """
        text = whole_lines.decode(errors="surrogateescape")
        self._log.write(redact(text).encode(errors="surrogateescape"))

    def kill(self) -> None:
        """Kill the worker's whole process group. This is safe to call from any thread."""
        with self._kill_lock:
            self._lifeline.close()

    def close(self) -> int | None:
        """Kill the worker, close its pipes, and return its exit status.

        The status is negative for a signal, and None if it is unknown or this was already closed.
        """
        if self.closed:
            return None
        self.kill()
        with suppress(BrokenPipeError):
            self._stdin.close()
        self._output.close()
        with suppress(OSError), self._log:
            self._write_log(self._partial_line)
        return self._status()
