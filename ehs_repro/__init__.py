"""Reproduce silent corruption in vLLM's hidden-state extraction, without a GPU."""
