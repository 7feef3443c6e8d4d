# The `engine` entries restore vLLM's defaults, so the settings that they override can be removed.
DeepseekV4:
  engine: {kernel_config: {enable_jit_warmup: true}}
DeepseekV41:
  engine: {attention_backend: null}
  # On a B200, vLLM uses DeepGEMM's mega_mhc only for a hidden size that is a multiple of 1024.
  scaled_down: {text: {hidden_size: 1024}}
Glm5Next:
  engine: {kernel_config: {enable_jit_warmup: true}}
DeepseekV32|GlmMoeDsa|DeepseekV4|Glm5Next|MistralLarge4:
  engine: {block_size: null}
