"""The `download` stage."""
