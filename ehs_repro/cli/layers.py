from typing import Annotated

from typer import Argument, Option

from ..layer_ids import Convention, from_vllm, parse_ids, to_vllm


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
) -> None:
    """Convert layer ids between conventions, with the final state last."""
    in_vllm = to_vllm(parse_ids(ids), source, num_layers)
    if target:
        print(from_vllm(in_vllm, target))
        return
    for convention in Convention:
        nameless = convention.offset and 0 in in_vllm
        converted = "has no id for the embeddings" if nameless else from_vllm(in_vllm, convention)
        print(f"{convention.value:<13}{converted}")
    print("\nThe last id is the final state. vLLM saves it before the final norm;")
    print("Transformers' hidden_states holds it after the norm.")
