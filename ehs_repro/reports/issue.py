"""The end of a bisection, as text to paste into an issue."""

import shlex

from packaging.version import Version

from ..results import Result
from ..searches import Boundary
from .documents import markdown_table, markdown_text


def bisect_report(
    boundary: Boundary[Version], results: dict[Version, Result], replay: list[str]
) -> str:
    before, after = boundary.last_same, boundary.first_different
    broke = results[after].verdict == "fail"
    failing = after if broke else before
    result = results[failing]
    change = "starts to fail" if broke else "is fixed"
    paragraphs = [
        f"### {markdown_text(result.case)} {change} in vLLM {after}",
        f"On {failing}: {markdown_text(result.reason)}",
        markdown_table(
            ("vLLM", "verdict"), [(str(r), results[r].verdict) for r in sorted(results)]
        ).rstrip(),
        f"Changes: https://github.com/vllm-project/vllm/compare/v{before}...v{after}",
        f"To reproduce (device: {result.device}):",
        f"    {shlex.join([*replay, '--vllm', str(failing)])}",
    ]
    if boundary.untestable:
        skipped = ", ".join(map(str, boundary.untestable))
        paragraphs.insert(3, f"The change may be in {skipped}, where the case could not run.")
    return "\n" + "\n\n".join(paragraphs) + "\n"
