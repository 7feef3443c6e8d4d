# Settings that individual families of architectures need, on top of the rules in sizes.yaml.
#
# Each top-level key is a regular expression that is matched against the start of an architecture's
# name. All matching entries are merged, and later entries win. An entry can have these keys:
#
#   transformers_class  The model's class in Transformers, if its name differs from vLLM's.
#   own_parameters      True if vLLM cannot load the checkpoint that Transformers saves. The model is
#                       then filled with seeded random values at load time, and a second vLLM
#                       engine computes the expected outputs.
#   raw_config          True to pass the config to vLLM as it is, without converting it through the
#                       Transformers config class.
#   checkpoint          Config fields that real checkpoints set and Transformers' defaults do not.
#                       They are not applied to a config.json that the user supplies.
#   scaled_down         Config fields to set after scaling down, which a kernel or a check needs.
#   saved               Config fields to set only in the config.json that vLLM loads.
#   dtype               The dtype that the model's kernels need. The default is float16, or float32
#                       for a mixture of experts, or bfloat16 for quantized weights.
#   engine              Default arguments for vllm.LLM.
#   renamed             Maps a pattern in the saved weights' names to its replacement. A replacement
#                       of null drops the weight.
#   transposed          Name patterns of the weights that vLLM expects transposed.
#   centred             Maps a weight name pattern to the mean of that weight's random values.
#   processor           Arguments for each component of the Transformers processor. If `image` is
#                       not set, this key means that the model needs a processor even for text.
#   token_text          The text of the special tokens that vLLM or Transformers looks up by text.
#   image               The special tokens that mark an image in a prompt. Without this key, the
#                       harness does not support images for the model.
#   kernel_libraries    More of these keys, which apply only on an H100 and a B200.
#   not_exercised       The code paths of the real model that the other keys switch off. Every result
#                       of the architecture lists them.
#
# Inside `checkpoint`, `scaled_down` and `saved`, the key `text` stands for the language model's
# config, wherever that is nested.

.:
  # A slowly decaying recurrent state exposes more faults, and has less rounding error.
  centred: {A_log: -3}
DeepseekV3|GlmMoeDsa|Glm4MoeLite|AXK1|KimiK25:
  checkpoint: {text: {topk_method: noaux_tc, scoring_func: sigmoid}}
Glm4MoeLite:
  checkpoint: {text: {first_k_dense_replace: 1}}
DeepseekV2:
  checkpoint: {text: {num_experts_per_tok: 6, first_k_dense_replace: 1, n_group: 1, topk_group: 1}}
Deepseek|GlmMoeDsa|Glm4MoeLite|AXK1|Youtu|Kimi:
  # Prefill uses FlashAttention, which rejects float32, and real checkpoints are in bfloat16.
  dtype: bfloat16
  scaled_down: {text: {head_dim: 64}}
DeepseekV[23]For|Glm4MoeLite|AXK1|Youtu|KimiK25|MistralLarge3:
  # With blocks of 16 tokens, a B200 would fall back from FlashInfer's MLA to Triton's.
  kernel_libraries: {engine: {block_size: auto}}
DeepseekV32|GlmMoeDsa|DeepseekV4|Glm5Next:
  dtype: bfloat16
  engine: {block_size: auto}
DeepseekV4:
  checkpoint: {text: {scoring_func: sqrtsoftplus, topk_method: noaux_tc}}
  scaled_down: {text: {head_dim: 512}}
  renamed:
    {'^model\.': '', embed_tokens: embed, 'hc_head\.hc_': hc_head_, 'attn\.norm': attn.kv_norm}
  # This is vLLM's default for the model. Naming it selects the tolerance of an fp8 cache.
  engine: {kv_cache_dtype: fp8}
DeepseekV4For:
  scaled_down: {expert_dtype: fp8}
  not_exercised: [FP4 experts]
KimiK25:
  transformers_class: Kimi_K25ForConditionalGeneration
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
  scaled_down: {linear_num_heads: 2, linear_attn_config: {num_heads: 2}}
  renamed: {'block_sparse_moe\.(gate|up|down)_proj': 'mlp.\1_proj'}
Glm5Next:
  checkpoint: {text: {mhc: true, indexer_rope_interleave: true, mla_use_nope: true, topk_method: noaux_tc, scoring_func: sigmoid}}
LightOnOCR:
  transformers_class: LightOnOcrForConditionalGeneration
  checkpoint: {vision_feature_layer: -1, projector_hidden_act: gelu, multimodal_projector_bias: false}
MiniMaxM2:
  checkpoint: {text: {scoring_func: sigmoid, use_routing_bias: true, rotary_dim: 128}}
  scaled_down: {text: {rotary_dim: 32}}
