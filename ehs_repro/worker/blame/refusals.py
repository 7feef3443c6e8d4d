"""Recognizes the errors with which vLLM deliberately refuses a configuration, by their messages."""

import re

from ...cases import Refusal

_REFUSALS: dict[Refusal, str] = {
    "architecture": (
        r"does not support EAGLE3|is only supported for|are not supported for now"
        r"|speculative decoding supports only"
    ),
    "cache-too-small": r"larger than the available KV|KV cache is needed|No available memory for",
    "chunked-prefill": r"does not support chunked prefill",
    "layer-ids": r"Expected \d+ auxiliary hidden states|aux\w* (hidden state )?layer",
    "parallel-eagle3": r"parallel_drafting is not supported by|P-EAGLE .* is not supported",
    "pipeline": r"(?i)pipeline.parallel\w* .*not supported|not support.* pipeline.parallel",
    "runner-feature": r"(?i)model.runner.*does not yet support|is not supported (yet\.|for DFlash)",
}
# vLLM's refusals of a connector's settings. The key shared_storage_path is not the user's mistake:
# vLLM itself passes it from the extraction connector to the offloading one.
_BAD_CONNECTOR_SETTINGS = re.compile(
    r"All connectors must use the same layout"
    r"|Unexpected kv_connector_extra_config keys(?!.*shared_storage_path)"
)


def refusal_in(error: BaseException) -> Refusal | None:
    """Return the reason, such as "chunked-prefill", if the error is vLLM rejecting a setting.

    The reason is recognized from the error's message. Return None for any other error.
    """
    if not isinstance(error, (ValueError, RuntimeError)):
        return None
    return next((name for name, text in _REFUSALS.items() if re.search(text, str(error))), None)


def refuses_connector_settings(error: BaseException) -> bool:
    return isinstance(error, ValueError) and bool(_BAD_CONNECTOR_SETTINGS.search(str(error)))
