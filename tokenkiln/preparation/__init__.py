"""Make training data from sources, in the stages `download`, `generate`, `format` and `pack`."""
