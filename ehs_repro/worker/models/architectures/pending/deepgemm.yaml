# The `engine` entries restore vLLM's defaults, so the settings that they override can be removed.
DeepseekV4:
  engine: {kernel_config: {enable_jit_warmup: true}}
DeepseekV41:
  engine: {attention_backend: null}
Glm5Next:
  engine: {kernel_config: {enable_jit_warmup: true}}
DeepseekV32|GlmMoeDsa|DeepseekV4|Glm5Next|MistralLarge4:
  engine: {block_size: null}
