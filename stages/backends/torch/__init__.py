"""The PyTorch backend: the reference for the others, and what they fall back to."""
