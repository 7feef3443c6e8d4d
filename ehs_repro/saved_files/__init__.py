"""Reads one file of saved hidden states, in any tool's layout, and checks it by itself."""
