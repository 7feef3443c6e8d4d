"""Finds the packages that plug into vLLM, so that their errors are located in their own code.

They would otherwise count as libraries, whose errors are located in the line that called them.
"""

import importlib.metadata
import importlib.util
import os

from ...virtual_gpu import Role, declare_role


def mark_as_under_test(connector_module: str | None) -> None:
    """Mark the package of a custom connector, and of each plugin that VLLM_PLUGINS allows."""
    allowed = os.environ.get("VLLM_PLUGINS", "").split(",")
    entries = importlib.metadata.entry_points(group="vllm.general_plugins") if any(allowed) else ()
    modules = [entry.module for entry in entries if entry.name in allowed]
    modules += [connector_module] if connector_module else []
    for package in {module.partition(".")[0] for module in modules} - {"vllm"}:
        if spec := importlib.util.find_spec(package):
            for path in spec.submodule_search_locations or filter(None, [spec.origin]):
                declare_role(path, Role.INSTALLED_PLUGIN)
