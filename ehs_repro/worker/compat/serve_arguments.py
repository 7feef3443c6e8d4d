"""Reads `vllm serve` arguments with the target's own parser."""

import dataclasses
import enum
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ...errors import InputError, did_you_mean
from ...formats.protocol import ParsedArguments
from . import releases


def _plain(value: Any) -> Any:
    """As JSON, with only those fields of a config object that the user set."""
    if dataclasses.is_dataclass(value):
        defaults = {field.name: _default_of(field) for field in dataclasses.fields(value)}
        return _plain({k: v for k in defaults if (v := getattr(value, k, None)) != defaults[k]})
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set)):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, int) else value.name
    return value if isinstance(value, (str, int, float, type(None))) else str(value)


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return getattr(field.default, "default", field.default)  # pydantic wraps some in a Field.


def _refuse(message: str) -> NoReturn:
    raise InputError(message)


def _require_known_connector(transfer: Any) -> None:
    """vLLM's parser takes any name, and its server then fails to start."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if not (transfer and transfer.kv_connector) or transfer.kv_connector_module_path:
        return
    name, known = transfer.kv_connector, KVConnectorFactory._registry
    if name not in known:
        raise InputError(
            f"it has no connector {name!r}.{did_you_mean(name, known)} One from elsewhere needs "
            "kv_connector_module_path, or its plugin in --env VLLM_PLUGINS."
        )


def _config_file(arguments: list[str]) -> tuple[str, dict[str, Any]] | None:
    """Its path and settings. vLLM's own error for one that is no table does not name the file."""
    if "--config" not in arguments[:-1]:
        return None
    path = arguments[arguments.index("--config") + 1]
    settings = yaml.safe_load(Path(path).read_bytes())
    if not isinstance(settings, dict):
        problem = "is empty" if settings is None else "is no table"
        raise InputError(f"{path} {problem}; it needs lines such as `max-model-len: 8192`.")
    return path, settings


def _ignored(arguments: list[str], parsed: dict[str, Any]) -> list[str]:
    if parsed.get("config"):  # Had vLLM read the file, the flag would be gone by now.
        return [f"--config={parsed['config']}, which it reads only as `--config FILE`"]
    path, settings = _config_file(arguments) or ("", {})
    return [
        f"`{key}: false` in {path}, for which --no-{key} goes on the command line"
        for key, value in settings.items()
        if value is False and parsed.get(str(key).replace("-", "_")) is not False
    ]


def parse(arguments: list[str]) -> ParsedArguments:
    from vllm import EngineArgs
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # They may add connectors.
    parser, serve = releases.serve_parser()
    parser.error = serve.error = _refuse
    defaults = vars(parser.parse_args(["serve"]))
    try:
        _config_file(arguments)
        parsed = vars(parser.parse_args(["serve", *arguments]))
        _require_known_connector(parsed.get("kv_transfer_config"))
    except SystemExit:
        return ParsedArguments(error="it printed its help, and parsed nothing")
    except Exception as error:
        return ParsedArguments(error=" ".join(str(error).split()) or type(error).__name__)
    names = [field.name for field in dataclasses.fields(EngineArgs) if field.name in parsed]
    given = {name: _plain(parsed[name]) for name in names}
    given = {name: value for name, value in given.items() if value != _plain(defaults[name])}
    # The name may equal vLLM's default, and has an argument of its own when it comes first.
    named = parsed.get("model_tag") or given.get("model")
    others = parsed.keys() - {*names, "model_tag", "config"}
    return ParsedArguments(
        given=given | ({"model": named} if named else {}),
        of_the_server=sorted(name for name in others if parsed[name] != defaults.get(name)),
        ignored=_ignored(arguments, parsed),
    )
