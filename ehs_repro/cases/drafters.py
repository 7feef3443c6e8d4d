"""A case's drafter, the drafters that the harness can build, and where a config names layer ids."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, JsonValue, model_validator

from ..errors import did_you_mean
from .tables import Length, Table

Method = Literal["eagle", "eagle3", "mtp", "dflash", "draft_model", "ngram"]


class Recipe(NamedTuple):
    method: Method
    target: str
    """The architecture that it drafts for, unless another is named."""
    body: Literal["llama", "qwen3"] | None = None
    """The kind of its layers. With none, they are like the target's."""
    carries_normed: bool = False
    """Whether it is trained to start each step from what its head read in the last."""
    is_fed_normed: bool = True
    """For one that is fed the target's final state: whether that is after the final norm."""
    keys: tuple[tuple[str, object], ...] = ()
    """What its config says, and the target's does not."""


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
    "DeepSeekMTPModel": Recipe("mtp", "DeepseekV3ForCausalLM", carries_normed=True),
    "DeepseekV32MTPModel": Recipe("mtp", "GlmMoeDsaForCausalLM", carries_normed=True),
    "Glm4MoeMTPModel": Recipe("mtp", "Glm4MoeForCausalLM"),
    "Glm4MoeLiteMTPModel": Recipe("mtp", "Glm4MoeLiteForCausalLM"),
    "Qwen3NextMTP": Recipe("mtp", "Qwen3NextForCausalLM"),
    "Qwen3_5MTP": Recipe("mtp", "Qwen3_5ForConditionalGeneration"),
    "Qwen3_5MoeMTP": Recipe("mtp", "Qwen3_5MoeForConditionalGeneration"),
    "MiMoMTPModel": Recipe("mtp", "MiMoForCausalLM", is_fed_normed=False),
    "ErnieMTPModel": Recipe("mtp", "Ernie4_5_MoeForCausalLM"),
}
_USUAL = {
    "eagle": "EagleLlamaForCausalLM",
    "eagle3": "Eagle3LlamaForCausalLM",
    "dflash": "DFlashDraftModel",
}
_OURS_TO_SET = ("method", "model", "num_speculative_tokens", "max_model_len")
# Each with what has to be added to number the ids as extraction does.
_PLACES_OF_IDS = {
    (None, "eagle_aux_hidden_state_layer_ids"): 0,
    (None, "aux_hidden_state_layer_ids"): 0,
    ("eagle_config", "eagle_aux_hidden_state_layer_ids"): 0,
    ("dflash_config", "target_layer_ids"): 1,
}


def mtp_of(target: str) -> str | None:
    """The name of the target's own MTP drafter, if it has a recipe."""
    return next((n for n, each in RECIPES.items() if each[:2] == ("mtp", target)), None)


class Drafts(Table):
    """Speculation other than extraction, which allows only one speculative token."""

    method: Method
    tokens: Annotated[int, Field(ge=1, le=256)]
    max_model_len: Length | None = None
    drafter: str | None = None
    """Its architecture. Default: the method's usual one, or for a draft model the target's."""
    config: dict[str, JsonValue] = {}
    """Keys of its config.json. With `architectures` among them, it is the whole file."""
    settings: dict[str, JsonValue] = {}
    """More keys of vLLM's speculative config."""

    @property
    def architecture(self) -> str | None:
        return self.drafter or _USUAL.get(self.method)

    @property
    def is_fed_layers(self) -> bool:
        return self.method in ("eagle3", "dflash")

    @property
    def is_parallel(self) -> bool:
        """Whether one pass gives all the drafts of a round."""
        return self.method == "dflash" or bool(self.settings.get("parallel_drafting"))

    @model_validator(mode="after")
    def _is_consistent(self) -> "Drafts":
        if taken := [key for key in _OURS_TO_SET if key in self.settings]:
            raise ValueError(f"has settings.{taken[0]}, which the harness sets")
        known = [name for name, recipe in RECIPES.items() if recipe.method == self.method]
        if self.drafter and self.method != "draft_model" and self.drafter not in known:
            hint = did_you_mean(self.drafter, known).removesuffix("?")
            raise ValueError(
                f"has the drafter {self.drafter!r:.200}, which the harness cannot build for "
                f"{self.method}" + (f".{hint}" if hint else "")
            )
        named_ids(self.config)
        return self


def _id_lists(config: dict[str, Any]) -> list[tuple[dict[str, Any], str, int]]:
    """Each as its table, its key there and its offset."""
    tables = [
        (config.get(name) if name else config, key, n) for (name, key), n in _PLACES_OF_IDS.items()
    ]
    return [
        (table, key, n)
        for table, key, n in tables
        if isinstance(table, dict) and table.get(key) is not None
    ]


def named_ids(config: dict[str, Any]) -> list[int] | None:
    """The layer ids that a drafter's config says it was trained on, as extraction numbers them."""
    found = []
    for table, key, offset in _id_lists(config):
        ids = table[key]
        if not (isinstance(ids, list) and all(type(n) is int and n + offset >= 0 for n in ids)):
            raise ValueError(f"has {ids!r:.200} as {key}, which must be a list of layer ids")
        found += [[each + offset for each in ids]] if ids else []
    if any(ids != found[0] for ids in found):
        raise ValueError(f"names the layer ids twice, and differently: {found}")
    return found[0] if found else None


def rewrite_ids(config: dict[str, Any], ids: list[int]) -> None:
    """Wherever it names any."""
    for table, key, offset in _id_lists(config):
        table[key] = [each - offset for each in ids]
