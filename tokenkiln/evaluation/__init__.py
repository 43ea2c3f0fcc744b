"""Score models on tasks, in the stage `task`, and in `score` with its steps `pretokenize`, `predict` and `evaluate`."""
