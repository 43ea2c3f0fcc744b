"""Join the features: read params.yaml, plan every stage, and run a stage when DVC calls its script."""
