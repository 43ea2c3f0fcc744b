"""Read params.yaml, compose it with conf/ through Hydra, and check the rules that span its entries."""

import datetime
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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

from tokenkiln.chat.config import TemplateConfig, TokenizerConfig, validate_tokenizer
from tokenkiln.chat.template import NO_CHAT_TEMPLATE, compile_template
from tokenkiln.core.context import RuntimeConfig, validate_device, with_environment
from tokenkiln.core.errors import KilnError, Mistakes, choose, nearest, spelling
from tokenkiln.core.settings import GROUPS, Options, Settings, escape_interpolations, require_name
from tokenkiln.core.validation import validate_all
from tokenkiln.data.formats import FORMATS
from tokenkiln.distill.config import TeacherConfig, validate_teacher
from tokenkiln.evaluation.config import ModelConfig, TaskConfig, validate_model, validate_task
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.models.config import WeightsConfig
from tokenkiln.pipeline.secrets import remove_secrets
from tokenkiln.preparation.config import FormatConfig, PackConfig, SourceConfig, validate_source
from tokenkiln.training.config import StudentConfig, validate_student
from tokenkiln.training.recipe import require_known_names, validate_recipe

_OTHER_ROWS = ("fewshot_from", "answers_from")  # a task's keys that name rows beside its own
_ORIGINS = {"path", "repo", "synthetic"}
_SCORING = ("extract", "extract_match", "ignore", "ignore_case", "ignore_punctuation")

Typed = dict[str, Any]  # settings as the user typed them, before they are checked


@dataclass(frozen=True, kw_only=True)
class Params(Settings):
    """All of params.yaml. Each feature's `config.py` declares the keys below these."""

    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    template: TemplateConfig = field(default_factory=TemplateConfig)
    template_args: Options = field(default_factory=dict)
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    format: FormatConfig = field(default_factory=FormatConfig)
    pack: PackConfig = field(default_factory=PackConfig)
    teachers: dict[str, TeacherConfig] = field(default_factory=dict)
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    students: dict[str, StudentConfig] = field(default_factory=dict)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    user: Options = field(default_factory=dict)  # for the user's own stages. Never read, so always empty here

    def served_entries(self) -> dict[str, WeightsConfig]:
        """Return the entries that may name a hosted model, by their keys: writers, models and judges."""
        entries: dict[str, WeightsConfig | None] = {}
        for name, source in self.sources.items():
            entries[f"sources.{name}.generate"] = source.generate
            entries[f"sources.{name}.check.judge"] = source.check.judge if source.check else None
        entries |= {f"models.{name}": model for name, model in self.models.items()}
        entries |= {f"tasks.{name}.judge": task.judge for name, task in self.tasks.items()}
        return {key: entry for key, entry in entries.items() if entry}


class _DatesAsText(SafeConstructor):
    pass


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_params(root: Path, overrides: Sequence[str] = (), mistakes: Mistakes | None = None) -> Params:
    """Read and compose the settings. Invalid keys raise an error or, with `mistakes`, are recorded and left out."""
    noted, user = mistakes or Mistakes(), read_params(root / "params.yaml")
    apply_overrides(user, overrides)
    params = compose_params(root / "conf", user, noted)
    if mistakes is None:
        noted.raise_any()
    return params


def compose_params(conf: Path, user: Typed, mistakes: Mistakes) -> Params:
    """Lay a user's settings over the defaults in the folder `conf`. Invalid keys are recorded and left out."""
    user.pop("user", None)
    _check_names(user, mistakes)
    with _composing():
        merged = _compose(conf, user, mistakes)
    remove_secrets(merged, mistakes)
    params = validate_all(Params, merged, mistakes)
    return replace(params, template=params.template.with_args(params.template_args))


@contextmanager
def _composing() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, HydraYAMLError) as error:
        raise KilnError(f"the settings cannot be composed with conf/: {error}") from None


def read_params(path: Path) -> Typed:
    """Return the content of params.yaml as it is typed."""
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


