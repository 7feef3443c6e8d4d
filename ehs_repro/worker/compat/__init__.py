"""Adapters for vLLM's internals: its module paths, private names and release differences.

Differences between releases are detected by feature, and not by version number.
"""
