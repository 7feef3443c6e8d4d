"""Reduces a model config's sizes and depth, but keeps the fields that select code paths."""

import re
from collections.abc import Iterator
from typing import Any

from ..tokens import VOCAB_SIZE
from .families import SIZES

Fields = dict[str, Any]

LEAST_DEPTH = 4
_NESTED_MODEL_DEPTH = 2
_EXPERTS_CHOSEN = 2
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_SPECIAL_TOKEN = re.compile(r"\w+_token_(id|index)")
_STOPPING_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def text_of(fields: Fields) -> Fields:
    """Return the language model's part of a config, which may be the whole config."""
    fields = fields.get("thinker_config") or fields
    return next((fields[name] for name in _TEXT_CONFIGS if fields.get(name)), fields)


def depth_of(fields: Fields) -> int:
    """Return the value of the config's layer-count field, or 0 if it has none."""
    return next((fields[name] for name in SIZES.depth if isinstance(fields.get(name), int)), 0)


def layer_count(fields: Fields) -> int:
    """Return the number of layers, from the layer-count field or else from `layers_block_type`."""
    return depth_of(fields) or len(fields.get("layers_block_type") or ())


def _items(fields: Fields) -> Iterator[tuple[Fields, str, Any]]:
    """Yield (dict, key, value) for each field, including the fields of nested dicts.

    A nested model with its own layers, such as a vision tower, is not entered.
    """
    for name, value in list(fields.items()):
        yield fields, name, value
        if isinstance(value, dict) and not depth_of(value) and name not in SIZES.lists_of_layers:
            yield from _items(value)


def _by_layer(name: str, value: Any, depth: int) -> list[Any] | None:
    """Expand a config field to a list with one entry for each of the `depth` layers.

    The field may be such a list already, a list of layer numbers, or a count such as
    `first_k_dense_replace`. Return None if the field does not describe individual layers.
    """
    layers = range(depth)
    if name in SIZES.lists_of_layers and isinstance(value, (list, dict)):
        entries = value if isinstance(value, dict) else dict.fromkeys(value, True)
        first = SIZES.lists_of_layers[name]
        numbered = {int(number) - first: entry for number, entry in entries.items()}
        return [numbered.get(layer) for layer in layers]
    if name in SIZES.counts_from_the_first and isinstance(value, int):
        return [layer < value for layer in layers]
    if name in SIZES.counts_from_the_last and isinstance(value, int):
        return [layer >= depth - value for layer in layers]
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in name)
    is_other = name in ("architectures", "mrope_section") or name.endswith(("_id", "_factor"))
    return list(value) if is_sequence and len(value) == depth and not is_other else None


def _written_as(name: str, value: Any, entries: list[Any]) -> Any:
    """Convert a list with one entry per layer back to the form of the config field `name`.

    This is the inverse of `_by_layer`. The field's original `value` shows its form: layer numbers,
    a count of layers, a pattern string or a per-layer list.
    """
    if name in SIZES.lists_of_layers:
        numbered = enumerate(entries, SIZES.lists_of_layers[name])
        kept = {str(number): entry for number, entry in numbered if entry}
        return kept if isinstance(value, dict) else [*map(int, kept)]
    if isinstance(value, int):
        return sum(entries)
    return "".join(entries) if isinstance(value, str) else entries


def _keep_each_kind_of_layer(fields: Fields, least: int) -> None:
    """Remove layers from the config in place, but keep the first layer of each kind.

    Two layers are of one kind if every per-layer field, such as `layer_types`, agrees on them. If
    that leaves fewer than `least` layers, the earliest other layers are kept too.
    """
    depth = layer_count(fields)
    patterns = [
        (table, name, value, entries)
        for table, name, value in _items(fields)
        if depth and (entries := _by_layer(name, value, depth))
    ]
    kinds = [repr([entries[layer] for *_, entries in patterns]) for layer in range(depth)]
    firsts = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer]
    others = [layer for layer in range(depth) if layer not in firsts]
    kept = sorted(firsts + others[: max(least - len(firsts), 0)])
    for table, name, value, entries in patterns:
        table[name] = _written_as(name, value, [entries[layer] for layer in kept])
    fields.update({name: len(kept) for name in SIZES.depth if fields.get(name) == depth})


