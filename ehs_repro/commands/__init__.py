"""The implementations of the commands. The `cli` package parses arguments and calls these."""
