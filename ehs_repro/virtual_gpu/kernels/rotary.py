"""Rotary embedding kernels."""

from torch import Tensor

from .registry import kernel


@kernel("_C::rotary_embedding")
def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    table: Tensor,
    is_neox: bool,
    offset: int = 0,
    inverse: bool = False,
) -> None:
    """Apply rotary embedding to `query` and `key`, in place.

    `table` is the cos/sin cache. The rotated part of each head starts at element `offset`.
    `is_neox` pairs the two halves of that part instead of adjacent elements, and `inverse` rotates
    backwards.
    """
    cos, sin = table[positions].float().unsqueeze(-2).chunk(2, -1)
    sin = -sin if inverse else sin
    for tensor in (query,) if key is None else (query, key):
        heads = (
            tensor if tensor.dim() == positions.dim() + 2 else tensor.unflatten(-1, (-1, head_size))
        )
        rotated = heads[..., offset : offset + table.shape[1]]
        x, y = rotated.chunk(2, -1) if is_neox else (rotated[..., ::2], rotated[..., 1::2])
        new_x, new_y = x * cos - y * sin, y * cos + x * sin
        x.copy_(new_x)
        y.copy_(new_y)


@kernel("_C::rotary_embedding_out")
def _rotate_copies(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor,
    key_out: Tensor | None,
    *rest: object,
) -> None:
    """Write the rotated query and key to `query_out` and `key_out`, leaving the inputs intact."""
    query_out.copy_(query.reshape(query_out.shape))
    if key is not None and key_out is not None:
        key_out.copy_(key.reshape(key_out.shape))
    rotate(positions, query_out, key_out, *rest)  # type: ignore[arg-type]
