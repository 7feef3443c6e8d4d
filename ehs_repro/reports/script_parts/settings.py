"""What a script holds as literals."""

from typing import Any

REFERENCE: str
CONFIG: dict[str, Any]
ENGINE: dict[str, Any]
VARIABLES: dict[str, str]
REQUESTS: dict[str, dict[str, Any]]
LAYERS: list[int]
STEPS: int
