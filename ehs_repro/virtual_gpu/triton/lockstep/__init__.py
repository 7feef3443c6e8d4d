"""Runs many programs of a kernel in one pass through its source.

Each value's data has one more axis, the last, with an entry for each program or one for all. To
the interpreter every value is a scalar, so its arithmetic is unchanged, and NumPy broadcasts.
"""
