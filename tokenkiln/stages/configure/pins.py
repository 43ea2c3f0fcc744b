"""pins.json: the commit of each Hub name, the hashes of each local path, and the version of lm-eval."""

import glob
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from tokenkiln.config.plans import ModelPlan, Pinned
from tokenkiln.config.schema import DEFAULT_TOKENIZER, Origin
from tokenkiln.util import hub
from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.files import HashCache, to_json, write_atomic

Lister = Callable[[Path], tuple[Path, list[Path]]]  # a path as given → a folder, and the files in it to pin


class _Saved(msgspec.Struct):
    hub: dict[str, str] = msgspec.field(default_factory=dict)
    files: dict[str, dict[str, str]] = msgspec.field(default_factory=dict)
    bases: dict[str, dict[str, str | None]] = msgspec.field(default_factory=dict)  # an adapter's path → an origin


class Pins:
    def __init__(self, root: Path, hashes: HashCache) -> None:
        self._root, self._hashes, self._path = root, hashes, root / "pins.json"
        try:
            saved = msgspec.convert(json.loads(self._path.read_bytes()) if self._path.exists() else {}, _Saved)
        except (ValueError, msgspec.ValidationError) as error:
            raise KilnError(f"pins.json is not valid JSON ({error}). Restore it from git, or delete it.") from None
        self.commits, self._saved_files = saved.hub, saved.files
        self._files, self._bases = dict(self._saved_files), saved.bases
        self.locations: dict[str, str] = {}
        self.inputs: dict[Path, str] = {}  # each local file → the key that names it

    def save(self) -> None:
        saved: dict[str, object] = {
            "hub": dict(sorted(self.commits.items())),
            "files": dict(sorted(self._files.items())),
        }
        content = to_json(saved | {"bases": dict(sorted(self._bases.items()))} if self._bases else saved)
        if not self._path.exists() or self._path.read_bytes() != content:
            write_atomic(self._path, content)

    def pin(self, key: str, origin: Origin, kind: str, lister: Lister, variant: str = "") -> Pinned:
        """`variant` tells apart two uses of one path that read different files."""
        if origin.repo:
            return Pinned(
                key,
                origin.repo,
                self._commit(key if key.endswith(")") else f"{key}.repo", origin.repo, origin.revision or "main", kind),
            )
        return Pinned(key, files=self._local(key, origin.path, lister, variant) if origin.path else {})

    def base_of(self, key: str, path: str) -> Origin:
        """What a pinned adapter names as its base model. It is remembered for teammates who lack the adapter."""
        file = Path(self.locations[key]) / "adapter_config.json"
        if file.exists() or path not in self._bases:
            try:
                config = json.loads(file.read_bytes())
                name = config["base_model_name_or_path"].strip()
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                name = ""
            is_local = (self._root / os.path.expanduser(name)).is_dir() or f"{name} (weights)" in self._saved_files
            if name and is_local:
                self._bases[path] = {"path": name}
            elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
                self._bases[path] = {"repo": name, "revision": config.get("revision")}
            else:
                raise KilnError(
                    f'{key}: this is an adapter, and its base model "{name}" is not here. '
                    f"Set base_model_name_or_path in {file} to that model's repo or folder."
                )
        return msgspec.convert(self._bases[path], Origin)

    def as_first_pinned(self, path: str, model: ModelPlan) -> ModelPlan:
        """A local teacher's shards are named by all of its pinned files, though only a few decide its values.

        While those few stay the same, the earlier list of files is kept, and with it the shards' names.
        """
        name = f"{path} (teacher)"
        lists = [self._saved_files.get(name), self._saved_files.get(f"{path} (weights)"), *self._saved_files.values()]
        for files in filter(None, lists):
            earlier = replace(model, origin=replace(model.origin, files=files))
            if model.deciding().files and earlier.deciding() == model.deciding():
                if files != model.origin.files:
                    self._files[name] = files
                return earlier
        return model

    def version_of(self, key: str, package: str, installed: str) -> str:
        pinned = self.commits.setdefault(f"package:{package}@version", installed)
        if pinned != installed:
            raise KilnError(
                f"{key}: pins.json has {package} {pinned}, and {installed} is installed. Run `pip install "
                f"{package}=={pinned}` or, to score everything again with this one, `tokenkiln unpin {package}`."
            )
        return pinned

    def _commit(self, key: str, repo: str, revision: str, kind: str) -> str:
        if re.fullmatch(r"[0-9a-f]{40}", revision):
            return revision
        name = f"{kind}:{repo}@{revision}"
        if name not in self.commits:
            known = [DEFAULT_TOKENIZER, *map(repo_of, self.commits)]
            self.commits[name] = hub.resolve_commit(key, repo, revision, kind, known)
        return self.commits[name]

    def _local(self, key: str, path: str, lister: Lister, variant: str) -> dict[str, str]:
        name = f"{path} ({variant})" if variant else path
        given = os.path.expanduser(path)
        # A queued experiment runs in a copy without untracked files. DVC_ROOT is the workspace that it came from.
        for root in (self._root, Path(os.environ.get("DVC_ROOT", self._root))):
            try:
                folder, files = lister(root / given)
            except KilnError as error:
                raise KilnError(f"{key}: {error}") from None
            self.locations[key] = str(folder.absolute())
            if files:
                self.inputs |= dict.fromkeys((file.absolute() for file in files), key)
                self._files[name] = {file.relative_to(folder).as_posix(): self._hashes.sha256(file) for file in files}
                return self._files[name]
        self.inputs[(self._root / given).absolute() / "*"] = key  # a stage may be about to write it
        target = self._root / given
        if name in self._saved_files:
            if not glob.has_magic(given):  # only its pinned files tell whether an absent path is a file or a folder
                was_a_file = list(self._saved_files[name]) == [target.name]
                self.locations[key] = str((target.parent if was_a_file else target).absolute())
            return self._saved_files[name]
        siblings = [other.name for other in target.parent.glob("*")][:1000]
        problem = "holds no file that can be used." if target.is_dir() else "does not exist."
        if "${" in path:
            problem += " ${...} is expanded only in conf/."
        elif not target.is_dir() and (hint := nearest(target.name, siblings)).startswith("Did you mean"):
            problem += f" {hint}"
        if not key.endswith(("chat_template", "lm_eval_path", ")")):
            key += ".path"
        raise KilnError(f'{key}: "{path}" {problem}')


def repo_of(pin: str) -> str:
    return pin.split(":", 1)[1].split("@")[0]


def model_files(patterns: tuple[str, ...], needs_weights: bool = False) -> Lister:
    def lister(path: Path) -> tuple[Path, list[Path]]:
        if not path.is_dir():
            return path.parent, [path] if path.is_file() else []
        files = sorted({file for pattern in patterns for file in path.glob(pattern) if file.is_file()})
        if needs_weights and files and not any(file.suffix == ".safetensors" for file in files):
            raise KilnError(
                f"{path} has no .safetensors weights. Pickled weights are never loaded: convert them first."
            )
        return path, files

    return lister
