"""Typed settings, and the plans that are cut from them."""
