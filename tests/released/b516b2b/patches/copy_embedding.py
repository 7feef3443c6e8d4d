"""Fix: DeepSeek, GLM-5 and Kimi capture a copy of the embedding as id 0."""

from vllm.model_executor.models.deepseek_v2 import DeepseekV2Model
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32Model
from vllm.models.kimi_k3.nvidia.model import KimiLinearModel

from ehs_repro.worker.planting import rewrite

_SUM = "aux_hidden_state = hidden_states + residual"
_SUM_OR_COPY = "aux_hidden_state = hidden_states + (0 if residual is None else residual)"

rewrite(DeepseekV2Model, "forward", {_SUM: _SUM_OR_COPY})
rewrite(
    DeepseekV32Model, "forward", {"hidden_states if residual": "hidden_states.clone() if residual"}
)
rewrite(KimiLinearModel, "forward", {".append(hidden_states)": ".append(hidden_states.clone())"})
