"""Recognises the pipeline's own files, so that a pattern such as `**/*.jsonl` never reads them back as data."""

import os
from pathlib import Path

from tokenkiln.artifacts.ownership import named_files
from tokenkiln.stages.table import STAGES

_DEPTHS = {stage.folder: 1 + len(stage.per) for stage in STAGES.values()}


class Outputs:
    def __init__(self, root: Path) -> None:
        self._pins, self._data = Path(os.path.realpath(root / "pins.json")), Path(os.path.realpath(root / "data"))
        self._named: dict[Path, set[str]] = {}

    def holds(self, file: Path, searched: Path) -> bool:
        """False if the folder that was searched lies inside the output. The user meant that, and gets an error."""
        file = Path(os.path.realpath(file.parent), file.name)
        if not file.is_relative_to(self._data):
            return file == self._pins
        top = self._data / "scratch" if file.is_relative_to(self._data / "scratch") else self._data
        parts = file.relative_to(top).parts
        if not parts or parts[0] not in (*_DEPTHS, "plans"):
            return False
        output = top.joinpath(*parts[: _DEPTHS.get(parts[0], 1)])
        if Path(os.path.realpath(searched)).is_relative_to(output):
            return False
        if parts[0] == "plans":
            return file.suffix == ".json"
        if output not in self._named:
            self._named[output] = named_files(output)
        return file.relative_to(output).as_posix() in self._named[output]
