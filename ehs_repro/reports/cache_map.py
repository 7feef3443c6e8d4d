"""Draws a map of the cache in the terminal, with a line per block and a character per slot."""

import string

from rich.console import Console
from rich.text import Text

from ..results import CacheMap, Result
from .terminal import say

_COLOURS = ("cyan", "green", "yellow", "blue", "magenta")
_MOST_BLOCKS = 24


def _owners(cache: CacheMap) -> dict[int, list[tuple[int, int]]]:
    """Map each cache block to the requests that hold it, as (request index, slots filled)."""
    owners: dict[int, list[tuple[int, int]]] = {}
    for holding in cache.holdings:
        for index, block in enumerate(holding.blocks):
            filled = min(max(holding.tokens - index * cache.block_size, 0), cache.block_size)
            owners.setdefault(block, []).append((holding.request, filled))
    return owners


def _line(cache: CacheMap, block: int, owners: list[tuple[int, int]], damaged: set[int]) -> Text:
    """Return the cache map's line for one block: its number, a character per slot, and its owners.

    `owners` holds (request index, slots filled) pairs. Slots whose numbers are in `damaged` show as
    X.
    """
    first = block * cache.block_size
    line = Text(f"  block {block:>4}  {first:>6}  ")
    request, filled = max(owners, key=lambda owner: owner[1], default=(0, 0))
    for offset in range(cache.block_size):
        if first + offset in damaged:
            line.append("X", "bold white on red")
        elif offset < filled:
            # Use only the letters a to w, because X marks a damaged slot.
            line.append(string.ascii_lowercase[request % 23], _COLOURS[request % len(_COLOURS)])
        else:
            line.append("-" if owners else ".", "dim")
    held = ", ".join(f"request {request}" for request, _ in owners)
    return line.append(f"  {held or ('free' if block else 'reserved')}")


def print_cache(console: Console, result: Result) -> None:
    """Print which request holds each KV cache block and which slots were damaged.

    Print nothing if the result has no snapshot of the cache. A large cache is cut to _MOST_BLOCKS
    blocks, with damaged blocks taking priority.
    """
    if (cache := result.cache) is None:
        return
    owners = _owners(cache)
    damaged = {
        s
        for finding in result.findings
        if finding.step in (None, cache.step)
        for s in finding.slots
    }
    damaged_blocks = {slot // cache.block_size for slot in damaged}
    shown = list(range(cache.num_blocks))
    if len(shown) > _MOST_BLOCKS:
        shown = sorted([*damaged_blocks, *sorted({0, *owners} - damaged_blocks)][:_MOST_BLOCKS])
    console.print()
    say(console, f"Cache at step {cache.step} (block, first slot, one character per slot, owner):")
    for block in shown:
        console.print(_line(cache, block, owners.get(block, []), damaged), soft_wrap=True)
    if rest := cache.num_blocks - len(shown):
        say(console, f"  and {rest} more blocks")
    say(
        console,
        "  a, b, ...: filled by request 0, 1, ...   -: allocated, empty   .: free   X: damaged",
        "dim",
    )
