"""report/: the page about a whole run."""

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest


class ReportManifest(Manifest, kw_only=True):
    scores: list[str] = []  # a line for each score and comparison, as the terminal shows them
    attention: int = 0  # how many points the page opens with


class Report(Artifact[ReportManifest]):
    manifest_type = ReportManifest
