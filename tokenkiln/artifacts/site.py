"""Where a stage runs: everything that it needs and that must stay out of its plan."""

import dataclasses
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tokenkiln.config.plans import Pinned
from tokenkiln.config.schema import Runtime
from tokenkiln.util import hub
from tokenkiln.util.dvc_run import DvcRun
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import HashCache, to_json, write_atomic


@dataclass(frozen=True)
class Site:
    root: Path
    runtime: Runtime = field(default_factory=Runtime)
    locations: dict[str, str] = field(default_factory=dict)  # a params key → the folder of its pinned files
    scratch: Path | None = None  # takes the outputs of a trial run, and is searched first for inputs
    dvc_run: DvcRun | None = None  # None unless DVC started the stage

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def work(self) -> Path:
        """Unfinished and machine-local files, which DVC never sees."""
        return self.data / ".work"

    def output(self, *parts: str) -> Path:
        return (self.scratch or self.data).joinpath(*parts)

    def input(self, *parts: str) -> Path:
        return self.output(*parts) if self.output(*parts).exists() else self.data.joinpath(*parts)

    def shown(self, *parts: str) -> str:
        return os.path.relpath(self.output(*parts), self.root)

    def receipt(self, output: Path) -> Path:
        """Holds the hash of the manifest that a stage last wrote there, which tells that output from a copy."""
        return self.work / "written" / "-".join(output.relative_to(self.data).parts)

    @classmethod
    def load(cls, root: Path) -> "Site":
        path = cls(root).work / "site.json"
        try:
            saved = json.loads(path.read_bytes()) if path.exists() else {"runtime": {}, "locations": {}}
            runtime, locations = msgspec.convert(saved["runtime"], Runtime), saved["locations"]
        except (ValueError, LookupError, TypeError, msgspec.ValidationError):
            raise KilnError(f"{path} is damaged. Run `dvc repro`, which writes it again.") from None
        return cls(root, with_environment(runtime), locations)

    def save(self) -> None:
        saved = {"runtime": dataclasses.asdict(self.runtime), "locations": self.locations}
        write_atomic(self.work / "site.json", to_json(saved))

    def locate_model(self, origin: Pinned, weights: bool = True) -> Path:
        return self.locate(origin, hub.MODEL_FILES if weights else hub.CONFIG_FILES)

    def locate(self, origin: Pinned, patterns: Sequence[str] = ()) -> Path:
        """The folder that holds exactly the pinned files. Of a Hub repository, those that match are fetched."""
        if origin.repo:
            return hub.snapshot(origin.key, origin.repo, origin.commit, patterns)
        hashes = HashCache(self.work / "hashes.json")
        folder = Path(self.locations.get(origin.key, self.root))
        for name, sha256 in origin.files.items():
            if not (folder / name).is_file():
                raise KilnError(
                    f"{origin.key}: this stage must read {folder / name}, which is pinned but is not on this machine. "
                    "Put it there, or run `dvc repro --pull` to fetch what was made from it."
                )
            if sha256 and hashes.sha256(folder / name) != sha256:
                raise KilnError(f"{origin.key}: {folder / name} changed during the run. Run `dvc repro` again.")
        return folder

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(self.work / "locks" / name)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise KilnError(f"another run is working on {name} in this workspace. Wait for it to end.") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def lock_all(self) -> Iterator[None]:
        """Refused while any stage runs."""
        with ExitStack() as locks:
            for lock in self.work.glob("locks/*"):
                locks.enter_context(self.lock(lock.name))
            yield


def with_environment(runtime: Runtime) -> Runtime:
    """TOKENKILN_DEVICE and its like override `runtime`, so that a shared params.yaml fits every machine."""
    values, overrides = dataclasses.asdict(runtime), {}
    for name in values:
        if text := os.environ.get(f"TOKENKILN_{name.upper()}"):
            overrides[name] = text.replace(",", " ").split() if name == "servers" else _scalar(text)
    if overrides:
        from tokenkiln.config.validation import validate  # most stages never need pydantic, which is slow to import

        runtime = validate(Runtime, values | overrides, "runtime")
    _check_servers(runtime.servers)
    try:
        shlex.split(runtime.vllm_args)
    except ValueError as error:
        raise KilnError(f"runtime.vllm_args: it cannot be split into words as a shell would ({error}).") from None
    return runtime


def _scalar(text: str) -> int | bool | str:
    if text.isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _check_servers(urls: list[str]) -> None:
    for number, url in enumerate(urls):
        if "@" in url or "?" in url:  # the address is not shown, since it may hold a secret
            raise KilnError(f"runtime.servers[{number}]: give the address alone, and any key in TOKENKILN_API_KEY.")
        found = re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d+))?(?:/\S*)?", url, re.IGNORECASE)
        if not found or int(found[1] or 0) > 65535:
            raise KilnError(f'runtime.servers[{number}]: "{url}" is not an address such as http://127.0.0.1:8000.')
