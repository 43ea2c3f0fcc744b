"""Stores a teacher's most likely tokens: the stages `logits` and `assign`."""
