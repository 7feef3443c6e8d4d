"""Records which optimized code paths ran in this process, and which ones could not run."""

from dataclasses import dataclass, field


@dataclass
class CodePaths:
    """What vLLM has run in this process, beyond its model code and its compiled operators."""

    library_kernels: set[str] = field(default_factory=set)
    """The FlashInfer and DeepGEMM functions that were called, by their dotted names."""
    not_exercised: set[str] = field(default_factory=set)
    """The features that vLLM asked for and was denied, although a real GPU would have them."""

    def clear(self) -> None:
        for names in vars(self).values():
            names.clear()


code_paths = CodePaths()


def denied(feature: str) -> bool:
    """Record that vLLM is told that `feature` is unavailable, and return False for it to read.

    `feature` is a noun phrase, such as "the CuTe DSL kernel for MiniMax-M3's decode scores".
    """
    code_paths.not_exercised.add(feature)
    return False
