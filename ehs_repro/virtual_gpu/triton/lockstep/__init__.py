"""Lockstep execution: runs many programs of a Triton kernel in one pass through its source.

A program is one instance of the kernel in the launch grid. Each value's data gets an extra, last
axis, with one entry per program or a single entry that all programs share. The interpreter is told
that every value is a scalar, so its arithmetic needs no changes, and NumPy does the broadcasting.
"""
