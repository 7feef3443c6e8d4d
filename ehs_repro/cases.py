"""The case file format."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator

from .results import Cause, Edge, Finding, Kind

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

Model = Literal["constant", "stamped", "llama", "gdn", "mamba", "hybrid"]
"""The harness's own. A case may also name an architecture, or give the path of a config."""
Refusal = Literal[
    "architecture", "cache-too-small", "chunked-prefill", "layer-ids", "pipeline", "runner-feature"
]


class _Traits(NamedTuple):
    """What a case file can be checked against without the model itself."""

    depth: int = 24
    layers: tuple[int, ...] = (2, 5, 10)
    extracts: bool = True
    has_eagle: bool = False


_MODELS = {
    "constant": _Traits(has_eagle=True),
    "stamped": _Traits(has_eagle=True),
    "llama": _Traits(depth=4, layers=(1, 2, 3)),
    "gdn": _Traits(extracts=False),
    "mamba": _Traits(extracts=False),
    "hybrid": _Traits(),
}
# How deep it is once shrunk, only the target's Transformers can say.
_ARCHITECTURE = _Traits(depth=MAX_DEPTH, layers=(1, 2, 3))

# The harness owns these arguments of vllm.LLM; the value says what to use instead.
_RESERVED = {
    "model": "model",
    "tokenizer": "model",
    "dtype": "model",
    "load_format": "model",
    "speculative_config": "layers or drafts",
    "kv_transfer_config": "--connector",
}
PARALLEL_SIZES = ("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size")
_ENGINE_LIMITS = {
    "max_model_len": MAX_MODEL_LEN,
    "max_num_batched_tokens": MAX_MODEL_LEN,
    "max_num_seqs": 1024,
    "block_size": 1024,
    "num_gpu_blocks_override": 65_536,
    "kv_cache_memory_bytes": MAX_CACHE_BYTES,
    **dict.fromkeys(PARALLEL_SIZES, MAX_RANKS),
}
# Each with the values that leave it off, and its name.
UNSUPPORTED_PARALLELISM: dict[str, tuple[tuple[object, ...], str]] = {
    "decode_context_parallel_size": ((1,), "decode context parallelism"),
    "prefill_context_parallel_size": ((1,), "prefill context parallelism"),
    "distributed_executor_backend": (("mp", "uni"), "that executor"),
    "data_parallel_backend": (("mp",), "data parallelism on Ray"),
    "all2all_backend": (("allgather_reducescatter",), "that exchange between experts"),
    "enable_eplb": ((False,), "the balancing of experts"),
    "enable_elastic_ep": ((False,), "elastic expert parallelism"),
    "enable_dbo": ((False,), "overlapped batches"),
    "nnodes": ((1,), "several nodes"),
}
_NEED_THE_SERVER = ("stream", "chat", "with_previous", "rank")
_EXCLUSIVE = (
    ("chat", "prompt_embeds"),
    ("image", "prompt_embeds"),
    ("own_path", "n"),
    ("own_path", "with_previous"),
    ("stop", "with_previous"),
)
_ENGINE_SWITCHES = (
    "enforce_eager",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "async_scheduling",
)


def is_architecture_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z][A-Za-z0-9_]{1,100}", name))


def is_own_model(name: str) -> bool:
    return name in _MODELS


def _is_model(name: str) -> str:
    if not (name in _MODELS or is_architecture_name(name) or name.startswith("/")):
        raise ValueError(
            f"is {name!r:.200}, but must be one of {', '.join(_MODELS)}, an architecture "
            "such as 'Qwen3ForCausalLM', or the path of a config.json that exists"
        )
    return name


def _is_specifier(releases: str) -> str:
    if not SpecifierSet(releases):
        raise ValueError("is empty; give a range such as '>=0.22,<0.24'")
    return releases


def is_among(release: str, releases: str) -> bool:
    return SpecifierSet(releases).contains(Version(release).base_version)


Releases = Annotated[str, AfterValidator(_is_specifier)]
Effect = Literal["corrupts-data", "leaves-debris", "kills-engine"]
Length = Annotated[int, Field(ge=1, le=MAX_MODEL_LEN)]
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, protected_namespaces=(), defer_build=True
    )


class SharedPrefix(Table):
    request: Annotated[int, Field(ge=0)]
    tokens: Length


class Repeated(SharedPrefix):
    """Tokens of an earlier request, at the same positions, whatever comes before them."""

    start: Annotated[int, Field(ge=0, le=MAX_MODEL_LEN)]


