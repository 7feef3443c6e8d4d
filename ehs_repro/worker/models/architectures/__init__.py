"""Real model architectures, scaled down and given seeded weights.

vLLM runs them with its own model code. The reference is Transformers where possible, and otherwise
vLLM's model without extraction.
"""
