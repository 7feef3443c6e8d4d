"""The schema of a `[[requests]]` entry in a case file."""

from typing import Annotated

from pydantic import Field, model_validator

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


_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,32}$")]
_Number = Annotated[int, Field(ge=0, le=1_000_000)]


class Adapter(Table):
    """A LoRA adapter with random weights, which depend on `name` and `version`."""

    name: _Name
    version: _Number = 0
    folder: _Name | None = None
    """The folder from which vLLM loads the adapter. By default it is named after the adapter."""

    @property
    def weights(self) -> str:
        """The seed of the adapter's weights."""
        return f"{self.name}/{self.version}"


class BadWord(Table):
    """Bans `tokens` consecutive tokens of a request's own output, from output position `start`."""

    start: _Number = 0
    tokens: Annotated[int, Field(ge=1, le=8)] = 2


class Sampling(Table):
    """Settings that restrict or bias which token greedy decoding picks."""

    bad_word: BadWord | None = None
    stop_token_at: _Number | None = None
    """Makes the token that the request would generate at this output position a stop token."""
    eos_token_at: _Number | None = None
    """Makes the token that the request would generate at this position the model's EOS token."""
    min_tokens: _Number = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] = 1
    logit_bias: Annotated[float, Field(ge=-100, le=100)] = 0
    """A value to add to the logits of token ids 1 to 8."""
    allowed_tokens: Annotated[int, Field(ge=3, le=256)] | None = None
    """Allows only this many token ids, from 1 up."""
    structured_output: bool = False
    """Whether to send a grammar that allows other tokens at odd positions than at even ones."""

    @model_validator(mode="after")
    def _settings_agree(self) -> "Sampling":
        if None not in (self.stop_token_at, self.eos_token_at):
            raise ValueError("cannot have both stop_token_at and eos_token_at")
        # vLLM allows a stop token only where the grammar is complete, and this one never is.
        for key in ("allowed_tokens", "stop_token_at", "eos_token_at"):
            if self.structured_output and getattr(self, key) is not None:
                raise ValueError(f"cannot have both structured_output and {key}")
        return self

    @property
    def least_output(self) -> int:
        """The smallest `max_tokens` that includes every output position that the settings name."""
        bad_word_end = self.bad_word.start + self.bad_word.tokens if self.bad_word else 0
        return max(
            bad_word_end, self.min_tokens, (self.stop_token_at or self.eos_token_at or 0) + 1
        )


def image_seeds(prompt: list[int], count: int, image_number: int | None) -> list[int]:
    """Return the seeds of the pixels of a prompt's `count` images. `image_number` sets the last."""
    seeds = [prompt[0] + index for index in range(count)]
    return seeds if image_number is None else [*seeds[:-1], image_number]


class Request(Table):
    """One request that a test case sends to vLLM. docs/adding-a-case.md describes each key."""

    prompt_len: Length
    max_tokens: Length = 1
    arrive_step: Step = 0
    abort_step: Step | None = None
    priority: _Number = 0
    """With priority scheduling, the request with the highest number is preempted first."""
    shares_prefix: SharedPrefix | None = None
    repeats: Repeated | None = None
    include_output_tokens: bool = False
    prompt_logprobs: bool = False
    right_drafts: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=64)] = []
    """For each drafting step in turn, how many draft tokens to overwrite with the correct tokens.

    This controls how many are accepted.
    """
    image: bool = False
    image_number: _Number | None = None
    """Which generated image to send last. By default, the prompt's first token decides."""
    image_starts: Annotated[list[Length], Field(min_length=1, max_length=8)] = [1]
    """The position in the prompt at which each image starts."""
    prompt_embeds: bool = False
    id_positions: Annotated[list[_Number], Field(max_length=MAX_MODEL_LEN)] = []
    """With `prompt_embeds`: the positions that are sent as token ids instead."""
    zero_ids: bool = False
    """Whether those positions hold token id 0, which vLLM also records for an embedded position."""
    adapter: Adapter | None = None
    cache_salt: _Name | None = None
    skip_reading_prefix_cache: bool = False
    sampling: Sampling | None = None
    n: Annotated[int, Field(ge=1, le=8)] = 1
    stop: bool = False
    own_path: bool = False
    """Whether the request tells the connector which path to save its hidden states to."""
    forbidden_path: bool = False
    """Whether the request names such a path although the server does not allow that."""
    stream: bool = False
    chat: bool = False
    tools: bool = False
    """Whether the chat request offers the model a tool to call."""
    with_previous: bool = False
    """Whether this prompt is sent in the same HTTP request as the previous one."""
    rank: Annotated[int, Field(ge=0)] | None = None
    """The data-parallel rank that the request is sent to."""

    @property
    def needs_tokenizer(self) -> bool:
        """Whether the request holds text or stops at the EOS token, which need a tokenizer."""
        sampling = self.sampling or Sampling()
        has_text = self.stop or self.chat or sampling.bad_word or sampling.structured_output
        return bool(has_text) or sampling.eos_token_at is not None

    @property
    def depends_only_on_tokens(self) -> bool:
        """Whether the model computes the same for this request as for its token ids alone."""
        return not (self.adapter or self.image)

    def output_length(self, max_model_len: int) -> int:
        """Return `max_tokens`, reduced so that the whole sequence fits in `max_model_len`."""
        return min(self.max_tokens, max_model_len - self.prompt_len)

    def tokens_of(self, generated: list[int]) -> list[int]:
        """Return the tokens that the model reads, given the prompt generated for this request."""
        zeroed = set(self.id_positions) if self.zero_ids else ()
        return [0 if at in zeroed else token for at, token in enumerate(generated)]
