"""The schema of a case file's `drafts` table, and the drafters that ehs-repro can build.

This module also reads and rewrites the target model's layer ids in a drafter's config.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, JsonValue, model_validator

from ..errors import did_you_mean
from .tables import Length, Table

Method = Literal[
    "eagle", "eagle3", "mtp", "dflash", "dspark", "draft_model", "ngram", "ngram_gpu", "suffix"
]
LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
"""The methods that have no model, and draft by looking up earlier tokens."""


class Recipe(NamedTuple):
    """How to build a small version of one of vLLM's drafter architectures."""

    method: Method
    target: str
    """The architecture of the default target model."""
    body: Literal["llama", "qwen3"] | None = None
    """The model type of the drafter's decoder layers. None means the same as the target model's."""
    carries_normed: bool = False
    """Whether the drafter feeds its own hidden state to its next pass after its final norm.

    If False, it was trained to feed back the state from before that norm.
    """
    is_fed_normed: bool = True
    """Whether the drafter takes the target model's last hidden state after the final norm."""
    keys: tuple[tuple[str, object], ...] = ()
    """Entries that the drafter's config has in addition to those copied from the target model's."""


_WHOLE_VOCABULARY = ("draft_vocab_size", 1024)
RECIPES = {
    "EagleLlamaForCausalLM": Recipe("eagle", "LlamaForCausalLM"),
    "EagleMistralForCausalLM": Recipe("eagle", "MistralForCausalLM"),
    "EagleCohereForCausalLM": Recipe("eagle", "Cohere2ForCausalLM"),
    "EagleDeepSeekMTPModel": Recipe(
        "eagle", "DeepseekV3ForCausalLM", keys=(("num_nextn_predict_layers", 1),)
    ),
    "Eagle3LlamaForCausalLM": Recipe("eagle3", "LlamaForCausalLM", "llama"),
    "LlamaForCausalLMEagle3": Recipe("eagle3", "LlamaForCausalLM", "llama"),
    "Eagle3MiniMaxM2ForCausalLM": Recipe("eagle3", "MiniMaxM2ForCausalLM", "llama"),
    "Eagle3Qwen2_5vlForCausalLM": Recipe("eagle3", "Qwen2_5_VLForConditionalGeneration", "llama"),
    "Eagle3Qwen3vlForCausalLM": Recipe("eagle3", "Qwen3VLForConditionalGeneration", "llama"),
    "Eagle3Qwen3ForCausalLM": Recipe("eagle3", "Qwen3ForCausalLM", "qwen3"),
    "Eagle3DeepseekV2ForCausalLM": Recipe("eagle3", "DeepseekV2ForCausalLM"),
    "Eagle3DeepseekV3ForCausalLM": Recipe(
        "eagle3", "DeepseekV3ForCausalLM", keys=(("model_type", "deepseek_v2"),)
    ),
    "DFlashDraftModel": Recipe("dflash", "Qwen3ForCausalLM", "qwen3"),
    "DFlashMuseGlimmerAssistantModel": Recipe("dflash", "LlamaForCausalLM", "qwen3"),
    "MuseGlimmerAssistantModel": Recipe("dflash", "LlamaForCausalLM", "qwen3"),
    "Qwen3DSparkModel": Recipe("dspark", "Qwen3ForCausalLM", "qwen3"),
    "Gemma4DSparkModel": Recipe(
        "dspark",
        "Gemma4ForConditionalGeneration",
        keys=(
            ("per_layer_config", {}),
            ("attention_k_eq_v", True),
            ("layer_types", ["full_attention"]),
        ),
    ),
    "DeepSeekMTPModel": Recipe("mtp", "DeepseekV3ForCausalLM", carries_normed=True),
    "DeepseekV32MTPModel": Recipe("mtp", "GlmMoeDsaForCausalLM", carries_normed=True),
    "Glm4MoeMTPModel": Recipe("mtp", "Glm4MoeForCausalLM"),
    "Glm4MoeLiteMTPModel": Recipe("mtp", "Glm4MoeLiteForCausalLM"),
    "Qwen3NextMTP": Recipe("mtp", "Qwen3NextForCausalLM"),
    "Qwen3_5MTP": Recipe("mtp", "Qwen3_5ForConditionalGeneration"),
    "Qwen3_5MoeMTP": Recipe("mtp", "Qwen3_5MoeForConditionalGeneration"),
    "MiMoMTPModel": Recipe("mtp", "MiMoForCausalLM", is_fed_normed=False),
    "ErnieMTPModel": Recipe("mtp", "Ernie4_5_MoeForCausalLM"),
    "MiMoV2MTPModel": Recipe("mtp", "MiMoV2FlashForCausalLM"),
    "DeepSeekV4MTPModel": Recipe("mtp", "DeepseekV4ForCausalLM"),
    "MiniMaxM3MTP": Recipe("mtp", "MiniMaxM3SparseForConditionalGeneration"),
    "ExaoneMoeMTP": Recipe("mtp", "ExaoneMoeForCausalLM"),
    "Exaone4_5_MTP": Recipe("mtp", "Exaone4_5_ForConditionalGeneration"),
    "NemotronHMTPModel": Recipe("mtp", "NemotronHForCausalLM"),
    "Qwen4ExpMTP": Recipe("mtp", "Qwen4ExpForCausalLM"),
    "KimiK3MTPModel": Recipe("mtp", "KimiK3ForConditionalGeneration"),
    "EagleLlama4ForCausalLM": Recipe(
        "eagle",
        "Llama4ForCausalLM",
        keys=(
            ("moe_layers", []),
            ("yoco_global_kv_layer", None),
            ("yoco_local_kv_layer", None),
            _WHOLE_VOCABULARY,
        ),
    ),
    "EagleMiniCPMForCausalLM": Recipe("eagle", "MiniCPMForCausalLM"),
    "EagleMistralLarge3ForCausalLM": Recipe(
        "eagle", "MistralLarge3ForCausalLM", keys=(("model_type", "deepseek_v2"),)
    ),
    "DFlashLagunaForCausalLM": Recipe("dflash", "LagunaForCausalLM", keys=(_WHOLE_VOCABULARY,)),
}
_DEFAULT_DRAFTERS = {
    "eagle": "EagleLlamaForCausalLM",
    "eagle3": "Eagle3LlamaForCausalLM",
    "dflash": "DFlashDraftModel",
    "dspark": "Qwen3DSparkModel",
}
BODY_KEY = "transformer_layer_config"
_RESERVED_SETTINGS = ("method", "model", "num_speculative_tokens", "max_model_len")
# Where a drafter's config may list layer ids, as (sub-table, key). Each value is the offset that
# converts those ids to vLLM's, in which 0 is the embedding.
_LAYER_ID_LOCATIONS = {
    (None, "eagle_aux_hidden_state_layer_ids"): 0,
    (None, "aux_hidden_state_layer_ids"): 0,
    ("eagle_config", "eagle_aux_hidden_state_layer_ids"): 0,
    ("dflash_config", "target_layer_ids"): 1,
    (None, "target_layer_ids"): 1,
    (None, "dspark_target_layer_ids"): 1,
}


