"""Keeps the stage scripts of the first release's workspaces running. They import these modules by their old names."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "tokenkiln.errors": "tokenkiln.util.errors",
    "tokenkiln.stage": "tokenkiln.stages.runner",
    "tokenkiln.configure.run": "tokenkiln.stages.configure.run",
    "tokenkiln.download.run": "tokenkiln.stages.download",
    "tokenkiln.evaluate.run": "tokenkiln.stages.evaluate",
    "tokenkiln.format.run": "tokenkiln.stages.format.run",
    "tokenkiln.logits.run": "tokenkiln.stages.logits.run",
    "tokenkiln.pack.run": "tokenkiln.stages.pack.run",
    "tokenkiln.predict.run": "tokenkiln.stages.predict.run",
    "tokenkiln.pretokenize.run": "tokenkiln.stages.pretokenize.run",
    "tokenkiln.report.run": "tokenkiln.stages.report.run",
    "tokenkiln.task.run": "tokenkiln.stages.task.run",
    "tokenkiln.tokenizer.run": "tokenkiln.stages.tokenizer",
    "tokenkiln.train.run": "tokenkiln.stages.train.run",
}
_OLD_PACKAGES = {name.removesuffix(".run") for name in MOVED if name.endswith(".run")}


class OldNames:  # a finder and a loader, without their base classes, which every stage would pay to import
    """Answers an import of an old module with the new one, and of an old package with an empty one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED or name in _OLD_PACKAGES:
            return ModuleSpec(name, self, is_package=name in _OLD_PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one."""

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = import_module(MOVED[module.__name__])
