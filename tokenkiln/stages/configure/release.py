"""Tells a workspace from an older release that a key needs a newer dvc.yaml."""

from pathlib import Path

from tokenkiln.config.schema import Params
from tokenkiln.util.errors import KilnError


def require_stages(root: Path, params: Params) -> None:
    pipeline = root / "dvc.yaml"
    for name, source in params.sources.items():
        if source.generate and pipeline.exists() and b"stages.generate" not in pipeline.read_bytes():
            raise KilnError(
                f"sources.{name}.generate: this workspace's dvc.yaml has no generate stage. "
                "Run `tokenkiln init . --upgrade`."
            )


def lists_output(root: Path, name: str) -> bool:
    """A file that dvc.yaml does not list would reach neither DVC's cache nor a teammate."""
    return (root / "dvc.yaml").exists() and name.encode() in (root / "dvc.yaml").read_bytes()