Afmoe:
  checkpoint: {text: {score_func: sigmoid, route_norm: true, n_group: 1, topk_group: 1}}
Apertus:
  # vLLM's activation function keeps its parameters in bfloat16.
  dtype: bfloat16
Cohere2(Moe|For):
  # vLLM's sliding window for this model is one token wider than Transformers' window.
  saved: {sliding_window: 7}
CohereCompass:
  checkpoint: {tie_word_embeddings: true, text: {logit_scale: 0.25, rope_parameters: {full_attention: null}}}
Granite:
  # The default multiplier of 1 would amplify rounding error.
  scaled_down: {text: {attention_multiplier: 0.125}}
Qwen3Next|Qwen3_5|MiniCPM[VO]:
  dtype: float16
  # With a smaller epsilon, GDN's norm would amplify the rounding error of a tiny output.
  scaled_down: {text: {rms_norm_eps: 1.0e-3}}
Qwen3VLMoe:
  checkpoint: {text: {norm_topk_prob: true}}
  transposed: ['experts\.(gate_up|down)_proj']
Qwen2_5_VL|Qwen3VL|Qwen3Omni|Qwen3_5.*Conditional:
  checkpoint: {text: {rope_parameters: {mrope_section: [16, 24, 24]}}}
Qwen2_5_VL|Qwen3VL|Qwen3_5.*Conditional:
  image: [vision_start_token, image_token, vision_end_token]
  token_text:
    {image_token: <|image_pad|>, video_token: <|video_pad|>,
     vision_start_token: <|vision_start|>, vision_end_token: <|vision_end|>}
Qwen3VL|Qwen3_5.*Conditional:
  checkpoint: {text: {rope_parameters: {mrope_interleaved: true}}}
  processor: {image_processor: {patch_size: 16}}
Gemma4:
  # This model does not scale its attention scores, so large queries would amplify rounding error.
  centred: {q_norm: 0.2}
  kernel_libraries:
    # Its two kinds of layer must differ in head size, or an H100 would not use FlashAttention 4.
    scaled_down: {text: {head_dim: 128}}
    # The vision tower normalizes its attention's output. If the patches averaged to nearly zero,
    # that would amplify the error of rounding the pixels to bfloat16.
    centred: {position_embedding_table: 0.25}
Llama4:
  # vLLM routes each token to exactly one expert, and in bfloat16 rounding could change which one.
  kernel_libraries: {scaled_down: {text: {num_local_experts: 1}}}
Gemma4ForConditional|Gemma4Unified:
  checkpoint: {vision_config: {}}
Gemma4ForConditional:
  checkpoint: {vision_config: {default_output_length: 70}}
  image: [image_token]
  token_text: {video_token: <|video|>}
  processor: {image_processor: {max_soft_tokens: 70}}
HunYuan|Glm4MoeFor:
  checkpoint: {text: {head_dim: 128}}
HunYuanMoE:
  checkpoint: {text: {num_experts: 64, moe_topk: 8}}
MuseGlimmer:
  scaled_down: {out_hidden_size: 512}
  # This repeats out_hidden_size, for the releases in which vLLM has its own config class.
  saved: {vision_config: {output_dim: 512}}
  kernel_libraries: {scaled_down: {out_hidden_size: 1024}, saved: {vision_config: {output_dim: 1024}}}
Aria|GraniteDocling|OmniASR|VibeVoice:
  processor: {}
VibeVoice:
  # Transformers saves these weights with an extra `.model` in their names.
  renamed: {'language_model\.model\.model': language_model.model}
InternLM3|IQuestCoder:
  transformers_class: LlamaForCausalLM
MiMoForCausalLM:
  transformers_class: Qwen2ForCausalLM
NemotronHPuzzle:
  transformers_class: NemotronHForCausalLM
Laguna:
  # vLLM does not recognize the name under which the checkpoint stores the router's bias.
  own_parameters: true
  checkpoint: {model_type: laguna}
