Muse(Glimmer|Spark):
  scaled_down: {out_hidden_size: 1024}
MuseGlimmer:
  saved: {vision_config: {output_dim: 1024}}
MiniMaxM3:
  # vLLM gives the shared expert this size too, so it has to equal shared_intermediate_size.
  scaled_down: {text: {intermediate_size: 256}}
KimiK3:
  # FlashKDA needs heads of 128.
  scaled_down: {text: {linear_attn_config: {head_dim: 128}}}
