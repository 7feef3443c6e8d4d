"""Rotary embedding. Query and key are turned where they lie."""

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
    cos, sin = table[positions].float().unsqueeze(-2).chunk(2, -1)
    sin = -sin if inverse else sin
    for tensor in (query,) if key is None else (query, key):
        heads = (
            tensor if tensor.dim() == positions.dim() + 2 else tensor.unflatten(-1, (-1, head_size))
        )
        turned = heads[..., offset : offset + table.shape[1]]
        x, y = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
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
    query_out.copy_(query.reshape(query_out.shape))
    if key is not None and key_out is not None:
        key_out.copy_(key.reshape(key_out.shape))
    rotate(positions, query_out, key_out, *rest)  # type: ignore[arg-type]
