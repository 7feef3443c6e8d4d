"""Fix: DeepSeek V3.2 and GLM-5 add up all ranks' parts of the MLP's output before they capture."""

from ehs_repro.worker.planting import rewrite_sparse_decoder

rewrite_sparse_decoder("else hidden_states + residual", "else {stream}")
