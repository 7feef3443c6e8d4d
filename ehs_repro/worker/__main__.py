"""Entry point of a worker process, which imports vLLM and then runs jobs.

With no argument, the process runs one job. Given the file descriptor of a socket, it becomes a fork
server and forks one child for each job.
"""

import gc
import os
import sys
from pathlib import Path

from ..formats.protocol import BROKEN
from ..system import redaction, shared_memory
from ..system.variable_names import SCRATCH_VARIABLE
from .compat.preload import import_vllm, warm_up
from .process import subprocesses
from .process.fork_server import serve_forks


def _start_reference_server() -> None:
    """Fork the server that builds Transformers models, before importing vLLM modifies them."""
    # Import before the fork, so that the two processes pay for these imports only once.
    import transformers.models.llama.modeling_llama  # noqa: F401

    from .references import factory  # noqa: F401

    gc.freeze()
    gc.enable()
    subprocesses.start_reference_server()
    gc.disable()


redaction.remember_environment()
shared_memory.keep_in(Path(os.environ[SCRATCH_VARIABLE], "shared"))
try:
    import_vllm(_start_reference_server)
    from .run.child import run_job
except Exception as error:
    from .blame import describe

    if (raised := describe(error)).owner != "vllm":
        print(f"\n{BROKEN}{raised.model_dump_json()}", flush=True)
    raise

if len(sys.argv) > 1:
    warm_up()
    serve_forks(int(sys.argv[1]), run_job)
else:
    run_job()
os._exit(0)
