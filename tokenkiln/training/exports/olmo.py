"""Export for OLMo-core's numpy data sets: raw arrays of tokens and unshifted masks, and where each example lies."""

import gzip
from pathlib import Path

import numpy as np

from tokenkiln.core.terminal import counted
from tokenkiln.training.exports.base import Export, Selection

_PART_TOKENS = 2**28

_SETTINGS = """\
# for NumpyPackedFSLDatasetConfig
paths: the token_ids_part_*.npy files in FOLDER
label_mask_paths: its labels_mask_part_*.npy files, in the same order
dtype: {made.dtype}  # or else it guesses one from the vocabulary
use_array_if_local: false  # or else it cuts a chat at each end token
sequence_length: {longest} or more"""


def export(selection: Selection) -> Export:
    """Lay out a split's examples end to end, in parts of whole examples."""
    packed, split = selection.pack("olmo")
    index, tokens, mask = packed.index(split), packed.tokens(split), packed.mask(split)

    def write(folder: Path) -> str:
        ends = np.cumsum(index["length"])
        parts = np.split(index, np.flatnonzero(np.diff(ends // _PART_TOKENS)) + 1)
        for number, part in enumerate(parts):
            name, end = f"part_{number:04}", 0
            with (
                (folder / f"token_ids_{name}.npy").open("wb") as token_file,  # with no header, despite the ending
                (folder / f"labels_mask_{name}.npy").open("wb") as mask_file,
                gzip.GzipFile(folder / f"token_ids_{name}.csv.gz", "wb", mtime=0) as places,
            ):
                for _, _, start, length in part:
                    token_file.write(tokens[start : start + length].data)
                    mask_file.write(mask[start : start + length].data)
                    places.write(b"%d,%d\n" % (end, end + length))
                    end += length
        return f"{counted(len(index), 'example')} with their masks, in {counted(len(parts), 'part')}"

    return Export(write, set(), _SETTINGS.format(made=packed.manifest, longest=index["length"].max()))
