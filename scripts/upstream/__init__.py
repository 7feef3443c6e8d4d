"""Runs vLLM's own tests on the virtual GPU. See scripts/upstream-tests.

The tests are downloaded from vLLM's source distribution into the cache, and are never copied into
this repository.
"""
