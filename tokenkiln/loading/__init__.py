"""Artifacts as a trainer wants them."""
