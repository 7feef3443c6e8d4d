"""The format checks that `canary` applies when it reads a saved file."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from ehs_repro.canary.reading import SavedFile, read


@pytest.mark.parametrize(
    ("is_from_bfloat16", "columns", "kinds"),
    [(True, 3, ["wrong-format"]), (False, 3, []), (True, 1, [])],
)
def test_float16_converted_from_bfloat16_is_detected_despite_tiny_values(
    tmp_path, is_from_bfloat16, columns, kinds
):
    values = np.random.default_rng(0).normal(size=(8, columns, 64)).astype(np.float32)
    values[..., 0] *= 1e-5
    if is_from_bfloat16:
        values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    tensors = {"hidden_states": values.astype(np.float16), "token_ids": np.arange(8)}
    save_file(tensors, path := tmp_path / "a.safetensors")
    read(path, saved := SavedFile([*range(8)]), in_full=False)
    assert [fault.kind for fault in saved.faults] == kinds
