"""Plumbing that every layer uses: errors, files, the terminal and the Hub."""
