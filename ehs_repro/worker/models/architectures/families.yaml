# Each entry applies to the architectures whose names start as its pattern does. Later ones win.
#
#   reference    The Transformers class, where it has another name.
#   checkpoint   What real checkpoints say and Transformers' defaults do not. It is not applied
#                to a config that the user gives.
#   shrunk       Fields to set once the config is shrunk, where a kernel or a check needs them.
#   saved        Fields that only vLLM's copy of the config gets.
#   dtype        The one that its kernels need. Otherwise float16, or float32 if it has experts.
#   card         The GPU to act as, where vLLM cannot run it on the usual one.
#   engine       Defaults for vllm.LLM.
#   renamed      Patterns in the names of saved weights, and their replacements. Null drops one.
#   transposed   Patterns of the weights that vLLM loads transposed.
#   scaled       Patterns of weights, and a factor for their seeded values.
#
# In `checkpoint`, `shrunk` and `saved`, `text` is the language model's config, wherever that lies.

DeepseekV3|GlmMoeDsa|AXK1:
  checkpoint: {text: {topk_method: noaux_tc, scoring_func: sigmoid}}
DeepseekV2:
  checkpoint: {text: {num_experts_per_tok: 6, first_k_dense_replace: 1, n_group: 1, topk_group: 1}}
Deepseek|GlmMoeDsa|AXK1|Youtu|KimiLinear:
  dtype: bfloat16 # FlashAttention does its prefills, and in float16 vLLM rescales the states.
  shrunk: {text: {head_dim: 64}}
MiniMaxM2:
  checkpoint: {text: {scoring_func: sigmoid, use_routing_bias: true, rotary_dim: 128}}
  shrunk: {text: {rotary_dim: 32}}
Afmoe:
  checkpoint: {text: {score_func: sigmoid, route_norm: true, n_group: 1, topk_group: 1}}
Qwen3Next|Qwen3_5|MiniCPM[VO]|Qwen4Exp:
  dtype: float16
Qwen3VLMoe:
  checkpoint: {text: {norm_topk_prob: true}}
Qwen2_5_VL|Qwen3VL|Qwen3Omni|Qwen3_5.*Conditional:
  checkpoint: {text: {rope_parameters: {mrope_section: [16, 24, 24]}}}
Gemma4ForConditional:
  checkpoint: {vision_config: {}}
HunYuan:
  checkpoint: {text: {head_dim: 128}}
