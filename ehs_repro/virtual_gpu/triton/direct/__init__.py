"""The direct path: runs a kernel's source on NumPy scalars and arrays, without Triton tensors.

It speeds up the model runner's bookkeeping kernels, which at every step launch a few programs that
use only scalars and 1-D blocks. An operation with no NumPy rule here falls back to the interpreter,
for that operation only. So does a load or store that cannot be shown to lie inside one allocation.
"""
