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
#   centred      Patterns of weights, and the value that they are spread around.
#   processor    Arguments for the parts of its processor. With no `image`, it always needs one.
#   spelled      The text of those special tokens that vLLM or Transformers knows by their text.
#   image        The special tokens that mark an image in a prompt. Without it, there are no images.
#
# In `checkpoint`, `shrunk` and `saved`, `text` is the language model's config, wherever that lies.

.:
  centred: {A_log: -3} # A recurrent state that fades slowly shows more, and rounds less.
DeepseekV[34]|GlmMoeDsa|AXK1|KimiK25:
  checkpoint: {text: {topk_method: noaux_tc, scoring_func: sigmoid}}
DeepseekV2:
  checkpoint: {text: {num_experts_per_tok: 6, first_k_dense_replace: 1, n_group: 1, topk_group: 1}}
Deepseek|GlmMoeDsa|AXK1|Youtu|Kimi:
  dtype: bfloat16 # FlashAttention does its prefills, and in float16 vLLM rescales the states.
  shrunk: {text: {head_dim: 64}}
DeepseekV32|GlmMoeDsa|DeepseekV4|Glm5Next:
  card: H100
  dtype: bfloat16
  engine: {block_size: 64}
DeepseekV4:
  checkpoint: {text: {scoring_func: sqrtsoftplus}}
  shrunk: {text: {head_dim: 512}}
  renamed:
    {'^model\.': '', embed_tokens: embed, 'hc_head\.hc_': hc_head_, 'attn\.norm': attn.kv_norm}
  engine: {block_size: 256, kv_cache_dtype: fp8, kernel_config: {enable_jit_warmup: false}}
KimiK25:
  reference: Kimi_K25ForConditionalGeneration
  checkpoint: {tie_word_embeddings: false}
  renamed: {'model\.blocks': model.layers, mm_projector: null}
KimiLinear:
  checkpoint:
    {mla_use_nope: true, first_k_dense_replace: 1, num_hidden_layers: 4,
     mlp_layer_types: [dense, sparse, sparse, sparse],
     layer_types: [linear_attention, linear_attention, linear_attention, full_attention],
     linear_attn_config:
       {kda_layers: [1, 2, 3], full_attn_layers: [4], head_dim: 128, num_heads: 32,
        short_conv_kernel_size: 4}}
  shrunk: {linear_num_heads: 2, linear_attn_config: {num_heads: 2}}
  renamed: {'block_sparse_moe\.(gate|up|down)_proj': 'mlp.\1_proj'}
Glm5Next:
  checkpoint: {text: {mhc: true, indexer_rope_interleave: true, mla_use_nope: true, topk_method: noaux_tc, scoring_func: sigmoid}}
LightOnOCR:
  reference: LightOnOcrForConditionalGeneration
  checkpoint: {vision_feature_layer: -1, projector_hidden_act: gelu, multimodal_projector_bias: false}
MiniMaxM2:
  checkpoint: {text: {scoring_func: sigmoid, use_routing_bias: true, rotary_dim: 128}}
  shrunk: {text: {rotary_dim: 32}}
Afmoe:
  checkpoint: {text: {score_func: sigmoid, route_norm: true, n_group: 1, topk_group: 1}}
Apertus:
  dtype: bfloat16 # vLLM's activation keeps its parameters in bfloat16.
Cohere2Moe:
  saved: {sliding_window: 7} # vLLM's window is one token wider than Transformers'.
CohereCompass:
  checkpoint: {tie_word_embeddings: true, text: {logit_scale: 0.25, rope_parameters: {full_attention: null}}}
Granite:
  shrunk: {text: {attention_multiplier: 0.125}} # The default of 1 makes rounding grow.
Qwen3Next|Qwen3_5|MiniCPM[VO]:
  dtype: float16
  shrunk: {text: {rms_norm_eps: 1.0e-3}} # GDN's norm would blow up the rounding of a tiny output.
Qwen3VLMoe:
  checkpoint: {text: {norm_topk_prob: true}}
  transposed: ['experts\.(gate_up|down)_proj']
Qwen2_5_VL|Qwen3VL|Qwen3Omni|Qwen3_5.*Conditional:
  checkpoint: {text: {rope_parameters: {mrope_section: [16, 24, 24]}}}
Qwen2_5_VL|Qwen3VL|Qwen3_5.*Conditional:
  image: [vision_start_token, image_token, vision_end_token]
  spelled:
    {image_token: <|image_pad|>, video_token: <|video_pad|>,
     vision_start_token: <|vision_start|>, vision_end_token: <|vision_end|>}
Qwen3VL|Qwen3_5.*Conditional:
  checkpoint: {text: {rope_parameters: {mrope_interleaved: true}}}
  processor: {image_processor: {patch_size: 16}}
Gemma4:
  centred: {q_norm: 0.2} # Its scores are not scaled, and would make rounding grow.
Gemma4ForConditional|Gemma4Unified:
  checkpoint: {vision_config: {}}
Gemma4ForConditional:
  checkpoint: {vision_config: {default_output_length: 70}}
  image: [image_token]
  spelled: {video_token: <|video|>}
  processor: {image_processor: {max_soft_tokens: 70}}
HunYuan:
  checkpoint: {text: {head_dim: 128}}
HunYuanMoE:
  checkpoint: {text: {num_experts: 64, moe_topk: 8}}
MuseGlimmer:
  shrunk: {out_hidden_size: 512}
  saved: {vision_config: {output_dim: 512}} # The same size, where vLLM has a config class of its own.
Aria|GraniteDocling|OmniASR|VibeVoice:
  processor: {}
VibeVoice:
  renamed: {'language_model\.model\.model': language_model.model} # Transformers saves it so.
