"""Generates random English prompts.

The prompts are English and not random tokens, because a model's hidden states are noisiest on text
unlike its training data.
"""

from collections.abc import Callable
from random import Random

_WORDS = {
    "who": "a baker, the harbour master, my aunt, an old pilot, the new teacher, our neighbour, "
    "a young doctor, the night guard, her brother, one farmer, the judge, a tired student, "
    "the engineer, his daughter, a travelling singer, the mayor",
    "did": "repaired, painted, counted, carried, borrowed, measured, sold, found, cleaned, "
    "described, hid, opened, weighed, ordered, forgot, inspected",
    "what": "the wooden gate, three copper kettles, a map of the coast, the broken clock, "
    "twelve sacks of flour, an empty suitcase, the winter coats, a box of letters, "
    "the garden tools, two bicycles, a small telescope, the kitchen table, some blue glass",
    "where": "behind the station, near the river, in the cellar, at the market, on the roof, "
    "beside the church, under the bridge, outside the library, across the square, by the mill",
    "when": "before sunrise, last autumn, on Tuesday, after the storm, during the harvest, "
    "late that evening, in 1987, a week later, every spring, around noon, the following year",
    "why": "the road was closed, nobody else had time, prices were rising, it looked like rain, "
    "the guests were due, the ferry came early, the old one had rusted, the council had asked",
}
_SENTENCES = (
    "{when}, {who} {did} {what} {where}.",
    "{who} {did} {what}, because {why}.",
    "since {why}, {who} {did} {what} {when}.",
    "was it true that {who} {did} {what} {where}?",
    "{where}, {who} explained that {why}.",
    "{who} never {did} {what}, although {why}.",
)
_SENTENCES_AT_ONCE = 200


class PromptGenerator:
    """Builds random sentences from templates, and tokenizes them with the server's tokenizer."""

    def __init__(self, tokenize: Callable[[str, bool], list[int]]) -> None:
        """`tokenize(text, add_special_tokens)` must return the text's token ids."""
        self._tokenize, self._random = tokenize, Random()
        self._unused: list[int] = []
        whole, (first, *_) = tokenize("Once", True), tokenize("Once", False)
        self._start = whole[: whole.index(first)] if first in whole else []
        """The special tokens, such as BOS, that the tokenizer puts before a text."""

    def text(self, sentences: int) -> str:
        return " ".join(self._sentence() for _ in range(sentences))

    def _sentence(self) -> str:
        words = {part: self._random.choice(all_.split(", ")) for part, all_ in _WORDS.items()}
        sentence = self._random.choice(_SENTENCES).format(**words)
        return sentence[0].upper() + sentence[1:]

    def prompt(self, length: int) -> list[int]:
        """Return `length` token ids of newly generated text.

        Prompts are never reused, so that a row left over from another request shows up as wrong.
        """
        while (shortfall := length - len(self._unused)) > 0:
            self._unused += self._tokenize(self.text(_SENTENCES_AT_ONCE + shortfall // 8), False)
        taken, self._unused = self._unused[:length], self._unused[length:]
        return (self._start + taken)[:length]
