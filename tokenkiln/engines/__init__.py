"""What computes a model: transformers in this process, or servers. `opening.open_engine` gives the one a plan names."""
