"""Read files and Hub data sets into rows, and rows into conversations. Start at `reader.py` and `formats/`."""
