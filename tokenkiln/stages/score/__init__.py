"""The `score` stage."""
