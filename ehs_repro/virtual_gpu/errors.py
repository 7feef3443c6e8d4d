"""The exceptions that the virtual GPU raises."""


class CudaError(RuntimeError):
    """The code did something that is also an error on a real GPU."""


class CaptureError(CudaError):
    """An operation that CUDA forbids during graph capture was called during a capture."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"operation not permitted when stream is capturing: {operation}")


class IllegalAddressError(CudaError):
    """A kernel accessed memory outside every allocation, or outside the KV cache or a block table.

    On a real GPU, the same access may silently read or overwrite other data.
    """


class HostPointerError(CudaError, ValueError):
    """A Triton kernel was given a CPU tensor that is not pinned.

    This is a ValueError because Triton raises one for the same mistake on a real GPU.
    """


class NoStandInError(AttributeError):
    """The virtual GPU has no CPU implementation of the requested kernel or feature.

    This is an AttributeError because vLLM uses `hasattr` to check whether a kernel exists.
    """

    missing: str | None = None
    """The name or description of the kernel or feature."""

    @classmethod
    def naming(cls, what: str) -> "NoStandInError":
        """Return an error with the message "`what` has no CPU implementation on the virtual GPU".

        `what` names a kernel or feature. It may end with a comma, as in "Marlin, with zero
        points,". The error's `missing` attribute holds `what` without that final comma.
        """
        error = cls(f"{what} has no CPU implementation on the virtual GPU; it needs a real GPU")
        error.missing = what.removesuffix(",")
        return error


class RenamedError(LookupError):
    """A module, attribute or operator that ehs-repro uses or replaces does not exist."""

    def __init__(self, missing: str) -> None:
        super().__init__(
            f"{missing} does not exist; the installed release of vLLM or a library may have "
            "renamed or removed it"
        )
        self.missing = missing
