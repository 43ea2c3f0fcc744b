"""What a name of lm-eval's stands for, from its task files alone. No task's code runs, and no data is fetched."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from tokenkiln.config.schema import Options
from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.files import digest, file_sha256, read_remembered, user_cache, write_atomic
from tokenkiln.util.terminal import say

NOT_INSTALLED = 'lm-eval is not installed. Run `pip install "tokenkiln[lm-eval]"`.'
_KEPT = (
    *("task", "group", "class", "custom_dataset", "dataset_path", "dataset_kwargs", "output_type"),
    *("generation_kwargs", "gen_prefix", "unsafe_code", "metric_list", "doc_to_image", "doc_to_audio"),
    "process_results",
)
_MOST_NESTED = 20


class _Entry(msgspec.Struct):
    folder: str | None  # below lm-eval's own tasks/. None for a user's file, and for a tag
    settings: str  # of a task or a group, as JSON
    tagged: list[str]


@dataclass(frozen=True)
class Leaf:
    """One task, with the settings that its groups lay over it."""

    name: str
    settings: Options


def runs_code(key: str, name: str) -> KilnError:
    return KilnError(
        f"{key}: {name} runs code that the model writes or that comes from the Hub, with your rights and no sandbox. "
        f"To allow that, set {key}.allow_code: true."
    )


def own_tasks() -> Path:
    spec = find_spec("lm_eval")
    if not (spec and spec.origin):
        raise KilnError(NOT_INSTALLED)
    return Path(spec.origin).parent / "tasks"


def _index(folder: Path, is_own: bool) -> dict[str, _Entry]:
    from lm_eval.tasks import TaskManager

    entries = {}
    for name, found in TaskManager(include_path=str(folder), include_defaults=False).task_index.items():
        settings = {key: value for key, value in (found.cfg or {}).items() if key in _KEPT or not is_own}
        # lm-eval spells a !function with its folder, which differs between machines.
        text = json.dumps(settings, default=str).replace(json.dumps(str(folder.resolve()))[1:-1], "")
        top = found.yaml_path.relative_to(folder).parts[0] if is_own and found.yaml_path else None
        entries[str(name)] = _Entry(top, text, [] if found.cfg else sorted(found.tags))
    return entries


def _refuse_broken_files(key: str, folder: Path) -> None:
    """lm-eval skips them without a word, and would then take its own task of that name."""
    import yaml
    from lm_eval.tasks._yaml_loader import load_yaml

    for file in sorted(folder.rglob("*.yaml")):
        try:
            load_yaml(file, resolve_func=False)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise KilnError(f"{key}.lm_eval_path: {file} cannot be read: {error}") from None


class Catalogue:
    def __init__(self, key: str, version: str, folder: Path | None) -> None:
        self._key, self._version, self._folder = key, version, folder
        self._users: dict[str, _Entry] = {}
        if folder:
            _refuse_broken_files(key, folder)
            self._users = _index(folder, is_own=False)
        self.folders: set[str] = set()  # those of lm-eval's own that `leaves` has needed
        self.tags: dict[str, list[str]] = {}  # and the tags, each with its tasks

    @property
    def users_settings(self) -> str:
        return digest({name: entry.settings for name, entry in self._users.items()})

    @cached_property
    def _own(self) -> dict[str, _Entry]:
        """Reading its 14,000 files takes many seconds, so the result is kept in the user's cache."""
        folder = own_tasks()
        file = user_cache("lm_eval") / digest([self._version, str(folder), file_sha256(Path(__file__))])
        if (entries := read_remembered(file, dict[str, _Entry])) is None:
            say(f"configure: listing the tasks of lm-eval {self._version}, which is done once")
            entries = _index(folder, is_own=True)
            write_atomic(file, msgspec.json.encode(entries))
        return entries

    def _find(self, name: str) -> _Entry | None:
        return self._users.get(name) or self._own.get(name)

    def leaves(self, name: str) -> list[Leaf]:
        if not self._find(name):
            hint = nearest(name, [*self._users, *self._own])
            if not hint.startswith("Did you mean"):
                hint = "`lm-eval ls tasks` lists its own. Yours need lm_eval_path, and files that end in .yaml."
            raise KilnError(f'{self._key}.lm_eval: lm-eval has no task, group or tag "{name}". {hint}')
        return list(self._walk(name, {}, 0))

    def _walk(self, name: str, above: Options, depth: int) -> Iterator[Leaf]:
        if depth > _MOST_NESTED:
            raise KilnError(f"{self._key}.lm_eval: the group {name} holds itself.")
        if not (entry := self._find(name)):  # a group defines it in place
            if not above.keys() & {"dataset_path", "custom_dataset", "class"}:
                raise KilnError(f'{self._key}.lm_eval: a group lists "{name}", and lm-eval has no such task.')
            yield Leaf(name, above)
            return
        if entry.folder:
            self.folders.add(entry.folder)
        settings = json.loads(entry.settings)
        if entry.tagged:
            self.tags[name] = entry.tagged
            for member in entry.tagged:
                yield from self._walk(member, above, depth + 1)
        elif "group" in settings and "class" not in settings:
            yield from self._members(settings, above, depth)
        else:
            yield Leaf(name, settings | above)

    def _members(self, group: Options, above: Options, depth: int) -> Iterator[Leaf]:
        for member in group["task"] if isinstance(group.get("task"), list) else ():
            given = member if isinstance(member, dict) else {"task": member}
            shared = _laid_over(group) | above
            if "group" in given and not self._find(str(given["group"])):
                yield from self._members(given, shared, depth + 1)
            else:
                name = str(given.get("group") or given.get("task"))
                yield from self._walk(name, shared | _laid_over(given), depth + 1)


def _laid_over(settings: dict[str, Any]) -> Options:
    return {key: value for key, value in settings.items() if key not in ("group", "task")}
