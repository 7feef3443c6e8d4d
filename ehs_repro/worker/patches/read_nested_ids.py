"""Reads EAGLE-3's layer ids under `eagle_config` too."""

from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

from ehs_repro.worker.planting import rewrite

old = 'drafter_config.get("layer_ids")'
rewrite(
    eagle3_utils,
    "get_eagle3_aux_layers_from_config",
    {old: old + ' or drafter_config.get("eagle_aux_hidden_state_layer_ids")'},
)
