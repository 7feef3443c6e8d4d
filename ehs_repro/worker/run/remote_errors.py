"""Passes the exceptions of vLLM's other processes to the one that drives the case."""

import logging
import os
from typing import Any

from ...formats.events import Logged, Raised
from .. import blame
from ..compat import engine
from ..process import event_log


def relay_exceptions() -> None:
    """vLLM logs another process's exception there, and passes on only its text."""
    make, driver = logging.getLogRecordFactory(), os.getpid()

    def noting(*args: Any, **kwargs: Any) -> logging.LogRecord:  # vLLM would drop a handler.
        record = make(*args, **kwargs)
        error = record.exc_info and record.exc_info[1]
        if error and record.levelno >= logging.ERROR and os.getpid() != driver:
            event_log.emit(
                Logged(raised=blame.describe(error), is_refusal=engine.is_refusal(error))
            )
        return record

    logging.setLogRecordFactory(noting)


def first_cause(error: BaseException) -> tuple[Raised, bool]:
    """What lies behind an error that the driver has seen, and whether it is a refusal."""
    for event in event_log.read():
        if isinstance(event, Logged):
            return event.raised.changed(rank=event.rank), event.is_refusal
    return blame.describe(error), engine.is_refusal(error)
