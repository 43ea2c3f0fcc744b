"""The `tokenkiln` command. Start at `main.py`."""
