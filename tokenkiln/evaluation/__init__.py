"""Scores models on tasks: the stage `task`, and `score` with its steps `pretokenize`, `predict` and `evaluate`."""
