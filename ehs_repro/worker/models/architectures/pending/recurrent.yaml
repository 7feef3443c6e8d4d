Muse(Glimmer|Spark):
  scaled_down: {out_hidden_size: 1024}
MuseGlimmer:
  saved: {vision_config: {output_dim: 1024}}
