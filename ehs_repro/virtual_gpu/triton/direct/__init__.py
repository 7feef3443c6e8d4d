"""Runs a kernel's source on NumPy's own scalars and arrays, with no tensor of Triton's around them.

It suits the kernels that keep a model runner's books, which launch a few programs of scalars and
flat blocks at each step. What it has no rule for is handed to the interpreter, one operation at a
time, and so is any access that it cannot show to be inside an allocation.
"""
