"""Judges a running server from outside, with the server as its own reference."""
