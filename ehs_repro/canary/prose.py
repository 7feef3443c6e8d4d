"""English that does not repeat, as a model's states are noisiest on text unlike any it knows."""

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


class Prose:
    def __init__(self, tokenize: Callable[[str, bool], list[int]], random: Random) -> None:
        """`tokenize` takes a text, and whether to add the special tokens."""
        self._tokenize, self._random = tokenize, random
        self._unused: list[int] = []
        whole, (first, *_) = tokenize("Once", True), tokenize("Once", False)
        self._start = whole[: whole.index(first)] if first in whole else []

    def text(self, sentences: int) -> str:
        return " ".join(self._sentence() for _ in range(sentences))

    def _sentence(self) -> str:
        words = {part: self._random.choice(all_.split(", ")) for part, all_ in _WORDS.items()}
        sentence = self._random.choice(_SENTENCES).format(**words)
        return sentence[0].upper() + sentence[1:]

    def prompt(self, length: int) -> list[int]:
        """Each is new, so that a row which another request has left is seen to be wrong."""
        while (lacking := length - len(self._unused)) > 0:
            self._unused += self._tokenize(self.text(_SENTENCES_AT_ONCE + lacking // 8), False)
        taken, self._unused = self._unused[:length], self._unused[length:]
        return (self._start + taken)[:length]
