"""Makes training data from sources: the stages `download`, `generate`, `format` and `pack`."""
