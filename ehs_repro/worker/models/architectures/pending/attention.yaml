# With blocks of 16 tokens, a B200 would fall back from FlashInfer's MLA to Triton's.
DeepseekV[23]For|Glm4MoeLite|AXK1|Youtu|KimiK25:
  engine: {block_size: null}
