"""The `format` stage."""
