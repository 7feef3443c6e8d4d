"""Reports the inputs that the recurrent layers receive in each forward pass."""

import contextlib
from collections.abc import Iterator

from ...formats.events import StatesSeen
from ...virtual_gpu import hidden_from_race_checker
from ..compat.hooks import Worker
from ..models.recurrent import BLOCK_INDICES
from ..process.event_log import emit


def watch_states(worker: Worker) -> None:
    """Log the tokens, positions and state indices that recurrent layers get in each forward pass.

    Each layer emits one `StatesSeen` event. Only the test models' layers do so, because they copy
    those inputs into buffers (their `probe` attribute).
    """
    probes = [layer.probe for layer in worker.layers.values() if hasattr(layer, "probe")]

    @contextlib.contextmanager
    def reporting() -> Iterator[None]:
        with hidden_from_race_checker():
            for probe in probes:
                probe.take()  # Discard what warm-up runs and dummy batches recorded.
        yield
        for probe in probes:
            with hidden_from_race_checker():
                seen = probe.take()
            blocks = {name: seen.pop(name) for name in BLOCK_INDICES}
            if any(seen.values()):
                emit(StatesSeen(batch=worker.batch, kind=probe.kind, block_indices=blocks, **seen))

    if probes:
        worker.around_forward(reporting)
