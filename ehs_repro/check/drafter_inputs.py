"""Compares the hidden states that a server saves with those that vLLM would feed a drafter.

Both runs use the same narrow copy of the user's model. It keeps all of the real model's layers, so
that no layer id is renumbered, and vLLM chooses the same default ids as for the real model.
"""

import copy
import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cases import AUTO, MAX_DEPTH, Case, Drafts, Request
from ..cases.drafters import named_ids, rewrite_ids
from ..catalog.drafters import case_fields_at_full_depth, read_as_exported
from ..catalog.model_configs import find_config
from ..errors import InputError
from ..formats.protocol import STATES_FILE
from ..formats.search_results import DrafterInputs
from ..results import Result
from . import layers
from .arguments import ServeArguments
from .command_line import CommandLine
from .drafter import speculation_in
from .scale import Plan

_TOLERANCE = 0.02
"""The relative error allowed between two runs of one model, which use the same kernels."""
_ENGINE: dict[str, Any] = {
    "enforce_eager": True,
    "block_size": AUTO,
    "enable_chunked_prefill": True,
}
_CACHE_BYTES_PER_LAYER = 4 << 20
_EAGLE3_IDS = "eagle_aux_hidden_state_layer_ids"


Rows = list[list[float]]
"""For each token, its hidden states in all columns."""
Column = list[float]
"""One layer's hidden states for all tokens."""


class _NotComparedError(Exception):
    """The two sets of hidden states cannot be compared. The message says why."""


@dataclass(frozen=True)
class TrainedDrafter:
    """The drafter that `check --drafter` names, and what the user's server extracts for it."""

    path: Path
    drafts: Drafts
    notes: list[str]
    model: Path
    depth: int
    extracted_ids: list[int]


def load_drafter(name: str, arguments: ServeArguments) -> TrainedDrafter:
    """Read the drafter's config, and raise InputError unless the two can be compared."""
    given, model = arguments.parsed.given, arguments.model
    depth = model.depth if model else None
    ids = None if speculation_in(given) else layers.given_ids(given, depth)
    if not (model and depth and ids):
        raise InputError(
            "--drafter needs the command that extracts the drafter's training data, with the "
            "target model and the layer ids."
        )
    if depth > MAX_DEPTH:
        raise InputError(f"--drafter supports {MAX_DEPTH} layers, but the model has {depth}.")
    config, notes = read_as_exported(path := find_config(name, {"hf_token": given.get("hf_token")}))
    drafts = Drafts(**case_fields_at_full_depth(config, path, str(model.config), 3)["drafts"])
    if not drafts.is_fed_layers:
        raise InputError(
            f"{path} is a drafter for {drafts.method}, which reads no intermediate layers. "
            "--drafter takes an EAGLE-3, DFlash or DSpark drafter."
        )
    return TrainedDrafter(path, drafts, notes, model.config, depth, ids)


def _columns(rows: Rows, width: int) -> list[Column]:
    starts = range(0, len(rows[0]), width)
    return [[value for row in rows for value in row[at : at + width]] for at in starts]


def _ids_of(fed: Rows, saved: dict[int, Column]) -> list[int | None]:
    """Return, for each of the drafter's input columns, the saved id with its values, or None."""

    def id_of(column: Column) -> int | None:
        distance, nearest = min((math.dist(column, own), n) for n, own in saved.items())
        return nearest if distance <= _TOLERANCE * math.hypot(*column) else None

    width = len(next(iter(saved.values()))) // len(fed)
    return [*map(id_of, _columns(fed, width))]


