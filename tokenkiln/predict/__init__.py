"""The `predict` stage."""
