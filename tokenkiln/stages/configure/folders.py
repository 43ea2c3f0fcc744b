"""Keeps the folders under data/ in step with the plans, and guards users' files before DVC clears any."""

import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tokenkiln.artifacts.dvc_records import locked_outputs
from tokenkiln.artifacts.dvc_store import DvcStore, is_intact, open_store
from tokenkiln.artifacts.earlier import COSTLY, retired_folder
from tokenkiln.artifacts.folder import refuse_links
from tokenkiln.artifacts.ownership import (
    KEEP,
    MANIFEST,
    edited_files,
    entries,
    first_link,
    is_litter,
    keep_folder,
    named_files,
    other_files,
    remove_artifact,
)
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import Plan, plan_path
from tokenkiln.stages.table import STAGES, stage_of
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import file_sha256, write_atomic
from tokenkiln.util.terminal import warn

_SHOWN = 5
_PLAN_START = b'{\n "code": '


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def _refuse(found: list[str]) -> None:
    if found:
        advice = "The pipeline clears such a folder, so move what you want to keep out of it, and delete the rest."
        raise KilnError("\n".join([*found, advice]))


class Folders:
    def __init__(self, site: Site, plans: Iterable[Plan], inputs: dict[Path, str]) -> None:
        """`inputs` has each local file that a stage reads, with its key in params.yaml."""
        self._site, self._inputs, self._plans = site, inputs, list(plans)
        self._wanted = [stage_of(plan).output(plan) for plan in self._plans]
        # DVC clears all of data/eval/M, and the like, before it runs the stage whose steps write there.
        self._shared = [
            (STAGES[step].folder, *parts[1:])
            for plan, parts in zip(self._plans, self._wanted, strict=True)
            for step in stage_of(plan).steps
        ]

    @cached_property
    def _store(self) -> DvcStore | None:
        return open_store(self._site.root)

    @cached_property
    def _input_folders(self) -> dict[Path, str]:
        """Each folder above an input, by its real path. A link counts both where it lies and where it points."""
        folders: dict[Path, str] = {}
        for file, key in self._inputs.items():
            folders.setdefault(file.parent, key)
            if file.is_symlink():
                folders.setdefault(file.resolve().parent, key)
        above = {parent: key for folder, key in folders.items() for parent in (folder, *folder.parents)}
        real = {Path(os.path.realpath(folder)): key for folder, key in folders.items()}
        lexical = {Path(os.path.realpath(folder)): key for folder, key in above.items() if ".." not in folder.parts}
        return lexical | {parent: key for folder, key in real.items() for parent in (folder, *folder.parents)}

    def _input_in(self, folder: Path) -> str | None:
        return self._input_folders.get(Path(os.path.realpath(folder)))

    def refuse_inputs_in_outputs(self, top: Path) -> None:
        """`top` is data/, or the scratch folder of a trial run."""
        site = self._site
        outputs = [top.joinpath(*parts) for parts in (*self._wanted, *self._shared)]
        for folder in (*outputs, site.data / "plans", site.work):
            if key := self._input_in(folder):
                raise KilnError(
                    f"{key}: it lies in {folder.relative_to(site.root)}, which the pipeline clears and writes. "
                    "Move or copy it to a folder of your own, such as inputs/, and name that."
                )

    def refuse_other_files(self) -> None:
        site, found = self._site, []
        for plan, parts in zip(self._plans, self._wanted, strict=True):
            folder = site.data.joinpath(*parts)
            refuse_links(site, folder)
            shown = folder.relative_to(site.root)
            if folder.is_file():
                raise KilnError(f"{shown} is a file, where a stage will write a folder. Move it.")
            others = other_files(folder)
            if others and self._store:  # a pull may have brought files without their manifest
                locked = self._store.locked_files(folder)
                others = [name for name in others if name not in locked]
            if others:
                found.append(f"{shown} holds {_listed(others)}, which no stage wrote.")
            elif self._is_a_copy(plan, folder):
                found.append(f"{shown} is a copy, which no stage wrote under that name.")
        _refuse(found)

    def refuse_files_beside_steps(self) -> None:
        """Refuse what lies beside a model's results for its tasks. Call `shape` first, which removes our own."""
        wanted, found = set(self._wanted), []
        for parts in self._shared:
            folder = self._site.data.joinpath(*parts)
            refuse_links(self._site, folder)
            beside = [name for name in entries(folder) if (*parts, name.partition("/")[0]) not in wanted]
            others = sorted(name for name in beside if name != KEEP and not is_litter(name))
            if others and self._store:
                locked = self._store.locked_files(folder)
                others = [name for name in others if not (name in locked and is_intact(folder / name, locked[name]))]
            if others:
                found.append(f"{folder.relative_to(self._site.root)} holds {_listed(others)}, which no stage wrote.")
        _refuse(found)

    def _is_a_copy(self, plan: Plan, folder: Path) -> bool:
        """Whether a name that is new to params.yaml has a finished output already, such as a backup."""
        stage, root = stage_of(plan), self._site.root
        is_new = (root / "data/plans").exists() and not (root / plan_path(stage.name, stage.run_name(plan))).exists()
        if not (is_new and named_files(folder)) or self._site.receipt(folder).exists():
            return False
        return not (self._store and self._store.locked_files(folder)) and not any(
            (root / path).is_relative_to(folder) for path in locked_outputs(root)
        )

    def write_plans(self, files: dict[str, bytes]) -> None:
        root = self._site.root
        for path in (root / "data/plans").rglob("*.json"):
            if path.relative_to(root).as_posix() not in files and path.read_bytes().startswith(_PLAN_START):
                path.unlink()
        for path in (root / "data/plans").rglob(".*.json.*.tmp"):  # from a run that was killed
            path.unlink()
        for name, content in files.items():
            if not (root / name).is_file() or (root / name).read_bytes() != content:
                write_atomic(root / name, content)

    def shape(self) -> None:
        """Some stages depend on whole parent folders, so those must exist and hold nothing of a removed name."""
        data = self._site.data
        wanted = {data.joinpath(*parts) for parts in self._wanted}
        for stage in STAGES.values():
            parent = data / stage.folder
            if not stage.per or parent.is_symlink():
                continue
            keep_folder(parent)
            for folder in list(data.glob(stage.outputs)):
                if folder not in wanted and not first_link(data, folder) and not self._input_in(folder):
                    self._prune(folder, stage.folder)

    def _prune(self, folder: Path, kind: str) -> None:
        """Only what a stage wrote under this very name goes. A user's copy has a manifest too."""
        if not named_files(folder):
            return
        receipt = self._site.receipt(folder)
        written_here = receipt.is_file() and receipt.read_text() == file_sha256(folder / MANIFEST)
        locked = self._store.locked_files(folder) if self._store else {}
        if MANIFEST in locked and is_intact(folder / MANIFEST, locked[MANIFEST]):
            in_cache = self._store and all(self._store.cached(md5).exists() for md5 in locked.values())
        elif written_here:
            in_cache = False
        else:
            return
        if edited := edited_files(folder):
            shown = folder.relative_to(self._site.root)
            warn(f"{shown} is no longer used. It stays, since {edited[0]} was changed there: move or delete it.")
            return
        if kind in COSTLY and not in_cache and not other_files(folder):
            kept = retired_folder(self._site, kind)
            kept.mkdir(parents=True, exist_ok=True)
            shutil.move(folder, kept / uuid.uuid4().hex)
        remove_artifact(folder)
        receipt.unlink(missing_ok=True)
        with suppress(OSError):  # the folder of a teacher or a model goes with its last output
            folder.parent.rmdir()
