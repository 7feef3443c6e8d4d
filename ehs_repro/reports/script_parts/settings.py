"""Type declarations for the constants that `reports/script.py` writes into each script."""

from typing import Any

REFERENCE: str
"""The name of the model's class in Transformers."""
CONFIG: dict[str, Any]
ENGINE: dict[str, Any]
"""vLLM's engine arguments."""
VARIABLES: dict[str, str]
"""Environment variables to set before the engine starts."""
REQUESTS: dict[str, dict[str, Any]]
LAYERS: list[int]
STEPS: int
"""The number of times that the script calls `engine.step()`, if it does not use a server."""
