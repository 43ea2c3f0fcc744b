"""The `logits` stage."""
