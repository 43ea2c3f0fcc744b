"""Joins the features: reads params.yaml, plans every stage, and runs a stage when DVC calls its script."""
