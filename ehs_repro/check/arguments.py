"""Has vLLM parse the user's arguments, and validate them against the model's real config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cases import ServeLine
from ..catalog.architectures import read_config
from ..catalog.model_configs import find_config
from ..catalog.parsing import read_text
from ..errors import NoVerdictError, SavesNothingError, WillNotStartError
from ..followups.naming import name_findings
from ..formats.events import Raised
from ..formats.protocol import ParsedArguments
from ..policy import outcome
from ..results import Finding, Result
from ..runner.questions import parse_serve_arguments
from ..runner.workers import Workers
from . import changes, layers
from .drafter import speculation_in
from .model import UserModel, find_model, folder_with, with_overrides

_EXTRACTION_ARGUMENTS = ("speculative_config", "kv_transfer_config")
_PLAIN_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@dataclass(frozen=True)
class ServeArguments:
    """A user's `vllm serve` arguments, which vLLM has accepted."""

    line: ServeLine
    parsed: ParsedArguments
    model: UserModel | None
    """The model that the arguments name, with --hf-overrides applied."""

    @property
    def every(self) -> dict[str, Any]:
        """The engine's and the server's arguments that differ from vLLM's defaults."""
        return self.parsed.given | self.parsed.server_arguments


def accept_arguments(workers: Workers, words: list[str], timeout: float) -> ServeArguments:
    """Parse and validate the arguments, without starting an engine.

    Raise WillNotStartError if vLLM refuses them, and NoConfigError if a config.json is unavailable.
    """
    parsed = parse_serve_arguments(workers, words, timeout)
    _refuse_an_unread_config_file(words, parsed)
    if (backend := str(parsed.given.get("attention_backend"))).upper().startswith("ROCM"):
        raise NoVerdictError(f"The attention backend {backend} needs an AMD GPU, which cannot run.")
    model = original = find_model(parsed.given)
    if original and (overrides := parsed.given.get("hf_overrides")):
        assert isinstance(overrides, dict)
        model = with_overrides(original, overrides, workers.directory)
    if original and model:
        folders = {"model": folder_with(read_config(original.config), workers.directory)}
        if not (speculation := speculation_in(parsed.given)):
            layers.given_ids(parsed.given, model.depth)
        elif drafter := speculation.given.get("model"):
            path = find_config(str(drafter), speculation.given)
            folders["drafter"] = folder_with(read_config(path), workers.directory)
        parsed = parse_serve_arguments(workers, words, timeout, folders)
        _raise_if_refused(workers, parsed.refusal, model.architecture)
    elif workers.chosen_variables:  # The arguments need a model to be validated, but these do not.
        folders = {"model": folder_with(_PLAIN_MODEL, workers.directory)}
        _raise_if_refused(
            workers, parse_serve_arguments(workers, [], timeout, folders).refusal, None
        )
    left_out = changes.left_out(parsed.given | parsed.server_arguments)
    line = ServeLine(arguments=words, directory=str(Path.cwd()), left_out=left_out)
    return ServeArguments(line, parsed, model)


def _raise_if_refused(workers: Workers, raised: Raised | None, architecture: str | None) -> None:
    """Raise WillNotStartError for vLLM's exception, unless it is a known bug that a run can fix."""
    if not raised:
        return
    where = raised.model_dump(include={"error", "source", "function"})
    finding = Finding(kind="exception", message=raised.message, **where)
    result = Result(case="arguments", model=architecture, findings=[finding], **outcome("vllm", ""))
    if not name_findings(workers, result).findings[0].bug:
        release = workers.installation.version
        raise WillNotStartError(f"vLLM {release} refuses the command: {raised.message}")


def _refuse_an_unread_config_file(words: list[str], parsed: ParsedArguments) -> None:
    """Raise SavesNothingError if extraction is set up in a file that vLLM does not read."""
    path = next(
        (Path(w.removeprefix("--config=")) for w in words if w.startswith("--config=")), None
    )
    if not (parsed.ignored and path and path.is_file()):
        return
    settings = read_text(path).replace("-", "_")
    if any(key in settings and key not in parsed.given for key in _EXTRACTION_ARGUMENTS):
        raise SavesNothingError(
            f"The server saves no hidden states, because vLLM ignores {parsed.ignored[0]}."
        )
