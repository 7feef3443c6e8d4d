"""The schema of a case's `[connector]` table, which adds one of vLLM's KV connectors."""

from typing import Annotated

from pydantic import Field, JsonValue, model_validator

from .tables import MAX_CACHE_BYTES, Table

EXTRACTION_CONNECTOR = "ExampleHiddenStatesConnector"
LOCK_OPTION = "use_synchronization_lock"
"""The setting with which the extraction connector's lock files can be turned off."""
MULTI_CONNECTOR = "MultiConnector"
OFFLOADING_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
"""The connectors that keep evicted KV cache blocks in CPU memory."""


class CaseConnector(Table):
    """One of vLLM's KV connectors, by its name in vLLM's registry.

    If the case extracts hidden states, it runs beside the extraction connector in a MultiConnector.
    The name "MultiConnector" gives one that holds the extraction connector alone.
    """

    name: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
    config: dict[str, JsonValue] = {}
    """The connector's `kv_connector_extra_config`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> "CaseConnector":
        if self.name == EXTRACTION_CONNECTOR:
            raise ValueError(
                f"{self.name} already runs in every case that extracts hidden states; name another "
                "connector, or remove the table"
            )
        if self.name == MULTI_CONNECTOR and "connectors" in self.config:
            raise ValueError(
                "config.connectors is set by the harness; to run a second connector beside the "
                "extraction connector, give its name instead of MultiConnector"
            )
        size = self.config.get("cpu_bytes_to_use", 1)
        if not (type(size) is int and 1 <= size <= MAX_CACHE_BYTES):
            raise ValueError(
                f"config.cpu_bytes_to_use is {size!r}, but must be a whole number from 1 to "
                f"{MAX_CACHE_BYTES}"
            )
        return self
