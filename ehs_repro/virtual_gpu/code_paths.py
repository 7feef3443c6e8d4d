"""Records which optimized code paths ran in this process, and which ones could not run."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class CodePaths:
    """What vLLM has run in this process, beyond its model code and its compiled operators."""

    compiler_passes: Counter[str] = field(default_factory=Counter)
    """For each of vLLM's fusion passes that matched, the number of matches."""
    library_kernels: set[str] = field(default_factory=set)
    """The FlashInfer and DeepGEMM functions that were called, by their dotted names."""
    not_exercised: set[str] = field(default_factory=set)
    """The features that vLLM asked for and was denied, although a real GPU would have them."""


code_paths = CodePaths()


def denied(feature: str) -> bool:
    """Record that vLLM is told that `feature` is unavailable, and return False for it to read.

    `feature` is a noun phrase, such as "the CuTe DSL kernel for MiniMax-M3's decode scores".
    """
    code_paths.not_exercised.add(feature)
    return False
