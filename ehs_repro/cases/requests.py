"""The schema of a `[[requests]]` entry in a case file."""

from typing import Annotated

from pydantic import Field

from .tables import MAX_MODEL_LEN, Length, Step, Table


class SharedPrefix(Table):
    """Makes a prompt start with the first `tokens` tokens of an earlier request's prompt."""

    request: Annotated[int, Field(ge=0)]
    tokens: Length


class Repeated(SharedPrefix):
    """Makes part of a prompt equal to the same part of an earlier request's prompt.

    The part is `tokens` tokens long and begins at position `start`. The tokens before `start` may
    differ between the two prompts.
    """

    start: Annotated[int, Field(ge=0, le=MAX_MODEL_LEN)]


class Request(Table):
    """One request that a test case sends to vLLM. docs/adding-a-case.md describes each key."""

    prompt_len: Length
    max_tokens: Length = 1
    arrive_step: Step = 0
    abort_step: Step | None = None
    shares_prefix: SharedPrefix | None = None
    repeats: Repeated | None = None
    include_output_tokens: bool = False
    prompt_logprobs: bool = False
    right_drafts: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=64)] = []
    """For each drafting step in turn, how many draft tokens to overwrite with the correct tokens.

    This controls how many are accepted.
    """
    image: bool = False
    prompt_embeds: bool = False
    n: Annotated[int, Field(ge=1, le=8)] = 1
    stop: bool = False
    own_path: bool = False
    """Whether the request tells the connector which path to save its hidden states to."""
    stream: bool = False
    chat: bool = False
    with_previous: bool = False
    """Whether this prompt is sent in the same HTTP request as the previous one."""
    rank: Annotated[int, Field(ge=0)] | None = None
    """The data-parallel rank that the request is sent to."""
