"""What every artifact's manifest.json holds. Each kind of artifact adds fields of its own in a subclass."""

import copyreg
from collections.abc import KeysView
from pathlib import Path
from typing import Any

import msgspec

from tokenkiln.util.files import file_sha256

FORMAT_VERSION = 1

# Manifests travel to a DataLoader's workers. To pickle UNSET, Python would search every loaded module for that name,
# and the search makes transformers 5.17 import torchvision, which may be missing.
copyreg.pickle(msgspec.UnsetType, lambda _: (msgspec.UnsetType, ()))


class FileSum(msgspec.Struct):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileSum":
        return cls(path.stat().st_size, file_sha256(path))


class Manifest(msgspec.Struct, kw_only=True):
    """A stage leaves these fields to `drafting`. A subclass's are stored in the order in which it lists them."""

    format_version: int = FORMAT_VERSION
    kind: str = ""
    private_files: dict[str, FileSum] | None = None  # those that lie in the user's cache
    files: dict[str, FileSum] = {}
    checksum: str = ""  # of all other fields

    def stored(self) -> dict[str, object]:
        """As manifest.json has it."""
        own = msgspec.to_builtins(self)
        for shared in Manifest.__struct_fields__:
            own.pop(shared, None)
        values = {"format_version": self.format_version, "kind": self.kind, **own}
        if self.private_files is not None:
            values["private_files"] = msgspec.to_builtins(self.private_files)
        values["files"] = msgspec.to_builtins(self.files)
        if self.checksum:
            values["checksum"] = self.checksum
        return values

    # In the first release a manifest was a dict, and users' code may still read it as one.

    def __getitem__(self, key: str) -> Any:
        return self.stored()[key]

    def __contains__(self, key: str) -> bool:
        return key in self.stored()

    def get(self, key: str, default: object = None) -> Any:
        return self.stored().get(key, default)

    def keys(self) -> KeysView[str]:
        return self.stored().keys()
