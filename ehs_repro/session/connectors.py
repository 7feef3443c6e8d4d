"""Interprets --connector, --reader and --connector-config."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..cases.connectors import MULTI_CONNECTOR, OFFLOADING_CONNECTORS, CaseConnector
from ..errors import InputError, did_you_mean
from ..formats.protocol import Connector
from ..options import RunOptions

_READERS = "ehs_repro.worker.run.drivers.trainer_readers"
TRAINERS = {
    "speculators-fp8": Connector(
        module="hs_connectors.fp8_hidden_states_connector",
        name="FP8HiddenStatesConnector",
        reader=f"{_READERS}:read_speculators_fp8",
        rounds_to="fp8",
    ),
    "speculators-mooncake": Connector(
        module="hs_connectors.mooncake_hidden_states_connector",
        name="MooncakeHiddenStatesConnector",
        reader=f"{_READERS}:read_speculators_mooncake",
        uses_mooncake=True,
    ),
    "torchspec": Connector(
        module="torchspec.inference.engine.mooncake_hidden_states_connector",
        name="MooncakeHiddenStatesConnector",
        reader=f"{_READERS}:read_torchspec",
        uses_mooncake=True,
        rounds_to="bfloat16",
    ),
}
"""The trainers' connectors that ehs-repro has readers for, by the name that --connector takes."""


def chosen_connectors(options: RunOptions) -> tuple[Connector | None, CaseConnector | None]:
    """Return the connector that replaces vLLM's extraction connector, and the one to run beside it.

    --connector gives at most one of the two. A bare class name is one of vLLM's own connectors.
    """
    if (text := options.connector) is None:
        if options.reader or options.connector_config:
            raise InputError("--reader and --connector-config need --connector.")
        return None, None
    try:
        config = dict(json.loads(options.connector_config or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError(f"--connector-config is not a JSON object: {error}.") from error
    if text.isidentifier() and "Connector" in text:
        return None, _vllm_connector(text, options.reader, config)
    return _saving_connector(text, options.reader, config), None


def _vllm_connector(name: str, reader: str | None, config: dict[str, Any]) -> CaseConnector:
    if reader:
        raise InputError(
            f"--reader does not apply to --connector {name}, which runs beside vLLM's extraction "
            "connector. For a connector of your own, write --connector package.module:name."
        )
    try:
        return CaseConnector(name=name, config=config)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"--connector {name}: {problem}.") from error


def _saving_connector(text: str, reader: str | None, config: dict[str, Any]) -> Connector:
    """Return the connector that `text` names, with a shipped reader unless `reader` is given."""
    if known := TRAINERS.get(text):
        text = f"{known.module}:{known.name}"
    elif ":" not in text:
        names = [*TRAINERS, *OFFLOADING_CONNECTORS, MULTI_CONNECTOR]
        raise InputError(
            f"--connector {text}: write it as package.module:name, or give one of "
            f"{', '.join(names)}.{did_you_mean(text, names)}"
        )
    module, _, name = text.partition(":")
    connector = (None if reader else shipped_connector(module, name)) or Connector(
        module=module, name=name, reader=reader or f"{module}:read_hidden_states"
    )
    for option, value in (("--connector", text), ("--reader", connector.reader)):
        parts = value.replace(":", ".").split(".")
        if value.count(":") != 1 or not all(map(str.isidentifier, parts)):
            raise InputError(f"{option} {value}: write it as package.module:name.")
    return connector.changed(extra_config=config, import_paths=_import_paths())


def shipped_connector(module: str | None, name: str | None) -> Connector | None:
    """Return the trainer's connector that is the class `name` in `module`, if there is one."""
    known = (each for each in TRAINERS.values() if (each.module, each.name) == (module, name))
    return next((each.changed(import_paths=_import_paths()) for each in known), None)


def _import_paths() -> list[str]:
    folders = ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return [str(Path(folder).absolute()) for folder in folders]
