"""Prepares what a job's KV connectors need: their imports, their store and their tolerance."""

import os
import sys
from pathlib import Path

import torch

from ...formats.protocol import Job
from ...system.variable_names import SCRATCH_VARIABLE
from ..blame import plugins
from ..compat import connectors, offloading
from ..errors import UnsupportedError
from ..models.base import Model
from ..process import mooncake_store, private_network

_ROUNDING_ERRORS = {"bfloat16": 2**-8, "fp8": 2**-4 + 2**-8}
"""The largest relative error of a conversion. An fp8 value is converted back to bfloat16."""
_NETWORK_CONNECTORS = ("FlexKV", "HF3FS", "LMCache", "Mooncake", "MoRIIO", "Nixl", "UMBP")
"""The beginnings of the names of vLLM's connectors that open sockets."""


def isolate(job: Job) -> None:
    """Enter a private network if one of the job's connectors opens sockets.

    Call this before any thread is started.
    """
    added = job.case.connector
    if job.uses_mooncake or (added and added.name.startswith(_NETWORK_CONNECTORS)):
        private_network.enter()


def allow_rounding(job: Job, model: Model) -> None:
    """Raise the model's tolerance for a connector that converts to a narrower type by design."""
    rounds_to = job.connector and job.connector.rounds_to
    is_lossless = rounds_to == "bfloat16" and model.dtype == torch.bfloat16
    if rounds_to and not is_lossless and job.tolerance is None and job.case.extracts:
        model.allow_tolerance(_ROUNDING_ERRORS[rounds_to])


def start_store(job: Job) -> None:
    """Start a Mooncake store if one of the job's connectors needs one."""
    if job.case.storage and job.connector and job.connector.uses_mooncake:
        raise UnsupportedError("the case makes file writes fail, but this connector writes no file")
    if job.uses_mooncake:
        mooncake_store.start(Path(job.directory))


def find_plugins(job: Job) -> None:
    """Make a custom connector importable, and mark it and vLLM's loaded plugins as under test."""
    if job.connector:
        sys.path += [path for path in job.connector.import_paths if path not in sys.path]
    plugins.mark_as_under_test(job.connector.module if job.connector else None)


def adapt_added_connector(job: Job) -> None:
    """Check that vLLM has the connector that the case adds, and make its runs repeatable."""
    if job.case.connector:
        connectors.require_registered(job.case.connector.name)
    if job.adds_a_connector:
        offloading.keep_cpu_cache_in(Path(os.environ[SCRATCH_VARIABLE]))
        offloading.wait_for_the_copy_thread()
