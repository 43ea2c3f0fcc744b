"""A fast forward pass for any causal model of transformers. It imports only torch, transformers and numpy.

Start at `forest.py`. `scoring.py` and `decoding.py` are the two ways in, and `routes.py` checks that they fit a model.
"""