def apply_overrides(user: Typed, overrides: Sequence[str]) -> None:
    """Change settings by overrides such as pack.seq_len=512."""
    with _composing():
        parsed = OverridesParser.create().parse_overrides(list(overrides)) if overrides else []
    for override in parsed:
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
            for key in (*_ORIGINS, "revision", "name", "split", *_OTHER_ROWS):
                defaults.tasks[name].pop(key, None)
        own = defaults.tasks[name].get("score", "exact_match")
        if not spelling(task.get("score", own), [own]):  # its patterns were written for its own score
            for key in _SCORING:
                defaults.tasks[name].pop(key, None)
    merged = cast(
        Typed, OmegaConf.to_container(OmegaConf.merge(defaults, cast(Typed, escape_interpolations(user))), resolve=True)
    )
    for task in merged.get("tasks", {}).values():
        for name in _OTHER_ROWS:
            rows = task.get(name) if isinstance(task, dict) else None
            if isinstance(rows, dict):
                task[name] = {key: task[key] for key in _inherited(task, rows) if key in task} | rows
    return merged


def _inherited(task: Typed, rows: Typed) -> tuple[str, ...]:
    """Return the keys that a task's `fewshot_from` or `answers_from` takes over from the task."""
    layout = ("file_type", "encoding", "delimiter", "columns", "header_line", "multiline_cells", "rows_at")
    if not rows.keys() & _ORIGINS:  # another split of the task's own data
        return ("repo", "revision", "name", "path", *layout)
    kinds = {PurePath(str(entry["path"])).suffix.lower() if "path" in entry else None for entry in (task, rows)}
    return layout if len(kinds) == 1 and None not in kinds else ()


def validate_entries(params: Params, mistakes: Mistakes) -> None:
    """Record the first broken rule of each entry in `mistakes`. An entry that has one already is skipped."""

    def run(key: str, rule: Callable[..., None], *arguments: object) -> None:
        if key not in mistakes.entries:
            with mistakes.noting(key):
                rule(key, *arguments)

    def names(group: str) -> list[str]:
        faulty = [entry.partition(".")[2] for entry in sorted(mistakes.entries) if entry.startswith(f"{group}.")]
        return list(dict.fromkeys([*getattr(params, group), *faulty]))

    run("tokenizer", validate_tokenizer, params.tokenizer, False)
    run("template", _validate_template, params)
    with mistakes.noting("runtime"):
        with_environment(params.runtime)
    with mistakes.noting("runtime"):
        validate_device(params.runtime)
    for name, source in params.sources.items():
        run(f"sources.{name}", validate_source, source)
    for name, task in params.tasks.items():
        run(f"tasks.{name}", validate_task, task)
    for name, teacher in params.teachers.items():
        run(f"teachers.{name}", validate_teacher, teacher)
    for name, model in params.models.items():
        run(f"models.{name}", validate_model, model)
    for name, student in params.students.items():
        run(f"students.{name}", validate_student, student, name in params.models)
    _validate_references(params, names("sources"), names("teachers"), names("students"), mistakes)


def _validate_references(
    params: Params, sources: list[str], teachers: list[str], students: list[str], mistakes: Mistakes
) -> None:
    """Check the names that entries refer to, even in entries that have other mistakes."""
    for name, source in params.sources.items():
        with mistakes.noting(f"sources.{name}"):
            choose(f"sources.{name}.format", source.format, FORMATS)
    for name, task in params.tasks.items():
        with mistakes.noting(f"tasks.{name}"):
            choose(f"tasks.{name}.score", task.score, SCORERS)
    for name, teacher in params.teachers.items():
        for covered in teacher.sources or ():
            with mistakes.noting(f"teachers.{name}"):
                require_name(f"teachers.{name}.sources", covered, sources)
    for name, student in params.students.items():
        with mistakes.noting(f"students.{name}"):
            require_known_names(f"students.{name}", student, sources, teachers, students)
            validate_recipe(name, params.students, params.sources, params.teachers)


def _validate_template(key: str, params: Params) -> None:
    spec, template = params.tokenizer, params.template
    chats = any(source.format.lower() != "text" for source in params.sources.values())
    if template.jinja:
        compile_template(template.jinja)
    elif chats and (spec.tiktoken or spec.char) and not spec.chat_template:
        raise KilnError(NO_CHAT_TEMPLATE)
    try:
        datetime.date.fromisoformat(template.date)
    except ValueError:
        raise KilnError(f'{key}.date: write "{template.date}" as YYYY-MM-DD.') from None
