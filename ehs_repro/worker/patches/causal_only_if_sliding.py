"""Leaves DFlash's full layers non-causal, whatever its sliding ones are."""

from vllm.transformers_utils.configs.speculators import algos

from ehs_repro.worker.planting import rewrite

rewrite(
    algos,
    "update_dflash",
    {
        '= not config_dict.get(\n        "sliding_window_non_causal", True\n    )': '= False if config_dict.get("sliding_window_non_causal", True) else None'
    },
)
