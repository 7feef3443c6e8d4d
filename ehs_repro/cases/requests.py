"""A request of a case."""

from typing import Annotated

from pydantic import Field

from .tables import MAX_MODEL_LEN, Length, Step, Table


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
    prompt_logprobs: bool = False
    right_drafts: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=64)] = []
    """For each round in turn, how many of a real drafter's drafts are made right."""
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
