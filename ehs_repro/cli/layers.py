from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from ..layer_ids import Convention, from_vllm, inner_ids, parse_ids, settings_for, to_vllm


def layers(
    ids: Annotated[list[str], Argument(metavar="IDS...", help="Such as 2,16,29.")],
    num_layers: Annotated[int, Option(min=1, metavar="N", help="The model's num_hidden_layers.")],
    source: Annotated[
        Convention, Option("--from", case_sensitive=False, help="The convention of IDS.")
    ] = Convention.vllm,
    target: Annotated[
        Convention | None,
        Option("--to", case_sensitive=False, help="Print only this one, as a JSON list."),
    ] = None,
    without_final: Annotated[
        bool, Option("--without-final", help="With --to, leave out the final state.")
    ] = False,
) -> None:
    """Convert layer ids, and show what to give each tool."""
    given = parse_ids(ids)
    inner = inner_ids(given, source, num_layers)
    if target:
        print(from_vllm(inner if without_final else to_vllm(given, source, num_layers), target))
        return
    if without_final:
        raise InputError("--without-final needs --to; the table has each tool's own way.")
    for tool, setting in settings_for(inner, num_layers).items():
        print(f"{tool:<22}{setting}")
    print("\nThe tools without the last id add that final state themselves. vLLM saves it")
    print("before the final norm, and Transformers' hidden_states holds it after.")
    if num_layers in inner:
        print(f"Id {max(given)} is the final state too, and vLLM saves it only once.")
