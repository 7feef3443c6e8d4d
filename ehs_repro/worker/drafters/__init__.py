"""Builds scaled-down real drafters with seeded weights, and computes their expected logits."""