MiMoV2(Flash)?ForCausalLM:
  # vLLM reads the field names of the remote code's config, not those that Transformers uses.
  own_parameters: true
  raw_config: true
  dtype: bfloat16
  checkpoint:
    {model_type: mimo_v2, vocab_size: 152576, hidden_size: 4096, intermediate_size: 16384,
     num_hidden_layers: 4, num_attention_heads: 64, num_key_value_heads: 4, head_dim: 192,
     v_head_dim: 128, swa_num_attention_heads: 64, swa_num_key_value_heads: 8, swa_head_dim: 192,
     swa_v_head_dim: 128, sliding_window_size: 128, sliding_window: 128, attention_bias: false,
     add_swa_attention_sink_bias: true, attention_value_scale: 0.707, partial_rotary_factor: 0.334,
     hybrid_layer_pattern: [0, 1, 1, 0], moe_layer_freq: [0, 1, 1, 1], hidden_act: silu,
     layernorm_epsilon: 1.0e-5, max_position_embeddings: 262144, moe_intermediate_size: 2048,
     n_routed_experts: 256, num_experts_per_tok: 8, n_group: 1, topk_group: 1,
     norm_topk_prob: true, scoring_func: sigmoid, tie_word_embeddings: false}
  scaled_down: {head_dim: 192, swa_head_dim: 192, swa_v_head_dim: 128}
