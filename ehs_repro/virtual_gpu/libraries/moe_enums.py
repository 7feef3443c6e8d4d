"""The enumerations that FlashInfer's mixture-of-experts kernels take, with the real values."""

from enum import IntEnum
from typing import TypeVar

from .registry import provides

Enumeration = TypeVar("Enumeration", bound=type)

_MODULES = (
    "flashinfer",
    "flashinfer.fused_moe",
    "flashinfer.fused_moe.core",
    "flashinfer.tllm_enums",
)


def _exported(enumeration: Enumeration) -> Enumeration:
    return provides(*(f"{module}.{enumeration.__name__}" for module in _MODULES))(enumeration)


@_exported
class RoutingMethodType(IntEnum):
    """How a kernel turns the router's logits into expert ids and routing weights."""

    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10


@_exported
class ActivationType(IntEnum):
    """The activation between an expert's two projections."""

    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    InvalidType = 11
    ClampedRelu2 = 12
    PowLU = 13

    @property
    def is_gated(self) -> bool:
        """Return True if the activation combines a gate projection with an up projection."""
        return "glu" in self.name or self.name in ("Situ", "PowLU")


@_exported
class WeightLayout(IntEnum):
    """The order of a weight matrix's elements in memory."""

    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


@_exported
class Fp8QuantizationType(IntEnum):
    """The granularity and the format of an fp8 kernel's scales."""

    NoneFp8 = 0
    DeepSeekFp8 = 1
    MxFp8 = 2
    PerTensorFp8 = 3
    PerChannelFp8 = 4
