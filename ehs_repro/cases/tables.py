"""What the tables of a case file share, and the file's limits."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_MODEL_LEN = 32_768
MAX_REQUESTS = 900  # Below the vocabulary size, so that each has its own token at a position.
MAX_TOTAL_TOKENS = 262_144
MAX_VARIANTS = 16
MAX_DEPTH = 32
MAX_RANKS = 4
MAX_STEP = 100_000
MAX_CACHE_BYTES = 2 << 30
BLOCK_SIZE = 16
ROW_BYTES = 512  # One layer of one token, in the weightless models.

Length = Annotated[int, Field(ge=1, le=MAX_MODEL_LEN)]
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, protected_namespaces=(), defer_build=True
    )
