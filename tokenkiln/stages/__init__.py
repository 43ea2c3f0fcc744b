"""The table of stages, the runner, and a package for each stage. No stage imports another."""
