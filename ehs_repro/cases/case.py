"""The top-level table of a case file, and the checks that involve several of its keys."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from ..results import Card, Condition, Reference
from .connectors import CaseConnector
from .drafters import LOOKUP_METHODS, Drafts
from .engine import AUTO, check_engine
from .failures import BugReference, Upstream
from .models import ModelName, is_own_model, traits_of
from .request_checks import check_requests
from .requests import Request
from .serve_line import ServeLine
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
"""The reasons for which vLLM may deliberately refuse a configuration."""

_LARGEST_AUTO_BLOCK_SIZE = 256


class Variant(Table):
    """Fallback settings for a test case, for vLLM releases that cannot run it as written."""

    when: Literal[Refusal, "v0-engine"]
    """When to use these settings: the reason for which vLLM refused the case, or `v0-engine`.

    `v0-engine` means a release that has only the V0 engine.
    """
    engine: dict[str, JsonValue] = {}
    requests: list[Request] | None = None
    drafts: Drafts | None = None
    needs: list[Condition] | None = None


class Case(Table):
    """One test: a model, engine settings and requests. docs/adding-a-case.md describes each key."""

    summary: str = ""
    model: ModelName = "stamped"
    depth: Annotated[int, Field(ge=4, le=MAX_DEPTH)] | None = None
    """The minimum number of layers to keep when an architecture is scaled down."""
    reference: Reference | None = None
    """What computes the expected hidden states of a real architecture.

    That is Transformers or vLLM without extraction. Default: Transformers, if it has the model
    class.
    """
    dtype: Literal["float16", "bfloat16", "float32"] | None = None
    """The dtype in which a real architecture runs. The default depends on the model and the GPU."""
    card: Card | None = None
    layers: Annotated[list[int], Field(max_length=MAX_DEPTH + 1)] = [2, 5, 10]
    drafts: Drafts | None = None
    connector: CaseConnector | None = None
    runner: Literal["v1", "v2"] | None = None
    via: Literal["engine", "server"] = "engine"
    serve: ServeLine | None = None
    storage: Literal["full", "forbidden"] | None = None
    used_cache: bool = False
    """Whether to shuffle the free blocks, as in a cache that has been in use for a long time."""
    high_token_ids: bool = False
    soak: Annotated[int, Field(ge=8, le=10_000)] | None = None
    """How many times one engine serves the requests, with new tokens each time, to reveal leaks."""
    races: bool = False
    invariants: bool = False
    """Whether to also check vLLM's attention metadata, and that it forgets finished requests."""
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
        """Whether the model is a real architecture rather than one of the built-in test models."""
        return not is_own_model(self.model)

    def size_of(self, parallelism: str) -> int:
        """Return the engine's `tensor`, `data` or `pipeline` parallel size."""
        size = self.engine.get(f"{parallelism}_parallel_size", 1)
        return size if isinstance(size, int) else 1

    @property
    def ranks(self) -> int:
        return math.prod(map(self.size_of, ("tensor", "data", "pipeline")))

    @property
    def uses_server(self) -> bool:
        """Whether the requests go through `vllm serve`.

        Data parallelism always needs the server, because vLLM's offline engine refuses it.
        """
        return self.via == "server" or self.size_of("data") > 1

    @property
    def has_processes(self) -> bool:
        """Whether vLLM runs in several processes for this case, rather than in a single one.

        That is so with the server, with several ranks, or with the `mp` executor.
        """
        own_worker = self.engine.get("distributed_executor_backend") == "mp"
        return self.uses_server or self.ranks > 1 or own_worker

    @property
    def num_layers(self) -> int:
        return traits_of(self.model).depth

    @property
    def extracts(self) -> bool:
        """Whether the case runs hidden-state extraction.

        It does unless it has no layer ids, has a `drafts` table, or uses a model that cannot
        extract.
        """
        return bool(self.layers) and self.drafts is None and traits_of(self.model).extracts

    @property
    def real_drafts(self) -> Drafts | None:
        """The case's `drafts` table if it runs one of vLLM's own drafters, and otherwise None.

        That needs a real architecture as the model. A built-in test model has only test drafters
        and ngram.
        """
        return self.drafts if self.has_architecture else None

    @property
    def max_model_len(self) -> int:
        """The engine's length limit: the case's setting, or else enough for its longest request."""
        if isinstance(given := self.engine.get("max_model_len"), int):
            return given
        longest = max(request.prompt_len + request.max_tokens for request in self.requests)
        return min(max(128, longest + 1), MAX_MODEL_LEN)

    @property
    def cache_bytes(self) -> int:
        """The cache size to allocate, which holds at least four sequences of `max_model_len`.

        The size is larger if the case sets a higher `num_gpu_blocks_override`.
        """
        engine: dict[str, Any] = self.engine
        block_size = engine.get("block_size", BLOCK_SIZE)
        block_size = _LARGEST_AUTO_BLOCK_SIZE if block_size == AUTO else block_size
        blocks = 4 * (self.max_model_len // block_size + 2)
        slots = max(blocks, engine.get("num_gpu_blocks_override", 0)) * block_size
        return max(slots * self.slot_bytes, 8 << 20)

    @property
    def slot_bytes(self) -> int:
        """The bytes of KV cache to allow for one token, given the number of saved layers."""
        return max(len(self.layers), 2) * ROW_BYTES

    def variant(self, when: str) -> "Case | None":
        """Return the case with its fallback settings for `when` applied, or None if it has none.

        `when` is the reason for which vLLM refused the case, such as "chunked-prefill", or
        "v0-engine".
        """
        for variant in self.variants:
            if variant.when == when:
                return self._with_variant(
                    variant, [each for each in self.variants if each is not variant]
                )
        return None

    def _with_variant(self, variant: Variant, remaining: list[Variant]) -> "Case":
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
        if self.dtype and not self.has_architecture:
            raise ValueError("dtype needs an architecture as the model, such as Qwen3ForCausalLM")
        if self.serve and not self.uses_server:
            raise ValueError('[serve] needs via = "server"')
        self._check_drafts()
        self._check_soak_and_token_ids()
        check_requests(self)
        limit = self.max_model_len
        total = sum(
            min(request.prompt_len + request.max_tokens, limit) for request in self.requests
        )
        if total > MAX_TOTAL_TOKENS:
            raise ValueError(f"the requests hold {total} tokens; the limit is {MAX_TOTAL_TOKENS}")
        if self.cache_bytes > MAX_CACHE_BYTES:
            raise ValueError(
                f"the cache would take {self.cache_bytes} bytes; the limit is {MAX_CACHE_BYTES}. "
                "Use fewer layers, or lower max_model_len or num_gpu_blocks_override"
            )
        for variant in self.variants:
            self._with_variant(variant, [])
        return self

    def _check_drafts(self) -> None:
        drafts = self.drafts
        if drafts is None or self.has_architecture:
            return
        if drafts.method not in (*LOOKUP_METHODS, *traits_of(self.model).drafters):
            raise ValueError(
                f"drafts.method is {drafts.method!r}, but ehs-repro has no such drafter for "
                f"its {self.model} test model; name an architecture as the model, such as "
                "Qwen3ForCausalLM"
            )
        if drafts.drafter or drafts.config:
            raise ValueError(
                "drafts.drafter and drafts.config need an architecture as the model, such as "
                "Qwen3ForCausalLM"
            )

    def _check_soak_and_token_ids(self) -> None:
        """Raise ValueError if `soak` or `high_token_ids` conflicts with another key of the case.

        `soak` repeats the requests many times to find leaks. `high_token_ids` puts token ids above
        65,536 in the prompts.
        """
        if self.soak and (self.has_processes or self.real_drafts or self.storage):
            raise ValueError(
                "soak needs one process, so it cannot be combined with the server, several ranks "
                "or the mp executor. It also cannot be combined with the storage key, or with "
                "[drafts] on a real architecture. Remove the soak key or the conflicting one"
            )
        has_text = self.uses_server or any(r.stop or r.prompt_embeds for r in self.requests)
        if self.high_token_ids and (self.model != "stamped" or self.drafts or has_text):
            raise ValueError(
                'high_token_ids needs the stamped model (model = "stamped"), and cannot be '
                "combined with [drafts], the server, or a request that sets stop or prompt_embeds"
            )

    def check_layers(self, depth: int) -> None:
        """Raise ValueError if a layer id is repeated or is outside a model of `depth` layers.

        A case that expects vLLM to refuse its layer ids is exempt.
        """
        if not self.extracts or self.expect_refusal == "layer-ids":
            return
        for layer in self.layers:
            if not 0 <= layer <= depth:
                raise ValueError(
                    f"layers holds {layer}, but the {self.model} model has ids 0 to {depth}"
                    + (" after it is scaled down" if self.has_architecture else "")
                )
            if self.layers.count(layer) > 1:
                raise ValueError(f"layers holds {layer} more than once")
