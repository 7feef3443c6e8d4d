"""Builds a case's model with its reference, each in the process where it is safe."""
