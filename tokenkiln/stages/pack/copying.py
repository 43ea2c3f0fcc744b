"""Copies many short runs from files into arrays. It maps no file, so memory does not grow with the corpus."""

import os
from pathlib import Path

import numpy as np


def copy_runs(path: Path, array: np.ndarray, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
    """Copy `lengths[i]` elements from `sources[i]` in a file to `targets[i]` in an array, for each i.

    The file is not mapped, so that memory does not grow with the corpus.
    """
    in_bytes = np.column_stack([sources, targets, lengths])[np.argsort(sources)] * array.itemsize
    out = array.view("u1").data
    with path.open("rb", buffering=0) as file:
        for source, target, length in in_bytes.tolist():
            out[target : target + length] = os.pread(file.fileno(), length, source)
