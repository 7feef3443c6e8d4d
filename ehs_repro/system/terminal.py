"""Sets up the standard streams and the signals of the command-line process."""

import errno
import io
import signal
import sys
from typing import Any

from .redaction import redact


class _BrokenPipeTolerantFile(io.FileIO):
    """An output file that discards writes once its pipe or terminal has closed."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                # EPIPE means a closed pipe, and EIO a closed terminal.
                raise
            return len(data)


class _RedactingStream(io.TextIOWrapper):
    """A text stream that hides secrets in everything written to it."""

    def write(self, text: str) -> int:
        # Bytes must still raise TypeError, because Click writes bytes to detect whether a stream is
        # binary.
        super().write(redact(text) if isinstance(text, str) else text)
        return len(text)


def wrap_standard_streams() -> None:
    """Redact secrets on stdout and stderr, and keep running if their reader goes away."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_BrokenPipeTolerantFile(stream.fileno(), "w", closefd=False))
            text = _RedactingStream(raw, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)


def interrupt_on_signals() -> None:
    """Make SIGTERM and SIGHUP act like Ctrl-C, so that a stopped run still writes its reports.

    SIGHUP stays ignored under nohup.
    """
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    for number in signals:
        signal.signal(number, signal.default_int_handler)