class Request(Table):
    prompt_len: Length
    max_tokens: Length = 1
    arrive_step: Step = 0
    abort_step: Step | None = None
    shares_prefix: SharedPrefix | None = None
    repeats: Repeated | None = None
    include_output_tokens: bool = False
    image: bool = False
    prompt_embeds: bool = False
    n: Annotated[int, Field(ge=1, le=8)] = 1
    stop: bool = False
    own_path: bool = False
    """Whether it tells the connector where to save it."""
    stream: bool = False
    chat: bool = False
    with_previous: bool = False
    """Whether it is one more prompt in the request before it."""
    rank: Annotated[int, Field(ge=0)] | None = None
    """The data rank that it is sent to."""


class Drafts(Table):
    """Speculation other than extraction, which allows only one speculative token."""

    method: Literal["eagle", "ngram"]
    tokens: Annotated[int, Field(ge=1, le=256)]


class Symptom(Table):
    """What a recorded failure looks like. Every key that is given has to match."""

    kind: list[Kind] = []
    cause: Cause | None = None
    message: str = ""
    rows: list[int] | None = None

    def matches(self, finding: Finding) -> bool:
        return (
            (not self.kind or finding.kind in self.kind)
            and self.cause in (None, finding.cause)
            and self.message in finding.message
            and self.rows in (None, finding.rows)
        )


class KnownFailure(Table):
    name: str | None = None
    """That of its record, if it has one."""
    report: str | None = None
    affected: Releases | None = None
    symptom: Symptom = Symptom()

    def affects(self, release: str) -> bool:
        return self.affected is not None and is_among(release, self.affected)


class Upstream(KnownFailure):
    also: list[KnownFailure] = []
    """Other bugs that the case runs into on other releases."""


class BugReference(Table):
    """A recorded bug that the case meets on only some of its releases, or in a narrower way."""

    name: str
    affected: Releases | None = None
    rows: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class BugRecord(Table):
    """A file in cases/records/bugs."""

    summary: str
    report: str | None = None
    affected: Releases
    effect: Effect
    cause: str
    architectures: list[str] = []
    """Those that `models` finds it in."""
    fix: str | None = None
    """A shipped patch under which its cases pass."""
    symptoms: list[Symptom]


class Variant(Table):
    """What changes when the target refuses the case as written, or has the V0 engine."""

    when: Literal[Refusal, "v0-engine"]
    engine: dict[str, JsonValue] = {}
    requests: list[Request] | None = None
    drafts: Drafts | None = None
    needs: list[Edge] | None = None


