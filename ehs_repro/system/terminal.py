"""Sets up the standard streams and the signals of the command-line process."""

import errno
import io
import signal
import sys
from typing import Any

from .redaction import redact


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # A closed pipe, a closed terminal.
                raise
            return len(data)


class _Redacting(io.TextIOWrapper):
    def write(self, text: str) -> int:
        # Click tells a text stream from a binary one by whether it refuses bytes.
        super().write(redact(text) if isinstance(text, str) else text)
        return len(text)


def wrap_standard_streams() -> None:
    """Redact secrets on stdout and stderr, and let a run finish after its reader has gone."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
            text = _Redacting(raw, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)


def interrupt_on_signals() -> None:
    """Each then ends a run as Ctrl-C does, with its reports."""
    endings = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        endings.append(signal.SIGHUP)
    for ending in endings:
        signal.signal(ending, signal.default_int_handler)
