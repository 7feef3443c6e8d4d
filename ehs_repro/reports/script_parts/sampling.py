"""The part of a standalone bug reproduction script that builds each request's sampling options."""

from typing import Any


def sampling_options(request: dict[str, Any]) -> dict[str, Any]:
    """Return greedy sampling parameters. vLLM refuses n > 1 at temperature 0, so use top_k=1."""
    greedy = {"temperature": 1, "top_k": 1} if "n" in request else {"temperature": 0}
    count = {"max_tokens": request.get("max_tokens", 1), "n": request.get("n", 1)}
    return greedy | count | {"ignore_eos": True, "stop": ["x"] if request.get("stop") else None}
