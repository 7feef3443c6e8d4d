"""FlashInfer's Gated DeltaNet prefill, which reads and writes vLLM's state cache in place."""

import itertools

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from ..kernels.delta_rule import delta_rule_steps, l2_normalised, state_at
from .registry import library_kernel


def _prefill(
    output: Tensor,
    *inputs: Tensor,
    cu_seqlens: Tensor,
    initial_state: Tensor | None,
    output_state: Tensor | None,
    reads: Tensor | None,
    writes: Tensor | None,
    checkpoints: Tensor | None,
    checkpoint_starts: Tensor,
    checkpoint_rows: Tensor | None,
    interval: int,
) -> None:
    """Run each sequence from its initial state, and store its checkpoints and its final state.

    If `writes` is given, -1 in `reads` stands for a zero state, and -1 in `writes` for no store.
    """
    for sequence, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        if start == end:
            continue
        source = sequence if reads is None else int(reads[sequence])
        state = torch.zeros(*output.shape[1:], output.shape[2], dtype=torch.float32)
        if initial_state is not None and (writes is None or source >= 0):
            state.copy_(state_at(initial_state, source))
        steps = delta_rule_steps(state, *(each[start:end] for each in inputs))
        for done, result in enumerate(steps, 1):
            output[start + done - 1] = result
            if checkpoints is not None and done % interval == 0:
                entry = int(checkpoint_starts[sequence]) + done // interval - 1
                if (row := entry if checkpoint_rows is None else int(checkpoint_rows[entry])) >= 0:
                    state_at(checkpoints, row).copy_(state)
        target = source if writes is None else int(writes[sequence])
        if output_state is not None and target >= 0:
            state_at(output_state, target).copy_(state)


@library_kernel("flashinfer.gdn_prefill.chunk_gated_delta_rule")
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: str | bool = "auto",
    state_indices: Tensor | None = None,
    *,
    backend: str = "auto",
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """Return the output, and the final states if asked. `g` is the decay, not its logarithm."""
    assert cu_seqlens is not None, "cu_seqlens is required"
    if checkpoint_every_n_tokens % 64:
        raise ValueError("checkpoint_every_n_tokens must be a multiple of 64")
    heads, size = max(q.shape[1], v.shape[1]), q.shape[2]
    if output is None:
        output = q.new_empty(len(q), heads, size)
    if output_final_state and output_state is None:
        output_state = q.new_empty(len(cu_seqlens) - 1, heads, size, size, dtype=torch.float32)
    if use_qk_l2norm_in_kernel:
        q, k = l2_normalised(q).to(q.dtype), l2_normalised(k).to(k.dtype)
    launch_on_host(
        _prefill,
        output,
        *(q.float() * (scale or size**-0.5), k, v, g[..., None], beta),
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        output_state=output_state if output_final_state else None,
        reads=state_indices,
        writes=output_state_indices,
        checkpoints=state_checkpoints,
        checkpoint_starts=checkpoint_cu_starts,
        checkpoint_rows=checkpoint_state_indices,
        interval=checkpoint_every_n_tokens,
        costly=True,
    )
    return (output, output_state) if output_final_state else output
