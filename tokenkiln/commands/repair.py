"""`tokenkiln verify --repair`: a good copy of a file, in data/, DVC's cache or the remote, mends the others."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenkiln.artifacts.dvc_store import DvcStore, RemoteUnreachable, file_md5, is_intact
from tokenkiln.artifacts.folder import AnyArtifact
from tokenkiln.artifacts.manifest import FileSum
from tokenkiln.artifacts.ownership import MANIFEST, entries, first_link
from tokenkiln.artifacts.site import Site
from tokenkiln.stages.table import STAGES
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import copy_atomic, read_remembered, to_json, write_atomic
from tokenkiln.util.terminal import say, warn


class Repair:
    def __init__(self, site: Site, store: DvcStore, scratch: Path) -> None:
        self._site, self._store, self._copy = site, store, scratch / "copy"
        self._remote = True
        # Objects that were damaged here, and so may have been pushed or pulled like that.
        self._suspects_file = site.work / "suspects.json"
        self._suspects = set(read_remembered(self._suspects_file, list[str]) or ())

    def run(self) -> None:
        self._mend_cache()
        for stage in STAGES.values():
            for folder in sorted(self._site.data.glob(stage.outputs)):
                if (folder / MANIFEST).exists() and not first_link(self._site.data, folder):
                    self._mend_artifact(folder)
        self._mend_remote()

    def _fetch(self, md5: str) -> bool:
        try:
            return self._store.fetch(md5, self._copy, self._remote)
        except RemoteUnreachable as error:
            warn(f"{error}, so only this machine's copies are used.")
            self._remote = False
            return False

    def _mend_cache(self) -> None:
        store, damaged = self._store, self._store.damaged_objects()
        self._suspects.update(damaged)
        write_atomic(self._suspects_file, to_json(sorted(self._suspects)))
        for md5 in damaged:
            store.cached(md5).unlink()
        for path, md5 in store.locked.items():  # lists of files first, since they say where the others belong
            if md5.endswith(".dir") and md5 in damaged:
                self._copy.write_bytes(_listing_of(self._site.root / path))
                self._restore_object(md5, [self._copy])
        places: dict[str, list[Path]] = {}
        for name, md5 in store.locked_files(self._site.root).items():
            places.setdefault(md5, []).append(self._site.root / name)
        for md5 in damaged:
            if store.cached(md5).exists() or self._restore_object(md5, places.get(md5, [])):
                say(f"repair: mended {md5} in DVC's cache")
            else:
                say(f"repair: removed {md5} from DVC's cache, since there is no good copy of it")

    def _restore_object(self, md5: str, candidates: list[Path]) -> bool:
        good = next((path for path in candidates if is_intact(path, md5)), None)
        if good or self._fetch(md5):
            self._store.put(md5, good or self._copy)
        return self._store.cached(md5).exists()

    def _mend_artifact(self, folder: Path) -> None:
        locked = self._store.locked_files(folder)
        for name, expected in _damaged_files(folder):
            shown = (folder / name).relative_to(self._site.root)
            # The output may be newer than dvc.lock, so its own manifest has the last word.
            if name in locked and self._fetch(locked[name]) and expected in (None, FileSum.of(self._copy)):
                copy_atomic(self._copy, folder / name)
                say(f"repair: mended {shown}")
            else:
                say(f"repair: there is no good copy of {shown}. Run `dvc repro`, which makes it again.")
            if name in locked:
                self._suspects.add(locked[name])

    def _mend_remote(self) -> None:
        store = self._store
        try:
            if self._remote and store.has_remote:
                current = {*store.locked.values(), *store.locked_files(self._site.root).values()}
                self._suspects.update(filter(store.other_size_on_remote, current))
            for md5 in sorted(self._suspects):
                if self._remote and self._store.cached(md5).exists():
                    if self._store.mend_remote(md5):
                        say(f"repair: mended {md5} on the remote")
                    self._suspects.remove(md5)
        except RemoteUnreachable as error:
            warn(f"{error}.")
        write_atomic(self._suspects_file, to_json(sorted(self._suspects)))
        if self._store.has_remote and not self._suspects.isdisjoint(self._store.locked_files(self._site.root).values()):
            warn("the remote may hold a damaged copy too. After `dvc repro`, run `tokenkiln verify --repair` again.")


def _damaged_files(folder: Path) -> Iterator[tuple[str, FileSum | None]]:
    """Each with what it should be. The caller has tried to mend a damaged manifest before this goes on."""
    try:
        AnyArtifact(folder)
    except KilnError as error:
        if "damaged" in str(error):  # and not from a newer release
            yield MANIFEST, None
    try:
        files = AnyArtifact(folder).manifest.files
    except KilnError:
        return
    for name, expected in files.items():
        if not (folder / name).is_file() or FileSum.of(folder / name) != expected:
            yield name, expected


def _listing_of(folder: Path) -> bytes:
    """As DVC writes it. It is used only if its hash comes out right."""
    files = [{"md5": file_md5(folder / name), "relpath": name} for name in sorted(entries(folder))]
    return json.dumps(files).encode()


def repair_workspace(site: Site, store: DvcStore) -> None:
    site.work.mkdir(parents=True, exist_ok=True)
    with site.lock_all(), tempfile.TemporaryDirectory(dir=site.work) as scratch:
        Repair(site, store, Path(scratch)).run()
