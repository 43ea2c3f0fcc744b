"""Speed and memory, each beside its baseline in one run. docs/benchmarks.md has the commands and the results."""
