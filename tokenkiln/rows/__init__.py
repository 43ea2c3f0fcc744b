"""Reads rows from files, the Hub or the synthetic generator, for sources and tasks alike. No value is retyped."""
