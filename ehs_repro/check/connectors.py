"""Works out how to run the KV connector that a user's --kv-transfer-config names."""

from dataclasses import dataclass
from typing import Any

from ..cases.connectors import (
    EXTRACTION_CONNECTOR,
    LOCK_OPTION,
    MULTI_CONNECTOR,
    OFFLOADING_CONNECTORS,
    CaseConnector,
)
from ..formats.protocol import Connector
from ..session.connectors import shipped_connector

_SIZE_KEYS = ("cpu_bytes_to_use", "cpu_bytes_to_use_per_rank")
_PATH_KEY = "shared_storage_path"


@dataclass(frozen=True)
class ConnectorPlan:
    """The connectors to run in place of the user's, or the reason why they cannot run."""

    saves_states: bool = False
    """Whether the user's connectors include one that is known to save hidden states."""
    saving: Connector | None = None
    """The connector that replaces vLLM's extraction connector, if any."""
    added: CaseConnector | None = None
    untestable: str | None = None
    """A phrase for what cannot be run, such as "the connector NixlConnector"."""


def _settings(transfer: dict[str, Any], *without: str) -> dict[str, Any]:
    given = transfer.get("kv_connector_extra_config") or {}
    return {key: value for key, value in given.items() if key not in without}


def connector_warnings(transfer: dict[str, Any]) -> list[str]:
    """Return a warning for each setting of a --kv-transfer-config that restricts the clients."""
    if _settings(transfer).get(LOCK_OPTION, True):
        return []
    return [
        f"{LOCK_OPTION} is off, so a reply can name a file that is still being written, and vLLM's "
        "load_hidden_states cannot read the files. Read them only after generation has ended."
    ]


def _offloading(transfer: dict[str, Any]) -> CaseConnector:
    return CaseConnector(name=transfer["kv_connector"], config=_settings(transfer, *_SIZE_KEYS))


def _plan_for_several(inner: list[dict[str, Any]]) -> ConnectorPlan:
    """Plan a MultiConnector. It can hold the extraction connector and one that offloads."""
    names = [str(each.get("kv_connector")) for each in inner]
    saving = [each for each in inner if each.get("kv_connector") == EXTRACTION_CONNECTOR]
    others = [each for each in inner if each not in saving]
    is_plain = len(saving) == 1 and not _settings(saving[0], _PATH_KEY)
    if is_plain and not others:
        return ConnectorPlan(saves_states=True, added=CaseConnector(name=MULTI_CONNECTOR))
    if is_plain and len(others) == 1 and others[0].get("kv_connector") in OFFLOADING_CONNECTORS:
        return ConnectorPlan(saves_states=True, added=_offloading(others[0]))
    return ConnectorPlan(bool(saving), untestable=f"this MultiConnector of {', '.join(names)}")


def plan_connectors(transfer: dict[str, Any], chosen: Connector | None) -> ConnectorPlan:
    """Plan the connectors for a parsed --kv-transfer-config. `chosen` is that of --connector."""
    name, module = transfer.get("kv_connector"), transfer.get("kv_connector_module_path")
    if saving := chosen or shipped_connector(module, name):
        # Never write into the user's data folder.
        settings = _settings(transfer, _PATH_KEY) | saving.extra_config
        return ConnectorPlan(bool(name), saving.changed(extra_config=settings))
    if name is None or (name == EXTRACTION_CONNECTOR and not module):
        return ConnectorPlan(saves_states=bool(name))
    if name in OFFLOADING_CONNECTORS and not module:
        return ConnectorPlan(added=_offloading(transfer))
    if name == MULTI_CONNECTOR:
        return _plan_for_several(_settings(transfer).get("connectors", []))
    return ConnectorPlan(untestable=f"the connector {name}")
