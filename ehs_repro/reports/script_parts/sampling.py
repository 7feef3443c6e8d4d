"""What both ways to send a request need."""

from typing import Any


def options(request: dict[str, Any]) -> dict[str, Any]:
    greedy = {"temperature": 1, "top_k": 1} if "n" in request else {"temperature": 0}
    count = {"max_tokens": request.get("max_tokens", 1), "n": request.get("n", 1)}
    return greedy | count | {"ignore_eos": True, "stop": ["x"] if request.get("stop") else None}
