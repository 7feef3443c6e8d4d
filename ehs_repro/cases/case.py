"""A case as a whole."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from ..results import Card, Condition, Reference
from .drafters import Drafts
from .engine import check_engine
from .failures import BugReference, Upstream
from .models import ModelName, is_own_model, traits_of
from .request_checks import check_request
from .requests import Request
from .tables import (
    BLOCK_SIZE,
    MAX_CACHE_BYTES,
    MAX_DEPTH,
    MAX_MODEL_LEN,
    MAX_RANKS,
    MAX_REQUESTS,
    MAX_TOTAL_TOKENS,
    MAX_VARIANTS,
    ROW_BYTES,
    Table,
)

Refusal = Literal[
    "architecture",
    "cache-too-small",
    "chunked-prefill",
    "layer-ids",
    "parallel-eagle3",
    "pipeline",
    "runner-feature",
]


class Variant(Table):
    """What changes when the target refuses the case as written, or has the V0 engine."""

    when: Literal[Refusal, "v0-engine"]
    engine: dict[str, JsonValue] = {}
    requests: list[Request] | None = None
    drafts: Drafts | None = None
    needs: list[Condition] | None = None


class Case(Table):
    summary: str = ""
    model: ModelName = "stamped"
    depth: Annotated[int, Field(ge=4, le=MAX_DEPTH)] | None = None
    """The fewest layers to shrink an architecture to."""
    reference: Reference | None = None
    """For an architecture. Default: Transformers, where it has the class."""
    card: Card | None = None
    layers: Annotated[list[int], Field(max_length=MAX_DEPTH + 1)] = [2, 5, 10]
    drafts: Drafts | None = None
    runner: Literal["v1", "v2"] | None = None
    via: Literal["engine", "server"] = "engine"
    storage: Literal["full", "forbidden"] | None = None
    used_cache: bool = False
    """Whether its free blocks are in no order, as after long use."""
    high_token_ids: bool = False
    soak: Annotated[int, Field(ge=8, le=10_000)] | None = None
    """How many times one engine serves the requests, each time with other tokens."""
    races: bool = False
    slow: bool = False
    patches: list[str] = []
    needs: list[Condition] = []
    expect_refusal: Refusal | None = None
    engine: dict[str, JsonValue] = {}
    requests: Annotated[list[Request], Field(min_length=1, max_length=MAX_REQUESTS)]
    variants: Annotated[list[Variant], Field(max_length=MAX_VARIANTS)] = []
    bugs: Annotated[list[BugReference], Field(max_length=32)] = []
    upstream: Upstream | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_layers_fit_the_model(cls, fields: Any) -> Any:
        model = fields.get("model") if isinstance(fields, dict) else None
        if isinstance(model, str):
            return {"layers": [*traits_of(model).layers], **fields}
        return fields

    @property
    def has_architecture(self) -> bool:
        return not is_own_model(self.model)

    def size_of(self, parallelism: str) -> int:
        size = self.engine.get(f"{parallelism}_parallel_size", 1)
        return size if isinstance(size, int) else 1

    @property
    def ranks(self) -> int:
        return math.prod(map(self.size_of, ("tensor", "data", "pipeline")))

    @property
    def uses_server(self) -> bool:
        """vLLM's offline engine refuses data parallelism."""
        return self.via == "server" or self.size_of("data") > 1

    @property
    def has_processes(self) -> bool:
        """Whether vLLM starts processes of its own."""
        own_worker = self.engine.get("distributed_executor_backend") == "mp"
        return self.uses_server or self.ranks > 1 or own_worker

    @property
    def num_layers(self) -> int:
        return traits_of(self.model).depth

    @property
    def extracts(self) -> bool:
        return bool(self.layers) and self.drafts is None and traits_of(self.model).extracts

    @property
    def real_drafts(self) -> Drafts | None:
        """Its drafts, if they are those of one of vLLM's own drafters for a real architecture."""
        return self.drafts if self.has_architecture else None

    @property
    def max_model_len(self) -> int:
        longest = max(request.prompt_len + request.max_tokens for request in self.requests)
        given = self.engine.get("max_model_len")
        return given if isinstance(given, int) else min(max(128, longest + 1), MAX_MODEL_LEN)

    @property
    def cache_bytes(self) -> int:
        """Room for the blocks that the case asks for, or else for a few of its longest requests."""
        engine: dict[str, Any] = self.engine
        block_size = engine.get("block_size", BLOCK_SIZE)
        blocks = 4 * (self.max_model_len // block_size + 2)
        slots = max(blocks, engine.get("num_gpu_blocks_override", 0)) * block_size
        return max(slots * self.slot_bytes, 8 << 20)

    @property
    def slot_bytes(self) -> int:
        return max(len(self.layers), 2) * ROW_BYTES

    def variant(self, when: str) -> "Case | None":
        """Return the case as its first variant for this refusal changes it, if it has one."""
        for variant in self.variants:
            if variant.when == when:
                return self._with(variant, [each for each in self.variants if each is not variant])
        return None

    def _with(self, variant: Variant, remaining: list[Variant]) -> "Case":
        changes = {name: value for name, value in variant if value is not None and name != "when"}
        return self.changed(
            **changes | {"engine": self.engine | variant.engine}, variants=remaining
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> "Case":
        check_engine(self.engine)
        if self.ranks > MAX_RANKS:
            raise ValueError(f"the engine has {self.ranks} ranks; the limit is {MAX_RANKS}")
        self.check_layers(self.num_layers)
        self._check_drafts()
        self._check_size_and_age()
        for index, request in enumerate(self.requests):
            check_request(self, index, request)
        limit = self.max_model_len
        total = sum(
            min(request.prompt_len + request.max_tokens, limit) for request in self.requests
        )
        if total > MAX_TOTAL_TOKENS:
            raise ValueError(f"the requests hold {total} tokens; the limit is {MAX_TOTAL_TOKENS}")
        if self.cache_bytes > MAX_CACHE_BYTES:
            raise ValueError(
                f"the cache would take {self.cache_bytes} bytes; the limit is {MAX_CACHE_BYTES}"
            )
        for variant in self.variants:
            self._with(variant, [])
        return self

    def _check_drafts(self) -> None:
        drafts = self.drafts
        if drafts is None or self.has_architecture:
            return
        if drafts.method not in ("ngram", *traits_of(self.model).drafters):
            raise ValueError(
                f"drafts.method is {drafts.method!r}, but the harness has no such drafter for "
                f"{self.model}; name an architecture as the model"
            )
        if drafts.drafter or drafts.config:
            raise ValueError("drafts.drafter and drafts.config need an architecture as the model")

    def _check_size_and_age(self) -> None:
        if self.soak and (self.has_processes or self.real_drafts or self.storage):
            raise ValueError("soak needs one process, no real drafter and a storage that works")
        has_text = self.uses_server or any(r.stop or r.prompt_embeds for r in self.requests)
        if self.high_token_ids and (self.model != "stamped" or self.drafts or has_text):
            raise ValueError(
                "high_token_ids needs the stamped model, with no drafts, server, stop or embeddings"
            )

    def check_layers(self, depth: int) -> None:
        if not self.extracts or self.expect_refusal == "layer-ids":
            return
        for layer in self.layers:
            if not 0 <= layer <= depth:
                raise ValueError(
                    f"layers holds {layer}, but the {self.model} model has ids 0 to {depth}"
                    + (" once it is shrunk" if self.has_architecture else "")
                )
            if self.layers.count(layer) > 1:
                raise ValueError(f"layers holds {layer} more than once")
