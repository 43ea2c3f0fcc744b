"""Store a teacher's most likely tokens, in the stages `logits` and `assign`."""
