"""Represents a Triton launch as a torch operator, so that AOTAutograd and Inductor keep it.

Inductor works out which arguments a compiled kernel writes. Here every tensor counts as written,
which gives the same values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_launches: list[Callable[[list[torch.Tensor], list[int]], None]] = []
_library = torch.library.Library("ehs_repro", "FRAGMENT")
_library.define("triton_launch(int launch, Tensor(a!)[] tensors, SymInt[] sizes) -> ()")
_library.impl("triton_launch", lambda launch, *values: _launches[launch](*values), "CUDA")
_library.impl("triton_launch", lambda *arguments: None, "Meta")


def record(run: Callable[..., None], grid: Sequence[Any], arguments: dict[str, Any]) -> None:
    """Add an operator to the graph being traced, which will call `run(grid=grid, **arguments)`."""
    symbolic = [name for name, value in arguments.items() if isinstance(value, torch.SymInt)]
    # A tensor that is passed twice must be listed once. Otherwise functionalization would make two
    # copies of it, and the unchanged copy could replace the written one.
    unique = {id(value): value for value in arguments.values() if isinstance(value, torch.Tensor)}
    indices = {name: [*unique].index(id(v)) for name, v in arguments.items() if id(v) in unique}
    constants = {name: arguments[name] for name in arguments.keys() - {*symbolic, *indices}}

    def launch(tensors: list[torch.Tensor], sizes: list[int]) -> None:
        named = {name: tensors[index] for name, index in indices.items()}
        named |= constants | dict(zip(symbolic, sizes, strict=False))
        run(grid=sizes[len(symbolic) :], **named)

    _launches.append(launch)
    sizes = [*(arguments[name] for name in symbolic), *grid]
    torch.ops.ehs_repro.triton_launch(len(_launches) - 1, [*unique.values()], sizes)
