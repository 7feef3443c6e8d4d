"""The pytest plugin behind `pytest --virtual-gpu`. Without that flag, the plugin does nothing."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from .environment import GPU_MODELS, gpu_model, restart_on_virtual_gpu
from .installing import is_active


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("virtual-gpu")
    group.addoption(
        "--virtual-gpu",
        action="store_true",
        help="Run the tests on a virtual GPU, which emulates an NVIDIA GPU on the CPU.",
    )
    group.addoption(
        "--virtual-gpu-card",
        choices=GPU_MODELS,
        help="The GPU model that --virtual-gpu emulates. Default: l40s.",
    )


# As the outermost wrapper, this runs before pytest redirects the standard streams.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    """Restart pytest on the virtual GPU if --virtual-gpu was given and is not yet in effect."""
    options = early_config.known_args_namespace
    if options.virtual_gpu and not is_active():
        program = Path(sys.argv[0])
        if {"pytest", "py.test"}.isdisjoint((program.name, program.parent.name)):
            raise pytest.UsageError(
                "--virtual-gpu has to restart Python, and can do so only when pytest is started "
                "as `pytest` or `python -m pytest`. "
                f"Run `python -m ehs_repro.virtual_gpu {program}` instead."
            )
        restart_on_virtual_gpu(sys.orig_argv[1:], options.virtual_gpu_card)
    yield


def pytest_report_header(config: pytest.Config) -> str | None:
    return f"virtual GPU: {gpu_model()}" if config.option.virtual_gpu else None
