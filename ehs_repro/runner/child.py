"""The controller's end of one worker process: its input, its output and its life."""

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
    """The process closed its output."""


class FloodError(Exception):
    """The process printed more than MAX_OUTPUT_BYTES for one request."""


class Child:
    def __init__(
        self, stdin: int, output: int, lifeline: int, log: Path, status: Callable[[], int | None]
    ) -> None:
        self.log = log
        self._stdin = os.fdopen(stdin, "wb")
        self._output = os.fdopen(output, "rb", buffering=0)
        self._lifeline = os.fdopen(lifeline, "wb")
        self._log = log.open("ab", buffering=0)
        self._status = status
        self._killing = threading.Lock()
        self._unfinished = bytearray()
        self._marked: deque[str] = deque()
        self._printed = 0

    @property
    def closed(self) -> bool:
        return self._output.closed

    def send(self, message: BaseModel) -> None:
        self._printed = 0
        with suppress(BrokenPipeError):  # The next read reports the death, and with its status.
            self._stdin.write(message.model_dump_json().encode() + b"\n")
            self._stdin.flush()

    def next_marked_line(self, deadline: float) -> str:
        """Everything else goes only to the log."""
        while not self._marked:
            wait = deadline - time.monotonic()
            if wait <= 0 or not select.select([self._output], [], [], wait)[0]:
                raise TimeoutError
            self._take(self._output.read(1 << 16))
        return self._marked.popleft()

    def _take(self, chunk: bytes) -> None:
        if not chunk:
            raise EndedError
        self._printed += len(chunk)
        if self._printed > MAX_OUTPUT_BYTES:
            raise FloodError
        self._unfinished += chunk
        if b"\n" in chunk:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            self._write_log(b"\n".join([*lines, b""]))
            self._marked += (
                line.decode(errors="replace") for line in lines if line.startswith(_MARKER)
            )

    def _write_log(self, whole_lines: bytes | bytearray) -> None:
        """A secret may be split between two chunks, so only whole lines can be redacted."""
        text = whole_lines.decode(errors="surrogateescape")
        self._log.write(redact(text).encode(errors="surrogateescape"))

    def kill(self) -> None:
        """Safe from any thread. Takes whatever the process started with it."""
        with self._killing:
            self._lifeline.close()

    def close(self) -> int | None:
        """The exit status, if it can be known. Negative for a signal."""
        if self.closed:
            return None
        self.kill()
        with suppress(BrokenPipeError):
            self._stdin.close()
        self._output.close()
        with suppress(OSError), self._log:
            self._write_log(self._unfinished)
        return self._status()
