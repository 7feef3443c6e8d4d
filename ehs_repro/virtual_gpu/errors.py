"""Errors of the virtual GPU."""


class CudaError(RuntimeError):
    """This would be an error on a GPU too."""


class CaptureError(CudaError):
    def __init__(self, operation: str) -> None:
        super().__init__(f"operation not permitted when stream is capturing: {operation}")


class IllegalAddressError(CudaError):
    """A kernel touched memory that nothing had allocated. A GPU may not even notice."""


class HostPointerError(CudaError, ValueError):
    """A ValueError, as Triton's own is."""


class NoStandInError(AttributeError):
    """Only a real GPU can do this. An AttributeError, as vLLM probes kernels with `hasattr`."""

    @classmethod
    def naming(cls, what: str) -> "NoStandInError":
        return cls(f"{what} has no stand-in on the virtual GPU; it needs a real one")


class RenamedError(LookupError):
    """Something that the harness replaces is not where it expects."""
