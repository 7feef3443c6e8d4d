"""Reproduce silent corruption in vLLM's hidden-state extraction, without a GPU.

PYTEST_DONT_REWRITE: the virtual GPU imports this package before pytest starts, and without this
marker pytest would warn that it cannot rewrite the assertions of its plugin.
"""