def _capped(value: Any, limit: int) -> Any:
    if isinstance(value, list):
        return [_capped(each, limit) for each in value]
    return min(value, limit) if type(value) is int else value


def _cap_sizes(fields: Fields, heads: int | None, limits: dict[str, int]) -> None:
    """Lower each size in the config and its nested configs to its entry in `limits`, in place.

    Experts per token are capped at 2, and the fields that sizes.yaml lists as `dropped` are
    removed. KV heads are capped at 4 if they equal the attention heads, and otherwise at 2. `heads`
    is the number of attention heads to assume if this config gives none.
    """
    heads = fields.get("num_attention_heads") or fields.get("n_head") or heads
    for name, value in list(fields.items()):
        if name in SIZES.dropped:
            del fields[name]
        elif isinstance(value, dict):
            _cap_sizes(value, heads, limits)
        elif name in SIZES.key_heads:
            fields[name] = _capped(value, 4 if value == heads else 2)
        elif name in SIZES.experts_chosen:
            fields[name] = _capped(value, _EXPERTS_CHOSEN)
        elif name in limits:
            fields[name] = _capped(value, limits[name])


def _tables(fields: Fields) -> Iterator[Fields]:
    """Yield the config and every dict nested in it."""
    yield fields
    for value in fields.values():
        if isinstance(value, dict):
            yield from _tables(value)


def _move_special_tokens(fields: Fields) -> None:
    """Renumber the config's special token ids to fit the small vocabulary, in place.

    BOS, EOS and padding become 0. The others, such as the image token, are numbered from
    `VOCAB_SIZE` up, where no ordinary prompt token lies.
    """
    moved: dict[int, int] = {}
    for table in _tables(fields):
        for name, value in table.items():
            if name in _STOPPING_TOKENS and value is not None:
                table[name] = 0
            elif _SPECIAL_TOKEN.fullmatch(name) and type(value) is int:
                table[name] = moved.setdefault(value, VOCAB_SIZE + len(moved))


def fit_rotary_lists(text: Fields) -> None:
    """Resize `mrope_section`, `short_factor` and `long_factor` to the scaled-down head size.

    `text` is the language model's config, and is changed in place. Each list must account for
    exactly the number of rotated pairs in a head.
    """
    for table in _tables(text):
        if not {"mrope_section", "short_factor"} & table.keys():
            continue
        head = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        share = table.get("partial_rotary_factor") or text.get("partial_rotary_factor") or 1
        pairs = int(head * share) // 2
        if sections := table.get("mrope_section"):
            rest = [max(pairs * each // sum(sections), 1) for each in sections[1:]]
            table["mrope_section"] = [pairs - sum(rest), *rest]
        for name in {"short_factor", "long_factor"} & table.keys():
            table[name] = table[name][:pairs]


def has_experts(text: Fields) -> bool:
    return any(text.get(name) for name in SIZES.experts_chosen)


def choose_every_expert(text: Fields) -> None:
    """Edit the language model's config `text` so that every token is routed to every expert.

    In half precision, rounding could otherwise flip a close choice between two experts.
    """
    count = SIZES.limits()["num_experts"]
    count = min(count, text.get("num_local_experts") or count)
    for name in SIZES.experts_chosen:
        if text.get(name):
            text[name] = [count] * len(text[name]) if isinstance(text[name], list) else count
    text.update({name: 1 for name in ("n_group", "num_expert_group") if text.get(name)})


def scale_down(fields: Fields, least_depth: int, is_quantized: bool) -> None:
    """Scale down the config `fields` in place: its sizes, its layers and its special token ids.

    At least `least_depth` layers are kept, if the model has that many. With `is_quantized`, some
    sizes stay larger, so that they hold whole quantization blocks.
    """
    text = text_of(fields)
    _cap_sizes(fields, None, SIZES.limits(is_quantized))
    for table in list(_tables(fields)):
        _keep_each_kind_of_layer(table, least_depth if table is text else _NESTED_MODEL_DEPTH)
    _move_special_tokens(fields)
