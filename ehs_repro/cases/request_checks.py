"""Checks that each request of a case fits the case's settings and its other requests."""

from typing import Any, Protocol

from .requests import Request, SharedPrefix

_NEED_THE_SERVER = ("stream", "chat", "with_previous", "rank")
_EXCLUSIVE = (
    ("chat", "prompt_embeds"),
    ("image", "prompt_embeds"),
    ("own_path", "n"),
    ("own_path", "with_previous"),
    ("forbidden_path", "n"),
    ("forbidden_path", "with_previous"),
    ("stop", "with_previous"),
    ("sampling", "prompt_embeds"),
    ("sampling", "stop"),
    ("sampling", "with_previous"),
)
_NEED_THE_ENGINE = ("id_positions", "skip_reading_prefix_cache")
_NEED_AN_ARCHITECTURE = ("adapter", "sampling")
_PREREQUISITES = {
    "tools": "chat",
    "image_number": "image",
    "image_starts": "image",
    "id_positions": "prompt_embeds",
    "zero_ids": "id_positions",
}


class _Case(Protocol):
    """The parts of a `Case` that its requests depend on."""

    requests: list[Request]

    @property
    def model(self) -> str: ...
    @property
    def max_model_len(self) -> int: ...
    @property
    def has_architecture(self) -> bool: ...
    @property
    def uses_server(self) -> bool: ...
    @property
    def real_drafts(self) -> Any: ...
    def size_of(self, parallelism: str) -> int: ...


def check_requests(case: _Case) -> None:
    """Raise ValueError for the first request that the case cannot send."""
    if any(r.own_path for r in case.requests) and any(r.forbidden_path for r in case.requests):
        raise ValueError(
            "own_path makes the server allow a client's paths, so no request can have "
            "forbidden_path. Put the two in separate cases"
        )
    if sum(r.sampling.eos_token_at is not None for r in case.requests if r.sampling) > 1:
        raise ValueError("a model has one EOS token, so only one request can have eos_token_at")
    for index, request in enumerate(case.requests):
        _check_request(case, index, request)


def _check_request(case: _Case, index: int, request: Request) -> None:
    """Raise ValueError if the request conflicts with the case's settings or its other requests."""
    where = f"requests[{index}]"
    if request.prompt_len >= case.max_model_len:
        no_room = (
            ", which leaves no room to generate a token"
            if request.prompt_len == case.max_model_len
            else ""
        )
        raise ValueError(
            f"{where}.prompt_len is {request.prompt_len}, "
            f"but engine.max_model_len is {case.max_model_len}{no_room}"
        )
    if request.abort_step is not None and request.abort_step < request.arrive_step:
        raise ValueError(
            f"{where}.abort_step is {request.abort_step}, "
            f"but the request arrives at step {request.arrive_step}"
        )
    if request.image and not case.has_architecture:
        raise ValueError(f"{where}.image is true, but the {case.model} model takes no images")
    if request.prompt_logprobs and (case.uses_server or not case.has_architecture):
        raise ValueError(
            f"{where}.prompt_logprobs needs an architecture as the model, such as "
            "Qwen3ForCausalLM, and cannot be used with the server"
        )
    if request.right_drafts and not case.real_drafts:
        raise ValueError(
            f"{where}.right_drafts needs a [drafts] table and an architecture as the model, "
            "such as Qwen3ForCausalLM"
        )
    if (last := max(request.id_positions, default=0)) >= request.prompt_len:
        raise ValueError(
            f"{where}.id_positions holds {last}, but the prompt has {request.prompt_len} tokens"
        )
    output_len = request.output_length(case.max_model_len)
    if request.sampling and request.sampling.least_output > output_len:
        raise ValueError(
            f"{where}.sampling needs {request.sampling.least_output} output tokens, but max_tokens "
            f"and engine.max_model_len leave room for {output_len}"
        )
    for key in ("shares_prefix", "repeats"):
        if copied := getattr(request, key):
            _check_copied_tokens(case, index, f"{where}.{key}", copied)
    _check_options(case, index, where, request)


def _check_options(case: _Case, index: int, where: str, request: Request) -> None:
    """Raise ValueError if a request's options cannot be used in this case.

    An option may need the server, exclude another option, name a rank that does not exist, or need
    the previous request to match. `where`, such as "requests[1]", starts the message.
    """
    given = request.model_dump(exclude_defaults=True)
    for key in _NEED_THE_SERVER:
        if key in given and not case.uses_server:
            raise ValueError(f'{where}.{key} needs via = "server"')
    for key in _NEED_THE_ENGINE:
        if key in given and case.uses_server:
            raise ValueError(f"{where}.{key} cannot be used with the server")
    for key in _NEED_AN_ARCHITECTURE:
        if key in given and not case.has_architecture:
            raise ValueError(
                f"{where}.{key} needs an architecture as the model, such as Qwen3ForCausalLM"
            )
    for key, prerequisite in _PREREQUISITES.items():
        if key in given and prerequisite not in given:
            raise ValueError(f"{where}.{key} needs {prerequisite}")
    if request.image and case.uses_server:
        raise ValueError(f"{where}.image is true, but ehs-repro cannot send images to the server")
    for first, second in _EXCLUSIVE:
        if first in given and second in given:
            raise ValueError(f"{where} cannot have both {first} and {second}")
    if (request.rank or 0) >= (size := case.size_of("data")):
        raise ValueError(
            f"{where}.rank is {request.rank}, but the data-parallel ranks are 0 to {size - 1}"
        )
    if request.with_previous:
        own = {"prompt_len", "with_previous", "shares_prefix", "repeats"}
        before = case.requests[index - 1]
        if (
            not index
            or before.chat
            or before.model_dump(exclude=own) != request.model_dump(exclude=own)
        ):
            raise ValueError(
                f"{where}.with_previous needs the previous request to have the same options, "
                "and not to be a chat request"
            )
        shorter, longer = sorted((before.prompt_len, request.prompt_len))
        if shorter < longer > case.max_model_len - request.max_tokens:
            raise ValueError(
                f"{where}.max_tokens plus the longer of this prompt and the previous one "
                "exceeds engine.max_model_len"
            )


def _check_copied_tokens(case: _Case, index: int, where: str, copied: SharedPrefix) -> None:
    """Raise ValueError unless `shares_prefix` or `repeats` names an earlier request and fits.

    Both keys copy tokens from another request's prompt. `copied` is the key's value in request
    `index`. The copied tokens must lie within both prompts.
    """
    if copied.request >= index:
        raise ValueError(
            f"{where}.request is {copied.request}, but must name a request listed before it"
        )
    shorter = min(case.requests[at].prompt_len for at in (index, copied.request))
    if (start := getattr(copied, "start", 0)) + copied.tokens > shorter:
        offset = f" from position {start}" if start else ""
        raise ValueError(
            f"{where}.tokens is {copied.tokens}{offset}, "
            f"but the shorter prompt has {shorter} tokens"
        )
