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

    missing: str | None = None

    @classmethod
    def naming(cls, what: str) -> "NoStandInError":
        error = cls(f"{what} has no stand-in on the virtual GPU; it needs a real one")
        error.missing = what.removesuffix(",")
        return error


class RenamedError(LookupError):
    """Something that the harness uses or replaces is not where it expects."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"there is no {missing}; it may have been renamed")
        self.missing = missing
