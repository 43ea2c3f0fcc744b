"""The `task` stage."""
