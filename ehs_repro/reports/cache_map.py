"""Draws the cache: a line for each block, a character for each slot."""

import string

from rich.console import Console
from rich.text import Text

from ..results import CacheMap, Result
from .terminal import say

_COLOURS = ("cyan", "green", "yellow", "blue", "magenta")
_MOST_BLOCKS = 24


def _owners(cache: CacheMap) -> dict[int, list[tuple[int, int]]]:
    """By block: each request that holds it, and how many of its slots that request fills."""
    owners: dict[int, list[tuple[int, int]]] = {}
    for holding in cache.holdings:
        for index, block in enumerate(holding.blocks):
            filled = min(max(holding.tokens - index * cache.block_size, 0), cache.block_size)
            owners.setdefault(block, []).append((holding.request, filled))
    return owners


def _letter(request: int) -> str:
    return string.ascii_lowercase[request % 23]  # Stops short of x, the mark of damage.


def _line(cache: CacheMap, block: int, owners: list[tuple[int, int]], damaged: set[int]) -> Text:
    first = block * cache.block_size
    line = Text(f"  block {block:>4}  {first:>6}  ")
    request, filled = max(owners, key=lambda owner: owner[1], default=(0, 0))
    for offset in range(cache.block_size):
        if first + offset in damaged:
            line.append("X", "bold white on red")
        elif offset < filled:
            line.append(_letter(request), _COLOURS[request % len(_COLOURS)])
        else:
            line.append("-" if owners else ".", "dim")
    held = ", ".join(f"request {request}" for request, _ in owners)
    return line.append(f"  {held or ('free' if block else 'reserved')}")


def print_cache(console: Console, result: Result) -> None:
    if (cache := result.cache) is None:
        return
    owners = _owners(cache)
    damaged = {
        s
        for finding in result.findings
        if finding.step in (None, cache.step)
        for s in finding.slots
    }
    hurt = {slot // cache.block_size for slot in damaged}
    shown = list(range(cache.num_blocks))
    if len(shown) > _MOST_BLOCKS:
        shown = sorted([*hurt, *sorted({0, *owners} - hurt)][:_MOST_BLOCKS])
    console.print()
    say(console, f"The cache at step {cache.step}: block, first slot, slots, holder")
    for block in shown:
        console.print(_line(cache, block, owners.get(block, []), damaged), soft_wrap=True)
    if rest := cache.num_blocks - len(shown):
        say(console, f"  and {rest} more blocks")
    say(console, "  a, b, ...: a request's row   -: held, empty   .: not held   X: damaged", "dim")
