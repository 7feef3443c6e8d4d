"""Real drafters, shrunk and seeded, and what they should draft."""
