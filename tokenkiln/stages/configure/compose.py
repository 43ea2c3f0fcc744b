"""Composes conf/ and params.yaml with Hydra."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from yaml import YAMLError as HydraYAMLError

from tokenkiln.config.interpolation import literal
from tokenkiln.config.schema import GROUPS, Params
from tokenkiln.config.validation import validate_all
from tokenkiln.util.errors import KilnError, Mistakes, choose, nearest, spelling

_ORIGINS = {"path", "repo", "synthetic"}
_SCORING = ("extract", "extract_match", "ignore", "ignore_case", "ignore_punctuation")

Typed = dict[str, Any]  # settings as the user typed them, before they are checked


class _DatesAsText(SafeConstructor):
    pass


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_params(root: Path, overrides: Sequence[str] = (), mistakes: Mistakes | None = None) -> Params:
    """With `mistakes`, those in single keys are noted there, and the settings come without these keys."""
    noted, user = mistakes or Mistakes(), _read(root / "params.yaml")
    try:
        if overrides:
            _override(user, overrides)
        user.pop("user", None)
        _check_names(user, noted)
        merged = _compose(root / "conf", user, noted)
    except (HydraException, OmegaConfBaseException, HydraYAMLError) as error:
        raise KilnError(f"the settings cannot be composed with conf/: {error}") from None
    params = validate_all(Params, merged, noted)
    if mistakes is None:
        noted.raise_any()
    return params


def _read(path: Path) -> Typed:
    if not path.exists():
        raise KilnError(f"{path.parent} has no params.yaml. Run `tokenkiln init DIR` to make a workspace.")
    # YAML 1.2, as DVC reads it: to OmegaConf, `no` is false and `010` is 8.
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _DatesAsText
    try:
        values = reader.load(path) or {}
    except YAMLError as error:
        raise KilnError(f"params.yaml is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise KilnError("params.yaml must be a mapping of keys to values.")
    return values


def _override(user: Typed, overrides: Sequence[str]) -> None:
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.is_sweep_override():
            raise KilnError(f"{override.input_line}: run sweeps with `dvc exp run --queue -S`.")
        *parents, last = override.key_or_group.split(".")
        node = user
        for parent in parents:
            if parent == "template" and isinstance(node.get(parent), str):  # short for {name: ...}
                node[parent] = {"name": node[parent]}
            elif not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        if not override.is_delete():
            node[last] = override.value()
        elif last not in node:
            raise KilnError(f"{override.input_line}: params.yaml has no such key. {nearest(last, node)}")
        else:
            del node[last]


def _check_names(user: Typed, mistakes: Mistakes) -> None:
    for group in GROUPS:
        if not isinstance(user.get(group, {}), dict):
            mistakes.add(group, f"{group}: must map names to settings. Write `{group}: {{}}` to turn the group off.")
            del user[group]
        for name in list(user.get(group, {})):
            # DVC silently skips a key such as 2024, and joins the names in a matrix with "-".
            if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
                valid = re.sub(r"[^a-z0-9_]", "_", str(name).lower())
                if not valid[:1].isalpha():
                    valid = f"{group.removesuffix('s')}_{valid}"
                problem = f'names must match [a-z][a-z0-9_]*. Did you mean "{valid}"?'
                mistakes.add(f"{group}.{name}", f"{group}.{name}: {problem}")
                del user[group][name]


def _options(folder: Path) -> list[str]:
    return sorted({path.stem for path in folder.glob("*") if path.suffix in (".yaml", ".jinja")})


def _compose(conf: Path, user: Typed, mistakes: Mistakes) -> Typed:
    choices = []
    template = user.get("template", {})
    user["template"] = template = dict(template) if isinstance(template, dict) else {"name": template}
    with mistakes.noting("template"):
        if "name" in template:
            name = choose("template", template.pop("name"), _options(conf / "template"))
            choices.append(f"template={name if (conf / f'template/{name}.yaml').exists() else 'chat'}")
            if (jinja := conf / f"template/{name}.jinja").exists():
                template.setdefault("jinja", jinja.read_text(encoding="utf-8-sig"))
    presets = {}
    for name, task in user.get("tasks", {}).items():
        if isinstance(task, dict) and task.get("preset"):
            with mistakes.noting(f"tasks.{name}"):
                preset = choose(f"tasks.{name}.preset", task["preset"], _options(conf / "task"))
                choices.append(f"+task@tasks.{name}={preset}")
                presets[name] = task

    with initialize_config_dir(str(conf.resolve()), version_base="1.3"):
        defaults = compose("config", overrides=choices)
    OmegaConf.set_struct(defaults, False)
    for name, task in presets.items():
        if task.keys() & {"path", "synthetic"}:  # a local copy replaces all that the preset says about the Hub
            for key in (*_ORIGINS, "revision", "name", "split", "fewshot_from"):
                defaults.tasks[name].pop(key, None)
        own = defaults.tasks[name].get("score", "exact_match")
        if not spelling(task.get("score", own), [own]):  # its patterns were written for its own score
            for key in _SCORING:
                defaults.tasks[name].pop(key, None)
    merged = cast(Typed, OmegaConf.to_container(OmegaConf.merge(defaults, cast(Typed, literal(user))), resolve=True))
    for task in merged.get("tasks", {}).values():
        shots = task.get("fewshot_from") if isinstance(task, dict) else None
        if isinstance(shots, dict):
            task["fewshot_from"] = {key: task[key] for key in _inherited(task, shots) if key in task} | shots
    return merged


def _inherited(task: Typed, shots: Typed) -> tuple[str, ...]:
    """The keys that a task's examples share with it."""
    layout = ("file_type", "encoding", "delimiter", "columns", "rows_at")
    if not shots.keys() & _ORIGINS:  # another split of the task's own data
        return ("repo", "revision", "name", "path", *layout)
    kinds = {PurePath(str(entry["path"])).suffix.lower() if "path" in entry else None for entry in (task, shots)}
    return layout if len(kinds) == 1 and None not in kinds else ()
