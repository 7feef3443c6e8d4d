"""The schema of a case's `[serve]` table, which holds a user's own `vllm serve` arguments."""

from .tables import Table


class ServeLine(Table):
    """Arguments that the server gets as written, except where the case's other keys differ."""

    arguments: list[str]
    directory: str = "."
    """The folder from which relative paths in `arguments` start."""
    left_out: list[str] = []
    """The arguments to reset to vLLM's defaults, under names such as `api_key`."""