class Case(Table):
    summary: str = ""
    model: Annotated[str, AfterValidator(_is_model)] = "stamped"
    depth: Annotated[int, Field(ge=4, le=MAX_DEPTH)] | None = None
    """The fewest layers to shrink an architecture to."""
    layers: Annotated[list[int], Field(max_length=MAX_DEPTH + 1)] = [2, 5, 10]
    drafts: Drafts | None = None
    runner: Literal["v1", "v2"] | None = None
    via: Literal["engine", "server"] = "engine"
    storage: Literal["full", "forbidden"] | None = None
    races: bool = False
    slow: bool = False
    patches: list[str] = []
    needs: list[Edge] = []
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
            return {"layers": [*_MODELS.get(model, _ARCHITECTURE).layers], **fields}
        return fields

    @property
    def _traits(self) -> _Traits:
        return _MODELS.get(self.model, _ARCHITECTURE)

    @property
    def has_architecture(self) -> bool:
        return self.model not in _MODELS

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
        return self._traits.depth

    @property
    def extracts(self) -> bool:
        return bool(self.layers) and self.drafts is None and self._traits.extracts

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
        return max(slots * max(len(self.layers), 2) * ROW_BYTES, 8 << 20)

    def changed(self, **fields: Any) -> "Case":
        """Unlike a copy, it is validated."""
        return Case(**dict(self) | fields)

    def variant(self, when: str) -> "Case | None":
        for variant in self.variants:
            if variant.when == when:
                changes = {name: value for name, value in variant if value is not None}
                del changes["when"]
                changes["engine"] = self.engine | variant.engine
                changes["variants"] = [other for other in self.variants if other is not variant]
                return self.changed(**changes)
        return None

    def known_failures(self, release: str) -> list[KnownFailure]:
        recorded = [self.upstream, *self.upstream.also] if self.upstream else []
        return [failure for failure in recorded if failure.affects(release)]

    def known_failure(self, release: str) -> KnownFailure | None:
        return next(iter(self.known_failures(release)), None)

    @model_validator(mode="after")
    def _is_consistent(self) -> "Case":
        self._check_engine()
        self.check_layers(self.num_layers)
        if self.drafts and self.drafts.method == "eagle" and not self._traits.has_eagle:
            raise ValueError(
                f"drafts.method is 'eagle', but the harness has no such drafter for {self.model}"
            )
        for index, request in enumerate(self.requests):
            self._check_request(index, request)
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
            self.model_copy(update={"variants": [variant]}).variant(variant.when)
        return self

    def _check_engine(self) -> None:
        for key, value in self.engine.items():
            if key in _RESERVED:
                raise ValueError(f"engine.{key} is set by the harness; use {_RESERVED[key]}")
            limit = _ENGINE_LIMITS.get(key)
            if limit and not (type(value) is int and 1 <= value <= limit):
                raise ValueError(
                    f"engine.{key} is {value!r}, but must be a whole number from 1 to {limit}"
                )
            if key in _ENGINE_SWITCHES and not isinstance(value, bool):
                raise ValueError(f"engine.{key} is {value!r}, but must be true or false")
            off, name = UNSUPPORTED_PARALLELISM.get(key, ((value,), ""))
            if name and value not in off:
                raise ValueError(f"engine.{key} is {value!r}, but the harness does not run {name}")
        if self.ranks > MAX_RANKS:
            raise ValueError(f"the engine has {self.ranks} ranks; the limit is {MAX_RANKS}")

    def check_layers(self, depth: int) -> None:
        if not self.extracts or self.expect_refusal == "layer-ids":
            return
        for layer in self.layers:
            if not 0 <= layer <= depth:
                raise ValueError(
                    f"layers holds {layer}, but the {self.model} model has ids 0 to {depth}"
                    + " once it is shrunk" * self.has_architecture
                )
            if self.layers.count(layer) > 1:
                raise ValueError(f"layers holds {layer} more than once")

    def _check_request(self, index: int, request: Request) -> None:
        where = f"requests[{index}]"
        if request.prompt_len >= self.max_model_len:
            no_room = ", which leaves no room for a token" * (
                request.prompt_len == self.max_model_len
            )
            raise ValueError(
                f"{where}.prompt_len is {request.prompt_len}, "
                f"but engine.max_model_len is {self.max_model_len}{no_room}"
            )
        if request.abort_step is not None and request.abort_step < request.arrive_step:
            raise ValueError(
                f"{where}.abort_step is {request.abort_step}, "
                f"but the request arrives at step {request.arrive_step}"
            )
        if request.image and not self.has_architecture:
            raise ValueError(f"{where}.image is true, but the {self.model} model takes no images")
        for key in ("shares_prefix", "repeats"):
            if borrowed := getattr(request, key):
                self._check_borrowed(index, f"{where}.{key}", borrowed)
        self._check_options(index, where, request)

    def _check_options(self, index: int, where: str, request: Request) -> None:
        given = request.model_dump(exclude_defaults=True)
        for key in _NEED_THE_SERVER:
            if key in given and not self.uses_server:
                raise ValueError(f'{where}.{key} needs via = "server"')
        if request.image and self.uses_server:
            raise ValueError(f"{where}.image is true, but images are not sent through the server")
        for first, second in _EXCLUSIVE:
            if first in given and second in given:
                raise ValueError(f"{where} cannot have both {first} and {second}")
        if (request.rank or 0) >= (size := self.size_of("data")):
            raise ValueError(
                f"{where}.rank is {request.rank}, but the data ranks are 0 to {size - 1}"
            )
        if request.with_previous:
            own = {"prompt_len", "with_previous", "shares_prefix", "repeats"}
            before = self.requests[index - 1]
            if (
                not index
                or before.chat
                or before.model_dump(exclude=own) != request.model_dump(exclude=own)
            ):
                raise ValueError(
                    f"{where}.with_previous must follow a completion with the same options"
                )
            shorter, longer = sorted((before.prompt_len, request.prompt_len))
            if shorter < longer > self.max_model_len - request.max_tokens:
                raise ValueError(f"{where}.max_tokens does not fit after the longer of its prompts")

    def _check_borrowed(self, index: int, where: str, borrowed: SharedPrefix) -> None:
        if borrowed.request >= index:
            raise ValueError(
                f"{where}.request is {borrowed.request}, but must name a request listed before it"
            )
        shorter = min(self.requests[at].prompt_len for at in (index, borrowed.request))
        if (start := getattr(borrowed, "start", 0)) + borrowed.tokens > shorter:
            raise ValueError(
                f"{where}.tokens is {borrowed.tokens}{f' from {start}' * bool(start)}, "
                f"but the shorter prompt has {shorter}"
            )
