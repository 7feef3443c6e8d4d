"""Says what ehs-repro lacks to test each of vLLM's drafter classes for which it has no recipe."""

_MISSING = {
    "a way to observe its draft logits, which its own candidate selector or refiner computes": (
        "DFlash2DraftModel DFlash2BeamDraftModel DFlash2RicursiveDraftModel DSpineDraftModel "
        "LiLiCorrDraftModel Qwen3XPressModel DFlashQwen3XPressModel"
    ),
    "a config with a recurrent Markov head and a reduced vocabulary": "CohereDSparkModel",
    "a CPU implementation of the kernel concat_and_cache_mla_grouped": "K3DSparkModel",
    "a config with the DSpark settings that are particular to its target model": (
        "DSparkDraftModel DSparkV41DraftModel DSparkMiniMaxDraftModel Inkling2DSparkModel "
        "MistralLarge4DSparkModel MuseSparkDSparkModel Qwen3OmniDSparkModel"
    ),
    "a config for a drafter that shares the target model's KV cache": "Gemma4MTPModel",
    "a scaled-down target model whose workspace, which vLLM locks, is large enough for FlashKDA": (
        "Glm5NextMTPModel"
    ),
    "a scaled-down target model whose Transformers weights vLLM can load": (
        "HYV3MTPModel HYV4MTPModel HYV4DFlyModel"
    ),
    "a scaled-down target model on which vLLM and Transformers agree": "LongCatFlashMTPModel",
    "rules to scale down its target model's config": (
        "Dots3NoteMTPModel GlmOcrMTPModel InklingMTPModel Nemotron3_5TranscribeMTPModel Step3p5MTP"
    ),
    "a config for its target model": (
        "BailingMoeV25MTPModel BailingMoeV3MTPModel InternS2MobiusMTP MiMoV2OmniMTPModel "
        "NemotronShortcutMTPModel OpenPanguMTPModel ParseAuxMTPModel Step5MTP"
    ),
}


def why_untested(drafter: str) -> str:
    """Return a sentence that names what is missing to test this drafter class."""
    known = (missing for missing, names in _MISSING.items() if drafter in names.split())
    return f"ehs-repro lacks {next(known, 'a config from which to build this drafter')}."