class DrafterComparison:
    """Runs the extraction and the drafter, and tests a corrected config if their states differ.

    `run` runs a case so that it writes STATES_FILE beside its log.
    """

    def __init__(self, drafter: TrainedDrafter, plan: Plan, run: Callable[[Case], Result]) -> None:
        self._drafter, self._run = drafter, run
        cache = {"kv_cache_memory_bytes": drafter.depth * _CACHE_BYTES_PER_LAYER}
        self._base = Case(
            model=str(drafter.model),
            depth=max(drafter.depth, 4),
            dtype=plan.dtype,
            engine=_ENGINE | cache | plan.model_settings | {"max_model_len": 32},
            requests=[Request(prompt_len=5)],
        )

    def _rows(self, purpose: str, **fields: Any) -> Rows:
        result = self._run(self._base.changed(**fields))
        if not (result.passed and result.log):
            raise _NotComparedError(f"The run that {purpose} gave no states: {result.reason}")
        return json.loads(Path(result.log).with_name(STATES_FILE).read_bytes())

    def _saved(self, ids: list[int]) -> dict[int, Column]:
        """Extract these layer ids, and return the saved columns, which are in ascending order."""
        rows = self._rows("extracts", layers=ids)
        return dict(zip(sorted(ids), _columns(rows, len(rows[0]) // len(ids)), strict=True))

    def _fed(self, config: dict[str, Any]) -> Rows:
        return self._rows("serves the drafter", drafts=self._drafter.drafts.changed(config=config))

    def _identified(self, fed: Rows, known: dict[int, Column]) -> list[int]:
        """Return the id of each of the drafter's input columns, extracting more ids if needed."""
        if None in (ids := _ids_of(fed, known)):
            # Ids 0 and N crash some models, so they are extracted only if the config names them.
            named = named_ids(self._drafter.drafts.config) or ()
            ids = _ids_of(fed, known | self._saved([*{*range(1, self._drafter.depth), *named}]))
        if None in ids:
            raise _NotComparedError(f"Column {ids.index(None)} of its input matches no layer id.")
        return [each for each in ids if each is not None]

    def compare(self, command: CommandLine, at_once: int) -> DrafterInputs:
        """Return whether the drafter is fed the saved columns and, if not, how to correct that."""
        drafter = self._drafter
        config, saved_ids = drafter.drafts.config, sorted(drafter.extracted_ids)
        found = DrafterInputs(str(drafter.path), named_ids(config), saved_ids, notes=drafter.notes)
        try:
            with ThreadPoolExecutor(at_once) as pool:
                saving = pool.submit(self._saved, drafter.extracted_ids)
                fed = pool.submit(self._fed, config).result()
            found.fed_ids = fed_ids = self._identified(fed, saved := saving.result())
        except _NotComparedError as error:
            found.reason = f"The drafter's inputs were not compared. {error}"
            return found
        final = {drafter.depth}.intersection(saved_ids).difference(fed_ids)
        inputs = [each for each in saved_ids if each not in final]
        found.matches = inputs == fed_ids and not found.is_reordered
        found.reason = _reason(found, inputs)
        if inputs != fed_ids == sorted(fed_ids):
            found.corrected_serve = command.with_layer_ids([*fed_ids, *final]).as_text([])
        if inputs and not found.matches:
            found.corrected_config = self._corrected_config(inputs, saved)
        return found

    def _corrected_config(self, ids: list[int], saved: dict[int, Column]) -> str | None:
        """Return the config's entries for these ids, if a run shows that vLLM then feeds them."""
        old = self._drafter.drafts.config
        new: dict[str, Any] = copy.deepcopy(old)
        rewrite_ids(new, ids)
        if self._drafter.drafts.method == "eagle3" or not named_ids(new):
            new[_EAGLE3_IDS] = ids
        try:
            matches = _ids_of(self._fed(new), saved) == ids
        except _NotComparedError:
            return None
        changed = {key: value for key, value in new.items() if value != old.get(key)}
        return json.dumps(changed)[1:-1] if matches else None


def _reason(found: DrafterInputs, inputs: list[int]) -> str:
    """Return sentences that give both lists of layers, and the likely cause of a difference.

    `inputs` are the saved ids that a trainer would give the drafter.
    """
    fed, named = found.fed_ids or [], found.config_ids
    text = f"The drafter is fed layer ids {fed}, and the server saves {found.saved_ids}."
    if found.is_reordered:
        text += (
            f" The drafter's config lists {named}, but vLLM feeds and saves layers in ascending "
            "order, so a trainer that follows the config would put them in another order."
        )
    elif named is None:
        text += " The drafter's config names no layer ids, so vLLM chose its default."
    elif named != fed:
        text += f" The drafter's config names {named}, but vLLM does not use those ids."
    if inputs == [each + 1 for each in fed]:
        text += (
            " Each fed id is one lower. TorchSpec and SpecForge number the first layer's output 0, "
            "where vLLM numbers it 1."
        )
    return text
