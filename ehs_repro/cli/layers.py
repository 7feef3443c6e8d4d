"""The `ehs-repro layers` command, which converts layer ids between tools."""

from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from ..layer_ids import Convention, from_vllm, inner_ids, parse_ids, settings_for, to_vllm


def layers(
    ids: Annotated[list[str], Argument(metavar="IDS...", help="The layer ids, such as 2,16,29.")],
    num_layers: Annotated[int, Option(min=1, metavar="N", help="The model's num_hidden_layers.")],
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
    given = parse_ids(ids)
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
    print("\nTools whose list omits the final state (the last layer's output) add it")
    print("themselves. vLLM saves that state before the final norm, whereas")
    print("Transformers' hidden_states holds it after the norm.")
    if num_layers in inner:
        print(
            f"Id {max(given)} is both a drafter input and the last layer's output; "
            "vLLM saves it once, and that one saved layer serves both purposes."
        )
