"""Prints the result tables of `ehs-repro models`.

One table has a row per architecture and a column per layer id. The other has a row per drafter and
a column per check: that the generated tokens are the same as without a drafter (`lossless`), that
batching and caching do not change the draft logits (`invariant`), and that the drafter's inputs and
logits match its training code's (`parity`).
"""

from collections import defaultdict
from typing import get_args

from rich.console import Console

from ..results import DraftOracle, Result
from .terminal import print_explanation, print_table, say


def grid(results: list[Result]) -> tuple[list[str], list[list[str]]]:
    """Return the heading and rows of a table with a row per architecture and a column per layer id.

    A cell says whether vLLM saves that layer correctly. The last column is always id N, the last
    layer's output, so a model with fewer layers has empty cells before it.
    """
    tested = [result for result in results if result.ids]
    inner = max((len(result.ids) - 1 for result in tested), default=0)
    rows = []
    for result in tested:
        *first, last = result.ids.values()
        rows.append([result.case, *first, *[""] * (inner - len(first)), last])
    return ["architecture", *map(str, range(inner)), "N"], rows


def untested_by_reason(results: list[Result]) -> dict[str, list[str]]:
    """Map each reason for not testing a model to the names of the models that it applies to.

    A model counts as untested if it has no result for any layer id or drafter check.
    """
    names = defaultdict(list)
    for result in results:
        if not (result.ids or result.oracles):
            names[result.reason].append(result.case)
    return names


def _print_final_states(console: Console, results: list[Result]) -> None:
    """Print what id N holds, once for each group of architectures in which it holds the same."""
    names = defaultdict(list)
    for result in results:
        if result.ids and result.final_state:
            names[result.final_state.describe("N")].append(result.case)
    for text, cases in sorted(names.items(), key=lambda item: len(item[1])):
        say(console, f"{', '.join(cases)}: {text}")


def print_grid(console: Console, results: list[Result]) -> None:
    """Print the tables of architectures and of drafters, the failures, and the skipped models."""
    heading, rows = grid(results)
    if rows:
        print_table(console, heading, rows, widest_first=console.width - 9 * len(heading[1:]))
        _print_final_states(console, results)
    if drafters := [result for result in results if result.oracles]:
        oracles = get_args(DraftOracle)
        rows = [[r.case, str(r.model), *(r.oracles.get(o, "-") for o in oracles)] for r in drafters]
        print_table(console, ["drafter", "target", *oracles], rows, widest_first=console.width // 2)
    for result in results:
        if not result.skipped:
            print_explanation(console, result)
        for note in result.notes:
            # These prefixes must match the notes that followups/every_id.py writes.
            if result.oracles or note.startswith(("With id", "With any id", "With two ranks")):
                say(console, f"{result.case}: {note}", "dim")
    skipped = untested_by_reason([result for result in results if result.skipped])
    for reason, names in skipped.items():
        console.print()
        say(console, f"Not tested ({len(names)}): {', '.join(names)}", "yellow")
        say(console, f"  {reason}")
