"""Hybrid models, whose recurrent layers show what vLLM's metadata makes a kernel do."""

from typing import Any

import torch

from .weightless import Stamped

BLOCK_INDICES = ("block_idx_last_scheduled_token", "block_idx_last_computed_token")
_UNSEEN = -7


class Probe:
    """A layer reports by copying into these buffers.

    The copies are tensor operations, so under a full graph they show what the captured
    tensors hold at replay.
    """

    def __init__(self, kind: str, rows: int) -> None:
        self.kind = kind
        names = ("tokens", "positions", "consumed", "groups", "indices", *BLOCK_INDICES)
        self._seen = {name: torch.full((rows,), _UNSEEN) for name in names}

    def show(self, **tensors: torch.Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                self._seen[name][: len(tensor)] = tensor

    def take(self) -> dict[str, Any]:
        seen = {name: [v for v in row.tolist() if v != _UNSEEN] for name, row in self._seen.items()}
        for buffer in self._seen.values():
            buffer.data.fill_(_UNSEEN)
        return seen


class Hybrid(Stamped):
    architecture = "WeightlessHybrid"
    has_cache_groups = True
    runs_on_v0 = False
    mixers: tuple[str, ...] = ("GDN_ATTN",)

    def settings(self) -> dict[str, Any]:
        own = {"layers_block_type": ["attention", "mamba"], "chunk_size": 8}
        return super().settings() | own | {"ehs_heads": 4, "ehs_mixers": self.mixers}


class Gdn(Hybrid):
    echoes = True


class Mamba(Hybrid):
    mixers = ("MAMBA1", "MAMBA2", "SHORT_CONV")
