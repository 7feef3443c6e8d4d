"""Has the target's vLLM parse `vllm serve` arguments."""

import time
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..protocol import ARGUMENTS, ParsedArguments, ParseJob
from .child import EndedError
from .workers import Workers


def parse_serve_arguments(workers: Workers, arguments: list[str], timeout: float) -> dict[str, Any]:
    child = workers.start(workers.directory / "arguments.log")
    try:
        child.send(ParseJob(arguments=arguments, directory=str(Path.cwd())))
        line = child.next_marked_line(time.monotonic() + timeout)
    except (EndedError, TimeoutError) as error:
        raise InputError(f"vLLM's parser gave no answer (log: {child.log}).") from error
    finally:
        child.close()
    parsed = ParsedArguments.model_validate_json(line.removeprefix(ARGUMENTS))
    if parsed.error:
        raise InputError(f"vLLM {workers.target.version} refuses the arguments: {parsed.error}")
    return parsed.given
