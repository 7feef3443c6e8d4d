"""Errors of the virtual GPU."""


class CaptureError(RuntimeError):
    """CUDA would refuse this too."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"operation not permitted when stream is capturing: {operation}")


class IllegalAddressError(RuntimeError):
    """A kernel touched memory that nothing had allocated. A GPU may not even notice."""


class NoStandInError(AttributeError):
    """Only a real GPU can do this. An AttributeError, as vLLM probes kernels with `hasattr`."""

    @classmethod
    def naming(cls, what: str) -> "NoStandInError":
        return cls(f"{what} has no stand-in on the virtual GPU; it needs a real one")


class RenamedError(LookupError):
    """Something that the harness replaces is not where it expects."""
