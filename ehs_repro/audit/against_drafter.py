"""Checks that saved files have the columns, hidden size and vocabulary that a drafter needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..cases.drafters import body_of, named_ids
from ..catalog.drafters import architecture_of, read_as_exported, target_width_in
from ..errors import InputError
from ..formats.audit_results import Finding, Scanned
from ..results import counted

_DEFAULT_COLUMNS = 3
"""How many layers EAGLE-3 reads if its config lists none."""


@dataclass(frozen=True)
class DrafterNeeds:
    """What a drafter's config says about the hidden states on which it is trained."""

    columns: int
    width: int
    vocab_size: int

    def _problems(self, file: Scanned) -> Iterator[str]:
        if not file.row_shape:
            return
        columns, width = file.row_shape
        if file.layout == "flat" and columns == 1 and width % self.width == 0:
            # Without a final state in the file, nothing in it shows where one layer ends.
            columns, width = width // self.width, self.width
        if width != self.width:
            yield f"its hidden size is {width}, but the drafter's target model has {self.width}"
        elif columns not in (self.columns, self.columns + 1):
            yield (
                f"it has {counted(columns, 'column')}, but the drafter reads {self.columns}, "
                "to which a file may add the final state"
            )
        if file.highest_token >= self.vocab_size:
            yield (
                f"it has the token id {file.highest_token}, but the drafter's target model has "
                f"{self.vocab_size} tokens"
            )

    def findings(self, scanned: list[Scanned]) -> Iterator[Finding]:
        """Yield a finding for each file that does not fit.

        They are in doubt, because the files may be healthy and the drafter the wrong one.
        """
        for file in scanned:
            if detail := "; ".join(self._problems(file)):
                yield Finding(file.path, "wrong-for-drafter", detail=detail, certain=False)


def needs_of(path: Path) -> DrafterNeeds:
    """Read a drafter's config.json. Raise InputError unless it reads layers of a target model."""
    config, _ = read_as_exported(path)
    try:
        ids = named_ids(config)
    except ValueError as error:
        raise InputError(f"{path} {error}.") from error
    if not (ids or "Eagle3" in str(architecture_of(config, path))):
        raise InputError(
            f"{path} lists no layers of a target model. --drafter takes the config of an EAGLE-3, "
            "DFlash or DSpark drafter."
        )
    width, vocab_size = target_width_in(config), body_of(config).get("vocab_size")
    if not all(type(each) is int and each > 0 for each in (width, vocab_size)):
        raise InputError(f"{path} needs a hidden_size and a vocab_size that are positive integers.")
    return DrafterNeeds(len(ids) if ids else _DEFAULT_COLUMNS, width, int(str(vocab_size)))
