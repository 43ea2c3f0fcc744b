"""raw/S: a source's rows as JSON Lines."""

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest


class RawManifest(Manifest, kw_only=True):
    rows: int
    rows_by_file: dict[str, int]


class RawRows(Artifact[RawManifest]):
    manifest_type = RawManifest
