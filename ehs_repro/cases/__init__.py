"""The pydantic schemas of ehs-repro's TOML files: test cases, known bugs and source fixes."""

from .case import Case, Refusal, Variant
from .drafters import Drafts
from .engine import AUTO, PARALLEL_SIZES, SWITCHES, UNSUPPORTED_PARALLELISM
from .failures import (
    BugRecord,
    BugReference,
    Effect,
    Releases,
    Symptom,
    Upstream,
    is_among,
)
from .models import Model, is_architecture_name, is_own_model, needs_an_h100
from .requests import Adapter, BadWord, Repeated, Request, Sampling, SharedPrefix
from .serve_line import ServeLine
from .tables import (
    BLOCK_SIZE,
    MAX_CACHE_BYTES,
    MAX_DEPTH,
    MAX_MODEL_LEN,
    MAX_RANKS,
    MAX_REQUESTS,
    MAX_SEQUENCES,
    MAX_STEP,
    MAX_TOTAL_TOKENS,
    MAX_VARIANTS,
    Length,
    Step,
    Table,
)

__all__ = [
    "AUTO",
    "BLOCK_SIZE",
    "MAX_CACHE_BYTES",
    "MAX_DEPTH",
    "MAX_MODEL_LEN",
    "MAX_RANKS",
    "MAX_REQUESTS",
    "MAX_SEQUENCES",
    "MAX_STEP",
    "MAX_TOTAL_TOKENS",
    "MAX_VARIANTS",
    "PARALLEL_SIZES",
    "SWITCHES",
    "UNSUPPORTED_PARALLELISM",
    "Adapter",
    "BadWord",
    "BugRecord",
    "BugReference",
    "Case",
    "Drafts",
    "Effect",
    "Length",
    "Model",
    "Refusal",
    "Releases",
    "Repeated",
    "Request",
    "Sampling",
    "ServeLine",
    "SharedPrefix",
    "Step",
    "Symptom",
    "Table",
    "Upstream",
    "Variant",
    "is_among",
    "is_architecture_name",
    "is_own_model",
    "needs_an_h100",
]
