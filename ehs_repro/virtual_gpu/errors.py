"""Errors of the virtual GPU."""


class CaptureError(RuntimeError):
    """CUDA would refuse this too."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"operation not permitted when stream is capturing: {operation}")


class NoStandInError(AttributeError):
    """Only a real GPU can do this. An AttributeError, as vLLM probes kernels with `hasattr`."""