DeepseekV41:
  checkpoint:
    model_type: deepseek_v41
    text_config:
      {vocab_size: 129280, hidden_size: 5120, moe_intermediate_size: 2304, num_hidden_layers: 4,
       num_attention_heads: 64, num_key_value_heads: 1, qk_rope_head_dim: 64, q_lora_rank: 1280,
       o_lora_rank: 1024, o_groups: 8, hidden_act: silu, swiglu_limit: 10.0, rms_norm_eps: 1.0e-20,
       attention_bias: false, tie_word_embeddings: false, max_position_embeddings: 4096,
       rope_theta: 10000, compress_rope_theta: 160000,
       rope_scaling: {rope_type: yarn, factor: 16, beta_fast: 32, beta_slow: 1,
                      original_max_position_embeddings: 256},
       n_routed_experts: 384, n_shared_experts: 1, num_experts_per_tok: 6, norm_topk_prob: true,
       routed_scaling_factor: 1.5, sliding_window: 128, compress_ratios: [0, 2, 1, 1],
       kv_source_layer_ids: [1, 2], index_source_layer_ids: [1, 2], index_n_heads: 32,
       index_head_dim: 128, index_topk: 512, hc_mult: 4, hc_sinkhorn_iters: 20, hc_eps: 1.0e-6}
  scaled_down: {text: {engram_layer_ids: [], candidate_source_layer_id: -1, index_n_heads: 32}}
  engine: {language_model_only: true}
  not_exercised: [the Engram layers, the indexer's choice among candidate blocks]
KimiK3:
  checkpoint:
    model_type: kimi_k3
    vision_config: {}
    text_config:
      {num_hidden_layers: 4, hidden_size: 7168, intermediate_size: 33792, vocab_size: 163840,
       num_attention_heads: 96, num_key_value_heads: 96, q_lora_rank: 1536, kv_lora_rank: 512,
       qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, mla_use_nope: true,
       mla_use_output_gate: true, hidden_act: situ, activation_situ_beta: 4.0,
       activation_situ_linear_beta: 25.0, attn_res_block_size: 12, first_k_dense_replace: 1,
       num_experts: 896, num_experts_per_token: 16, num_shared_experts: 2,
       moe_intermediate_size: 3072, routed_expert_hidden_size: 3584, latent_moe_use_norm: true,
       linear_attn_config:
         {kda_layers: [1, 2, 3], full_attn_layers: [4], head_dim: 128, num_heads: 96,
          short_conv_kernel_size: 4, use_full_rank_gate: true, gate_lower_bound: -5.0}}
  scaled_down: {text: {attn_res_block_size: 2, linear_attn_config: {num_heads: 2}}}
  kernel_libraries:
    scaled_down:
      text:
        # FlashKDA needs heads of 128, and the fused KDA decode kernels need at least 12 of them.
        linear_attn_config: {head_dim: 128, num_heads: 12}
        # vLLM would pad a rank's half of each expert to 256, which looks like an unsharded weight.
        min_moe_intermediate_per_partition: 128
MistralLarge3:
  # This model's checkpoints use Mistral's own weight names.
  own_parameters: true
  dtype: bfloat16
  checkpoint:
    {model_type: deepseek_v3, llama_4_scaling: {beta: 0.1, original_max_position_embeddings: 8192}}
  scaled_down: {head_dim: 64}
MistralLarge4:
  dtype: bfloat16
  checkpoint:
    {model_type: mistral_large_4, vocab_size: 204800, hidden_size: 6144, intermediate_size: 24576,
     num_hidden_layers: 4, num_attention_heads: 64, num_key_value_heads: 64, hidden_act: silu,
     rms_norm_eps: 1.0e-5, max_position_embeddings: 1048576, tie_word_embeddings: false,
     rope_parameters: {rope_type: default, rope_theta: 1.0e+6}, q_lora_rank: null,
     kv_lora_rank: 512, qk_nope_head_dim: 64, qk_rope_head_dim: 64, v_head_dim: 128,
     moe_intermediate_size: 6144, n_routed_experts: 128, n_shared_experts: 1, n_group: 1,
     num_experts_per_tok: 4, topk_group: 1, routed_scaling_factor: 1.0, first_k_dense_replace: 1,
     moe_layer_freq: 1, topk_method: null, norm_topk_prob: true, scoring_func: softmax,
     index_topk: 2048, index_n_heads: 32, index_head_dim: 128, indexer_norm_eps: 1.0e-6,
     index_sharing: [full, full, shared, full], kv_source_layers: [0, 1, 2, 3],
     nope_layer_flags: [false, false, false, true], indexer_ssmax_scaling: false,
     indexer_nope_layer_flags: [false, false, false, true], ssmax_scaling: true,
     softmax_tanh_gating: 30.0, lerope: true}
  engine: {block_size: auto}
MiniMaxM3:
  dtype: bfloat16
  checkpoint: {text: {num_hidden_layers: 4, mlp_layer_types: [dense, sparse, sparse, sparse],
                      layer_types: [full_attention, minimax_m3_sparse, minimax_m3_sparse, minimax_m3_sparse]}}
  scaled_down: {text: {head_dim: 128, rotary_dim: 64, index_n_heads: 2, intermediate_size: 64}}
  engine: {block_size: 128}
  # vLLM gives the shared expert this size too, so it has to equal shared_intermediate_size.
  kernel_libraries: {scaled_down: {text: {intermediate_size: 256}}}
MuseSpark:
  dtype: bfloat16
  # The model's own qk_scale_factor would amplify rounding error.
  scaled_down: {out_hidden_size: 512, text: {qk_scale_factor: 1.0}}
  saved: {text: {num_shared_experts: 0}}
  not_exercised: [the shared experts]
  kernel_libraries: {scaled_down: {out_hidden_size: 1024}}
Qwen4Exp:
  dtype: bfloat16
  checkpoint:
    text:
      {output_gate_type: sigmoid, indexer_n_heads: 4, indexer_kv_heads: 1, indexer_head_dim: 128, indexer_budget: 2048,
       indexer_compress_ratio: 4, rope_parameters: {partial_rotary_factor: 0.25,
       mrope_section: [11, 11, 10], mrope_interleaved: true}}
Inkling2For:
  # This model's experts exist only in NVFP4 and MXFP8.
  own_parameters: true
  raw_config: true
  dtype: bfloat16
  checkpoint:
    model_type: inkling2
    text_config:
      {vocab_size: 201024, hidden_size: 4608, num_hidden_layers: 4, num_attention_heads: 48,
       num_key_value_heads: 8, head_dim: 128, local_layer_ids: [0, 1, 2], sliding_window_size: 1024,
       n_routed_experts: 384, num_experts_per_tok: 8, intermediate_size: 2304,
       mlp_gate_softcap: 4.0, mlp_up_softcap: 25.0, model_max_length: 1048576}
  # With 16 heads, the projections need no padding on either one rank or two.
  scaled_down:
    {text: {head_dim: 64, num_attention_heads: 16, sliding_window_size: 128, rel_extent: 128,
            n_layers_per_attn_res_block: 2,
            route_scale: 2.0, hidden_size: 256}}
  # The model's own renderer does not work without a tokenizer.
  engine: {tokenizer_mode: hf}
Inkling2Loop:
  own_parameters: true
Exaone4_5:
  # vLLM's MTP drafter reads these from the top level of the config.
  saved: {vocab_size: 1024, num_nextn_predict_layers: 1}
# The config classes of these models are remote code.
DeepseekForCausalLM|MiniCPMForCausalLM:
  own_parameters: true
  raw_config: true
  checkpoint:
    {vocab_size: 102400, hidden_size: 2048, intermediate_size: 10944, num_hidden_layers: 4,
     num_attention_heads: 16, num_key_value_heads: 16, hidden_act: silu, rms_norm_eps: 1.0e-6,
     max_position_embeddings: 4096, tie_word_embeddings: false,
     rope_parameters: {rope_type: default, rope_theta: 10000.0}}
DeepseekForCausalLM:
  checkpoint:
    {model_type: deepseek, n_routed_experts: 64, n_shared_experts: 2, num_experts_per_tok: 6,
     moe_intermediate_size: 1408, first_k_dense_replace: 1, moe_layer_freq: 1, norm_topk_prob: false}
  scaled_down: {head_dim: 32}
MiniCPMForCausalLM:
  checkpoint: {model_type: minicpm, scale_emb: 1, scale_depth: 1.4, dim_model_base: 256}
