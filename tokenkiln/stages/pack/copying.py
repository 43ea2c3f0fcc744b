"""Copies many short runs from files into arrays. It maps no file, so memory does not grow with the corpus."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

Files = Sequence[tuple[Path, np.ndarray]]  # files with the same layout, each with the array that its runs go to

_WINDOW = 2**20  # elements that are read at once, where runs lie close together
# A read for each run is quicker once runs are this long, or this far apart, on average.
_LONG, _FAR = 128, 2048


def copy_runs(files: Files, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
    """Run i has `lengths[i]` elements, which go from `sources[i]` in each file to `targets[i]` in its array."""
    order = np.argsort(sources)
    sources, targets, lengths = _joined(sources[order], targets[order], lengths[order])
    if lengths.mean() >= _LONG or sources[-1] - sources[0] >= _FAR * len(sources):
        for path, array in files:
            _one_by_one(path, array, *(each * array.itemsize for each in (sources, targets, lengths)))
        return
    cuts = np.flatnonzero(np.diff(sources // _WINDOW)) + 1
    for part in zip(*(np.split(each, cuts) for each in (sources, targets, lengths)), strict=True):
        _from_a_window(files, *part)


def _joined(sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Runs that follow each other on both sides become one."""
    follows = (np.diff(sources) == lengths[:-1]) & (np.diff(targets) == lengths[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    return sources[firsts], targets[firsts], np.add.reduceat(lengths, firsts)


def _one_by_one(path: Path, array: np.ndarray, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
    """All three are in bytes."""
    out = array.view("u1").data
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        for source, target, length in zip(sources.tolist(), targets.tolist(), lengths.tolist(), strict=True):
            out[target : target + length] = os.pread(descriptor, length, source)


def _from_a_window(files: Files, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
    start, end = int(sources[0]), int((sources + lengths).max())
    steps, before = np.arange(lengths.sum()), np.cumsum(lengths) - lengths
    taken, placed = np.repeat(sources - start - before, lengths) + steps, np.repeat(targets - before, lengths) + steps
    for path, array in files:
        array[placed] = np.fromfile(path, array.dtype, end - start, offset=start * array.itemsize).take(taken)
