"""The `ehs-repro layers` command, which converts layer ids between tools."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from ..layer_ids import Convention, from_vllm, inner_ids, parse_ids, settings_for, to_vllm


def _architecture_and_depth(model: Path, num_layers: int | None) -> tuple[str, int | None]:
    from ..catalog.architectures import config_path, depth_in, read_config

    config = read_config(config_path(model))
    if (depth := depth_in(config)) and num_layers not in (None, depth):
        raise InputError(f"--num-layers is {num_layers}, but {model} has {depth} layers.")
    return config["architectures"][0], depth or num_layers


def _final_state_of(architecture: str | None, num_layers: int) -> str:
    """Return what vLLM saves under the last id, as recorded for the newest tested release."""
    if architecture is None:
        return "vLLM saves it before that norm in most architectures. Add --model to see yours."
    from ..catalog import records
    from ..final_state import FinalState
    from ..installations import NEWEST_TESTED

    if not (recorded := records.verdicts(NEWEST_TESTED)["final_states"].get(architecture)):
        return (
            f"What vLLM saves for {architecture} is not recorded. `ehs-repro models` measures it."
        )
    state = FinalState(**recorded)
    text = f"Measured for {architecture} on vLLM {NEWEST_TESTED}: {state.describe(num_layers)}"
    # The recorded factors are those of the architecture's default config.
    if state.logit_scale != 1 or state.soft_cap:
        text += " Your config may have other factors, which `ehs-repro models` measures."
    return text


def layers(
    ids: Annotated[list[str], Argument(metavar="IDS...", help="The layer ids, such as 2,16,29.")],
    num_layers: Annotated[
        int | None, Option(min=1, metavar="N", help="The model's num_hidden_layers.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(
            metavar="CONFIG",
            help="The model's config.json or its folder. It replaces --num-layers, and the output "
            "then says what the last id holds in that architecture.",
        ),
    ] = None,
    source: Annotated[
        Convention,
        Option("--from", case_sensitive=False, help="The tool whose layer numbering IDS use."),
    ] = Convention.vllm,
    destination: Annotated[
        Convention | None,
        Option(
            "--to",
            case_sensitive=False,
            help="Convert the ids for this tool only, and print a JSON list.",
        ),
    ] = None,
    without_final: Annotated[
        bool, Option("--without-final", help="With --to, omit the id of the last layer's output.")
    ] = False,
) -> None:
    """Convert layer ids between tools, and show the option to give each tool."""
    given, architecture = parse_ids(ids), None
    if model:
        architecture, num_layers = _architecture_and_depth(model, num_layers)
    if not num_layers:
        raise InputError("Give the model's config.json with --model, or --num-layers.")
    inner = inner_ids(given, source, num_layers)
    if destination:
        print(
            from_vllm(inner if without_final else to_vllm(given, source, num_layers), destination)
        )
        return
    if without_final:
        raise InputError("--without-final needs --to. Add --to, or drop --without-final.")
    for tool, setting in settings_for(inner, num_layers).items():
        print(f"{tool:<22}{setting}")
    print("\nTools whose list omits the final state (the last layer's output) add it themselves.")
    print("Transformers' hidden_states holds that state after the final norm.")
    print(_final_state_of(architecture, num_layers))
    if num_layers in inner:
        print(
            f"Id {max(given)} is both a drafter input and the last layer's output; "
            "vLLM saves it once, and that one saved layer serves both purposes."
        )
