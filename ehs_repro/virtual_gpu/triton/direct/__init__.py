"""The direct path: runs a Triton kernel's source on NumPy values, without Triton tensors.

It speeds up the model runner's bookkeeping kernels, which at every step launch a few programs that
use only scalars and 1-D tensors. A "rule" in this package is the NumPy implementation of one Triton
operation. An operation with no rule falls back to the interpreter, for that operation only. So does
a load or store that cannot be shown to lie inside one allocation.
"""
