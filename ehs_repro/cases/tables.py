"""The base class of every table in a case file, and the limits on a case's size."""

from typing import Annotated

from pydantic import ConfigDict, Field

from ..base_model import ValidatedModel

MAX_MODEL_LEN = 32_768
MAX_REQUESTS = 16_384
MAX_SEQUENCES = 1024
MAX_TOTAL_TOKENS = 1 << 20
MAX_BLOCKS = 1 << 20
MAX_VARIANTS = 16
MAX_DEPTH = 160
MAX_RANKS = 4
MAX_STEP = 100_000
MAX_CACHE_BYTES = 4 << 30
BLOCK_SIZE = 16
ROW_BYTES = 512  # The size of one token's state at one layer, in the weightless test models.

Length = Annotated[int, Field(ge=1, le=MAX_MODEL_LEN)]
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]


class Table(ValidatedModel):
    """A TOML table that rejects unknown keys and does not convert between types."""

    model_config = ConfigDict(
        extra="forbid", strict=True, protected_namespaces=(), defer_build=True
    )
