"""Holds a run's finished shards, as CHECKSUM-NAME, until the stage ends. So a killed run resumes."""

import dataclasses
import hashlib
import shutil
from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import LogitsPlan
from tokenkiln.config.schema import Storing
from tokenkiln.util.files import digest, file_sha256, read_remembered, to_json, write_atomic


class SideFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards = {path.name.partition("-")[2]: path for path in path.glob("[!.]*.safetensors")}

    @classmethod
    def of(cls, site: Site, plan: LogitsPlan) -> "SideFolder":
        return cls(site.work / "resume" / f"logits-{plan.teacher}-{plan.source}")

    @classmethod
    def all(cls, site: Site) -> list["SideFolder"]:
        return [cls(path) for path in sorted(site.work.glob("resume/logits-*"))]

    def begin(self, storing: Storing) -> None:
        values = dataclasses.asdict(storing)
        write_atomic(self.path / f"storing-{digest(values)[:16]}.json", to_json(values))
        for name in [name for name in self.shards if not self.is_intact(name)]:
            self.shards.pop(name).unlink()

    def storings(self) -> list[Storing]:
        """The settings of each run that has worked here."""
        return [storing for path in sorted(self.path.glob("*.json")) if (storing := read_remembered(path, Storing))]

    def checksum(self, name: str) -> str:
        return self.shards[name].name.partition("-")[0]

    def is_intact(self, name: str) -> bool:
        return self.shards[name].exists() and file_sha256(self.shards[name]) == self.checksum(name)

    def add(self, name: str, content: bytes) -> None:
        path = self.path / f"{hashlib.sha256(content).hexdigest()}-{name}"
        write_atomic(path, content)
        self.shards[name] = path

    def fetch(self, name: str, target: Path) -> bool:
        if not self.is_intact(name):
            return False
        shutil.copyfile(self.shards[name], target)
        return True
