"""Real model architectures, scaled down and given seeded random weights.

vLLM runs them with its own model code. The expected outputs come from Transformers where possible,
and otherwise from a second vLLM engine without extraction.
"""
