"""The `pretokenize` stage."""
