"""Parses `vllm serve` arguments with the parser of the vLLM under test."""

import dataclasses
import enum
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ...cases import BLOCK_SIZE
from ...errors import InputError, did_you_mean
from ...formats.protocol import ParsedArguments, ParseJob
from . import releases
from .connectors import registered_names
from .serve_validation import validate


def to_json(value: Any) -> Any:
    """Convert a parsed value to JSON types, keeping only a config object's non-default fields."""
    if dataclasses.is_dataclass(value):
        defaults = {field.name: _default_of(field) for field in dataclasses.fields(value)}
        return to_json({k: v for k in defaults if (v := getattr(value, k, None)) != defaults[k]})
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set)):
        return [to_json(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, int) else value.name
    return value if isinstance(value, (str, int, float, type(None))) else str(value)


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    # pydantic wraps some defaults in a Field object.
    return getattr(field.default, "default", field.default)


def _refuse(message: str) -> NoReturn:
    raise InputError(message)


def _require_known_connector(transfer: Any) -> None:
    """Raise InputError if vLLM has no connector with the configured name.

    vLLM's parser accepts any name, and the server then fails to start.
    """
    if not (transfer and transfer.kv_connector) or transfer.kv_connector_module_path:
        return
    name, known = transfer.kv_connector, registered_names()
    if name not in known:
        raise InputError(
            f"no connector named {name!r} is registered.{did_you_mean(name, known)} "
            "For a connector outside vLLM, set kv_connector_module_path, or name its plugin "
            "with --env VLLM_PLUGINS=NAME."
        )


def _config_file(arguments: list[str]) -> tuple[str, dict[str, Any]] | None:
    """Return the path and settings of the `--config` file, or None if there is none.

    Raise InputError if the file is not a YAML mapping, because vLLM's error would not name the
    file.
    """
    if "--config" not in arguments[:-1]:
        return None
    path = arguments[arguments.index("--config") + 1]
    settings = yaml.safe_load(Path(path).read_bytes())
    if not isinstance(settings, dict):
        problem = "is empty" if settings is None else "is not a YAML mapping"
        raise InputError(f"{path} {problem}; it needs lines such as `max-model-len: 8192`.")
    return path, settings


def _ignored(arguments: list[str], parsed: dict[str, Any]) -> list[str]:
    """Describe each setting that vLLM's parser silently ignores, with how to write it instead.

    Those are `--config=FILE` written with an equals sign, and `key: false` in a config file where
    it has no effect.
    """
    # vLLM removes the flag when it reads the file, so here the file was not read.
    if parsed.get("config"):
        return [f"--config={parsed['config']} (write it as `--config FILE`, with a space)"]
    path, settings = _config_file(arguments) or ("", {})
    return [
        f"`{key}: false` in {path} (pass --no-{key} on the command line instead)"
        for key, value in settings.items()
        if value is False and parsed.get(str(key).replace("-", "_")) is not False
    ]


def parse(job: ParseJob) -> ParsedArguments:
    """Parse `vllm serve` arguments, and return those that differ from vLLM's defaults.

    The result also lists the settings that vLLM silently ignores. If the arguments are invalid, it
    holds only the error message.
    """
    from vllm import EngineArgs
    from vllm.config import CacheConfig
    from vllm.plugins import load_general_plugins

    arguments = job.arguments
    load_general_plugins()  # Plugins may register connectors.
    parser, serve = releases.serve_parser()
    parser.error = serve.error = _refuse
    defaults = vars(parser.parse_args(["serve"]))
    try:
        _config_file(arguments)
        parsed = vars(namespace := parser.parse_args(["serve", *arguments]))
        _require_known_connector(parsed.get("kv_transfer_config"))
    except SystemExit:
        return ParsedArguments(
            error="an option such as --help made vLLM's parser exit. Remove that option."
        )
    except Exception as error:
        return ParsedArguments(error=" ".join(str(error).split()) or type(error).__name__)
    names = [field.name for field in dataclasses.fields(EngineArgs) if field.name in parsed]
    given = {name: to_json(parsed[name]) for name in names}
    given = {name: value for name, value in given.items() if value != to_json(defaults[name])}
    # The model needs separate handling: its name may equal vLLM's default, and it is stored as
    # `model_tag` when it is given as the positional argument.
    named = parsed.get("model_tag") or given.get("model")
    others = parsed.keys() - {*names, "model_tag", "config"}
    result = ParsedArguments(
        given=given | ({"model": named} if named else {}),
        server_arguments={
            name: to_json(parsed[name])
            for name in sorted(others)
            if parsed[name] != defaults.get(name)
        },
        ignored=_ignored(arguments, parsed),
        default_block_size=getattr(CacheConfig, "DEFAULT_BLOCK_SIZE", BLOCK_SIZE),
    )
    return result.changed(**validate(namespace, job.config_folders, job.variables))
