"""What the commands do. `cli` only parses, calls these, and exits."""
