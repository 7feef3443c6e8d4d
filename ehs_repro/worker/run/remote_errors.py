"""Passes exceptions from vLLM's other processes to the process that runs the case."""

import logging
import os
from typing import Any

from ...formats.events import Logged, Raised
from .. import blame
from ..compat import engine
from ..process import event_log


def relay_exceptions(driver: int) -> None:
    """Copy each exception that another vLLM process logs into the event log.

    vLLM logs an exception in the process where it occurs and forwards only its text, which is not
    enough to decide whose code raised it. `driver` is the pid of the process that runs the case.
    """
    make = logging.getLogRecordFactory()

    # Use a record factory, because vLLM's logging setup would remove a handler.
    def make_and_relay(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        error = record.exc_info and record.exc_info[1]
        if error and record.levelno >= logging.ERROR and os.getpid() != driver:
            event_log.emit(
                Logged(raised=blame.describe(error), is_refusal=engine.is_refusal(error))
            )
        return record

    logging.setLogRecordFactory(make_and_relay)


def first_cause(error: BaseException) -> tuple[Raised, bool]:
    """Return the root cause of `error`, and whether it is vLLM rejecting its arguments.

    The root cause is the first exception that another process logged, or else `error` itself.
    """
    for event in event_log.read():
        if isinstance(event, Logged):
            return event.raised.changed(rank=event.rank), event.is_refusal
    return blame.describe(error), engine.is_refusal(error)
