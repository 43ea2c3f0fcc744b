"""packed/: the training and validation streams, and the index that says where each example lies."""

import numpy as np

from tokenkiln.artifacts.folder import Artifact

SPLITS = ("train", "val")
# `source` counts through the manifest's `sources`; `example` through formatted/S; `start` through the split's tokens.
INDEX = np.dtype([("source", "<i8"), ("example", "<i8"), ("start", "<i8"), ("length", "<i8")])


class Packed(Artifact):
    def tokens(self, split: str) -> np.ndarray:
        return self._split(f"{split}.bin", np.dtype(self.manifest["dtype"]).newbyteorder("<"))

    def mask(self, split: str) -> np.ndarray:
        return self._split(f"{split}_mask.bin", np.dtype("u1"))

    def index(self, split: str) -> np.ndarray:
        return self._split(f"{split}_index.bin", INDEX)

    def _split(self, name: str, dtype: np.dtype) -> np.ndarray:
        return self.array(name, dtype) if name in self.manifest["files"] else np.empty(0, dtype)