def mtp_of(target: str) -> str | None:
    """Return the name of a target architecture's MTP drafter, or None if ehs-repro has none."""
    return next((n for n, each in RECIPES.items() if each[:2] == ("mtp", target)), None)


class Drafts(Table):
    """The `drafts` table: speculative decoding with a drafter, in place of extraction.

    Extraction is itself a speculative method, but it allows only one speculative token.
    """

    method: Method
    tokens: Annotated[int, Field(ge=1, le=256)]
    max_model_len: Length | None = None
    drafter: str | None = None
    """The drafter's architecture. Default: the method's standard drafter, or the target model's
    architecture for `draft_model`.
    """
    config: dict[str, JsonValue] = {}
    """Keys of the drafter's config.json. If `architectures` is among them, this is the whole file.
    """
    settings: dict[str, JsonValue] = {}
    """Additional keys for vLLM's speculative config."""

    @property
    def architecture(self) -> str | None:
        return self.drafter or _DEFAULT_DRAFTERS.get(self.method)

    @property
    def is_lookup(self) -> bool:
        return self.method in LOOKUP_METHODS

    @property
    def drafts_a_block(self) -> bool:
        """Whether the drafter is DFlash, or DSpark, which adds a Markov head to DFlash."""
        return self.method in ("dflash", "dspark")

    @property
    def is_fed_layers(self) -> bool:
        """Whether the drafter takes the states of several target layers, chosen by layer id."""
        return self.method == "eagle3" or self.drafts_a_block

    @property
    def reads_next_token(self) -> bool:
        """Whether the drafter's input at each position includes the token of the next position."""
        return self.method in ("eagle", "eagle3", "mtp")

    @property
    def is_parallel(self) -> bool:
        """Whether one forward pass produces all the draft tokens of a drafting step."""
        return self.drafts_a_block or bool(self.settings.get("parallel_drafting"))

    @property
    def reads_earlier_drafts(self) -> bool:
        """Whether a draft's logits depend on the draft tokens before it in the same step."""
        return self.method == "dspark" or not self.is_parallel

    @model_validator(mode="after")
    def _is_consistent(self) -> "Drafts":
        if taken := [key for key in _RESERVED_SETTINGS if key in self.settings]:
            raise ValueError(f"has settings.{taken[0]}, which ehs-repro sets; remove that key")
        known = [name for name, recipe in RECIPES.items() if recipe.method == self.method]
        if self.drafter and self.method != "draft_model" and self.drafter not in known:
            hint = did_you_mean(self.drafter, known).removesuffix("?")
            raise ValueError(
                f"has the drafter {self.drafter!r:.200}, which ehs-repro cannot build for "
                f"{self.method}" + (f".{hint}" if hint else "")
            )
        named_ids(self.config)
        return self


