"""Fix: DeepSeek V3.2 and GLM-5 capture id N, after their last layer."""

from typing import Any

from vllm.models.deepseek_v32.nvidia.model import DeepseekV32Model

from ehs_repro.worker.planting import around


@around(DeepseekV32Model, "forward")
def capture(forward: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if model.end_layer not in model.aux_hidden_state_layers:
        return forward(model, *args, **kwargs)
    final: list[Any] = []
    with model.layers[-1].register_forward_hook(lambda _, __, parts: final.append(sum(parts))):
        output = forward(model, *args, **kwargs)
    states, earlier = output if isinstance(output, tuple) else (output, [])
    return states, [*earlier, *final]
