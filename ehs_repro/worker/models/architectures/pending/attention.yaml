# With blocks of 16 tokens, a B200 would fall back from FlashInfer's MLA to Triton's.
DeepseekV[23]For|Glm4MoeLite|AXK1|Youtu|KimiK25:
  engine: {block_size: null}
Gemma4:
  # Its two kinds of layer must keep different head sizes, or an H100 would not use FlashAttention 4.
  scaled_down: {text: {head_dim: 128}}
  # The vision tower normalizes its attention's output. If the patches averaged to nearly zero, that
  # would amplify the error of rounding the pixels to bfloat16.
  centred: {position_embedding_table: 0.25}