def body_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a drafter's config that describes its decoder layers."""
    body = config.get(BODY_KEY)
    return body if isinstance(body, dict) else config


def _id_lists(config: dict[str, Any]) -> list[tuple[dict[str, Any], str, int]]:
    """Return (dict, key, offset) for each list of layer ids in a drafter's config.

    `dict[key]` is the list. Adding `offset` to its ids gives vLLM's ids, in which 0 is the
    embedding.
    """
    tables = [
        (config.get(name) if name else config, key, n)
        for (name, key), n in _LAYER_ID_LOCATIONS.items()
    ]
    return [
        (table, key, n)
        for table, key, n in tables
        if isinstance(table, dict) and table.get(key) is not None
    ]


def named_ids(config: dict[str, Any]) -> list[int] | None:
    """Return the target model's layer ids that a drafter's config lists, or None if it lists none.

    They are converted to vLLM's ids, in which 0 is the embedding. Raise ValueError if a list is
    malformed, or if two lists in the config disagree.
    """
    found = []
    for table, key, offset in _id_lists(config):
        ids = table[key]
        if not (isinstance(ids, list) and all(type(n) is int and n + offset >= 0 for n in ids)):
            raise ValueError(f"has {ids!r:.200} as {key}, which must be a list of layer ids")
        found += [[each + offset for each in ids]] if ids else []
    if any(ids != found[0] for ids in found):
        raise ValueError(f"has several lists of layer ids, and they disagree: {found}")
    return found[0] if found else None


def rewrite_ids(config: dict[str, Any], ids: list[int]) -> None:
    """Replace each list of layer ids in a drafter's config with `ids`, in place.

    `ids` are vLLM's ids, in which 0 is the embedding. They are shifted by one for a list that
    counts from the first layer's output, as DFlash's does.
    """
    for table, key, offset in _id_lists(config):
        table[key] = [each - offset for each in ids]
