# The rules for scaling down any model config, by field name. They also apply to nested configs,
# such as that of a vision tower.

# Size limits. A listed field whose value is above its limit is set to the limit.
at_most:
  32768: [max_position_embeddings, n_positions, model_max_length]
  1024: [vocab_size, vocab_size_per_layer_input, unpadded_vocab_size]
  128:
    [hidden_size, n_embd, d_model, embed_dim, out_hidden_size, output_dim, n_inner, ffn_dim,
     intermediate_size, intermediate_size_mlp, dense_intermediate_size, ffn_hidden_size,
     prefix_dense_intermediate_size, projector_hidden_size, encoder_ffn_dim, projector_input_dim,
     projector_output_dim, vision_output_dim, output_proj_dims,
     text_hidden_size, projection_hidden_dim, projection_intermediate_size, moe_hidden_size,
     audio_hidden_size, routed_expert_hidden_size, ple_embed_dim, mm_embed_dim, hidden_sizes]
  64:
    [moe_intermediate_size, shared_expert_intermediate_size, shared_intermediate_size,
     moe_shared_expert_intermediate_size, expert_intermediate_size, moe_latent_size,
     attention_chunk_size, global_head_dim, num_position_embeddings, position_embedding_size]
  32:
    [head_dim, attention_head_dim, swa_head_dim, swa_v_head_dim, q_lora_rank,
     linear_head_dim, linear_key_head_dim, linear_value_head_dim, mamba_head_dim,
     o_lora_rank, hc_lowrank]
  16:
    [ssm_state_size, chunk_size, rotary_dim,
     hidden_size_per_layer_input]
  8: [sliding_window, sliding_window_size, mamba_num_heads]
  4:
    [num_attention_heads, swa_num_attention_heads, num_attention_heads_per_layer, n_head, num_heads,
     encoder_attention_heads, linear_num_value_heads, index_n_heads,
     num_experts, num_local_experts, n_routed_experts, moe_num_experts]
  2: [linear_num_heads, linear_num_key_heads, n_groups, n_group, num_expert_group, encoder_layers, o_groups,
      num_filters, hc_sinkhorn_iters]
  1: [depths, topk_group, n_shared_experts, num_shared_experts, moe_num_shared_experts]
  0: [num_nextn_predict_layers, mtp_num_hidden_layers, num_mtp_modules]

# These limits replace those above on an H100 and a B200. vLLM chooses FlashInfer's kernels only for
# heads of at least 64, and only if each of two tensor-parallel ranks has a multiple of 128 of an MLP.
kernel_libraries:
  256:
    [hidden_size, n_embd, d_model, embed_dim, out_hidden_size, output_dim, n_inner, ffn_dim,
     intermediate_size, intermediate_size_mlp, dense_intermediate_size, ffn_hidden_size,
     prefix_dense_intermediate_size, projector_hidden_size, encoder_ffn_dim, projector_input_dim,
     projector_output_dim, vision_output_dim, output_proj_dims,
     text_hidden_size, projection_hidden_dim, projection_intermediate_size, moe_hidden_size,
     audio_hidden_size, routed_expert_hidden_size, ple_embed_dim, mm_embed_dim, hidden_sizes,
     moe_intermediate_size, shared_expert_intermediate_size, shared_intermediate_size,
     moe_shared_expert_intermediate_size, expert_intermediate_size]
  128: [global_head_dim, moe_latent_size, linear_head_dim, linear_key_head_dim, linear_value_head_dim]
  64: [head_dim, attention_head_dim, swa_head_dim, swa_v_head_dim]

# These limits replace all those above when the weights are quantized, so that each of two
# tensor-parallel ranks gets whole quantization blocks of 128.
quantized:
  256:
    [intermediate_size, moe_intermediate_size, shared_expert_intermediate_size,
     shared_intermediate_size]
  128: [head_dim, q_lora_rank, o_lora_rank, linear_key_head_dim, linear_value_head_dim]

# The fields that hold the number of layers.
depth: [num_hidden_layers, n_layer, num_layers, depth]
# Counts of KV heads. Each keeps its relation to the query heads: one head (MQA), the same number
# (MHA), or fewer (GQA).
key_heads: [num_key_value_heads, swa_num_key_value_heads, num_global_key_value_heads]
# The number of experts that the router selects for each token.
experts_chosen: [num_experts_per_tok, num_experts_per_token, top_k_experts, moe_topk, moe_k]

# Scaling down keeps at least one layer of each kind. A layer's kind is determined by every list
# that has one entry per layer, and by the fields below.
# These hold a count n, which marks the first n layers or the last n layers.
counts_from_the_first: [first_k_dense_replace, num_dense_layers, max_window_layers]
counts_from_the_last: [num_kv_shared_layers]
# These list layer numbers. The value is the number that the field uses for the first layer.
lists_of_layers:
  mlp_only_layers: 0
  moe_layers: 0
  local_layer_ids: 0
  per_layer_config: 0
  full_attn_idxs: 0
  fullatt_block_indexes: 0
  deepstack_visual_indexes: 0
  kv_source_layer_ids: 0
  index_source_layer_ids: 0
  kda_layers: 1
  full_attn_layers: 1

# These fields are removed, so that Transformers gets unquantized weights and runs no remote code.
dropped: [quantization_config, compression_config, auto_map, dtype, torch_dtype, _name_or_path]
