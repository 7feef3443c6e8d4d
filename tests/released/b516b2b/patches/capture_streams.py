"""Fix: DeepSeek V4 starts with extraction, and captures id 0."""

from typing import Any

from vllm.models.deepseek_v4.nvidia.model import DeepseekV4Model
from vllm.transformers_utils.configs.extract_hidden_states import ExtractHiddenStatesConfig

from ehs_repro.worker.planting import around, rewrite

_NONE_YET = "list[torch.Tensor] = []"


@around(ExtractHiddenStatesConfig, "__init__")
def without_layer_types(initialise: Any, config: Any, model: Any = None, **kwargs: Any) -> None:
    """Only the model's own config class knows its kinds of layer."""
    if hasattr(model, "hc_mult"):
        kwargs["mlp_layer_types"] = None
    initialise(config, model, **kwargs)


rewrite(
    DeepseekV4Model,
    "forward",
    {_NONE_YET: "list = [hidden_states.clone()] if 0 in self.aux_hidden_state_layers else []"},
)
