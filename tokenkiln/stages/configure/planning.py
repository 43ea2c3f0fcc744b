"""Cuts the settings into one plan for each stage."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tokenkiln.config import plans, schema
from tokenkiln.config.schema import project
from tokenkiln.engines.standalone import adapter_base, as_first_pinned, own_tokenizer, pin_model
from tokenkiln.rows import synthetic
from tokenkiln.rows.choosing import Chooser
from tokenkiln.rows.formats import FORMATS
from tokenkiln.rows.listing import list_files
from tokenkiln.stages.code import CodeHashes
from tokenkiln.stages.configure.evaluation import Contestant, TaskPlanner
from tokenkiln.stages.configure.outputs import Outputs
from tokenkiln.stages.configure.pins import Pins, model_files
from tokenkiln.stages.configure.release import lists_output
from tokenkiln.util import hub
from tokenkiln.util.errors import KilnError, Mistakes, choose

# tiktoken's own download host is often unreachable; this repository holds the same two files.
_GPT2_FILES = schema.Origin(repo="openai-community/gpt2", revision="607a30d783dfa663caf39e06633721c8d4cfcd7e")

# What transformers reads in a model's folder. Notes, logs and scripts beside these are not pinned.


class Planner:
    """Plans each entry on its own, and notes in `mistakes` those that it cannot. Then its plans are of no use."""

    def __init__(self, root: Path, params: schema.Params, pins: Pins, mistakes: Mistakes) -> None:
        self.root, self.params, self.pins, self._mistakes = root, params, pins, mistakes
        self.template = _with_args(params.template, params.template_args)
        spec = params.tokenizer
        if not (spec.repo or spec.path or spec.tiktoken or spec.char):
            spec = dataclasses.replace(spec, repo=schema.DEFAULT_TOKENIZER)
        self.tokenizer = plans.TokenizerPlan(plans.Pinned("tokenizer"), schema.TokenizerOptions(char=True))
        if "tokenizer" not in mistakes.entries:
            with mistakes.noting("tokenizer"):
                self.tokenizer = self._tokenizer("tokenizer", spec)
        self._tasks: dict[str, TaskPlanner] = {}

    def _each(self, group: str, plan: Callable[[str, Any], Iterator[plans.Plan]]) -> Iterator[plans.Plan]:
        for name, entry in getattr(self.params, group).items():
            if f"{group}.{name}" not in self._mistakes.entries:
                with self._mistakes.noting(f"{group}.{name}"):
                    yield from plan(name, entry)

    def plan_all(self) -> Iterator[plans.Plan]:
        """In an order in which they can run."""
        params = self.params
        yield self.tokenizer
        yield from self._each("sources", self._source)
        yield from self._each("tasks", self._task)
        mix = {name: project(schema.Mix, source) for name, source in params.sources.items()}
        yield plans.PackPlan(params.pack, mix, list(params.tasks) if params.pack.decontaminate else [])
        yield from self._each("teachers", self._teacher)
        yield from self._each("models", self._scored_model)
        yield from self._each("students", self._student)
        yield plans.ReportPlan(
            list(params.sources),
            list(params.teachers),
            list(params.tasks),
            list(params.models),
            list(params.students),
            [name for name, source in params.sources.items() if source.generate],
        )

    def _rows(self, key: str, rows: schema.Rows, columns: list[list[str]], renamed: dict[str, str]) -> plans.RowsPlan:
        lister = partial(list_files, key=key, reading=rows, is_output=Outputs(self.root).holds)
        origin = self.pins.pin(key, rows, "dataset", lister, rows.split or "")
        return plans.RowsPlan(origin, project(schema.Reading, rows), columns, renamed)

    def _tokenizer(self, key: str, spec: schema.TokenizerSpec) -> plans.TokenizerPlan:
        lister = model_files(hub.TOKENIZER_FILES)
        origin = self.pins.pin(key, _GPT2_FILES if spec.tiktoken in ("gpt2", "r50k_base") else spec, "model", lister)
        template = None
        if spec.chat_template:
            template = self.pins.pin(f"{key}.chat_template", schema.Origin(path=spec.chat_template), "model", lister)
        return plans.TokenizerPlan(origin, project(schema.TokenizerOptions, spec), template)

    def _source(self, name: str, source: schema.Source) -> Iterator[plans.Plan]:
        key, kind = f"sources.{name}", choose("format", source.format, FORMATS)
        is_open = bool(source.generate) and not (source.check and source.check.score)
        columns = FORMATS[kind].required_columns(source.fields, open_answer=is_open)
        choosing = project(schema.Choosing, source)
        rows, chooser = self._rows(key, source, columns, source.fields), Chooser(key, choosing)
        rows = dataclasses.replace(rows, in_where=chooser.columns, keys_in_where=chooser.keys)
        yield plans.DownloadPlan(name, rows)
        formatting = dataclasses.replace(project(schema.Formatting, source), format=kind)
        if source.synthetic:
            formatting = dataclasses.replace(formatting, ignore_columns=list(synthetic.DESCRIBING_COLUMNS))
        writer = self._writer(f"{key}.generate", source.generate, formatting, choosing) if source.generate else None
        yield plans.GeneratePlan(name, writer)
        check = (source.check or schema.Check()) if writer else None
        code = None
        if check and check._target_:
            _require_module(f"{key}.check._target_", check._target_, self.root)
            code = self._code_of(dataclasses.asdict(check))
        template = _with_args(self.template, source.template_args)
        yield plans.FormatPlan(name, formatting, template, self.params.format, choosing, check, code)

    def _writer(
        self, key: str, entry: schema.Generate, formatting: schema.Formatting, choosing: schema.Choosing
    ) -> plans.WriterPlan:
        model = pin_model(key, entry, self.pins)
        tokenizer = None if entry.engine == "openai" else own_tokenizer(model) or self.tokenizer
        prompting = schema.Formatting(
            format=formatting.format,
            fields=formatting.fields,
            ignore_columns=formatting.ignore_columns,
            system=formatting.system,
        )
        return plans.WriterPlan(model, tokenizer, project(schema.Writing, entry), prompting, choosing)

    def _task(self, name: str, task: schema.Task) -> Iterator[plans.Plan]:
        self._tasks[name] = TaskPlanner(name, self.params, self.root, self.pins)
        yield self._tasks[name].task_plan(self._rows)

    def _teacher(self, name: str, teacher: schema.Teacher) -> Iterator[plans.Plan]:
        model = pin_model(f"teachers.{name}", teacher, self.pins)
        tokenizer, storing = own_tokenizer(model), project(schema.Storing, teacher)
        if teacher.path:
            model = as_first_pinned(teacher.path, model, self.pins)
        scoring = plans.TeacherPlan(model, tokenizer, storing, teacher.limit, teacher.shard_rows)
        for source, entry in self.params.sources.items():
            covered = entry.weight != 0 if teacher.sources is None else source in teacher.sources
            yield plans.LogitsPlan(name, source, scoring if covered else None)

    def _scored_model(self, name: str, model: schema.Model) -> Iterator[plans.Plan]:
        key = f"models.{name}"
        weights = pin_model(key, model, self.pins) if model.repo or model.path or model.engine == "openai" else None
        if model.engine == "openai":
            tokenizer = None
        elif model.tokenizer:
            tokenizer = self._tokenizer(f"{key}.tokenizer", model.tokenizer)
        else:
            tokenizer = (weights and own_tokenizer(weights)) or self.tokenizer
        code = self._code_of(model.generator) if model.generator else None
        yield from self._evaluation(Contestant(name, model, weights, tokenizer, generator_code=code))

    def _student(self, name: str, student: schema.Student) -> Iterator[plans.Plan]:
        model, training = pin_model(f"students.{name}", student, self.pins), project(schema.Training, student)
        yield plans.AssignPlan(name, student.teacher, list(self.params.sources) if student.teacher else [])
        base, base_name = None, None
        if student.lora is not None:
            named = adapter_base(model.origin.key, student.path, self.pins) if model.base and student.path else student
            base, base_name = model.base or model.origin, named.repo or named.path
        curves = lists_output(self.root, "val_loss.csv")
        yield plans.TrainPlan(name, model, own_tokenizer(model), training, self.template, base_name, curves)
        trained = plans.ModelPlan(plans.Pinned(f"students.{name}"), model.loading, base=base, output=["students", name])
        yield from self._evaluation(Contestant(name, schema.Model(mode=student.mode), trained, None, is_student=True))

    def _evaluation(self, candidate: Contestant) -> Iterator[plans.Plan]:
        tasks = {}
        for name, task in self._tasks.items():
            with self._mistakes.noting(f"models.{candidate.name}"):
                tasks[name] = steps = task.steps(candidate, self.template, self.tokenizer)
                yield from (steps.pretokenize, steps.predict, steps.evaluate)
        yield plans.ScorePlan(candidate.name, tasks)

    def _code_of(self, settings: schema.Options) -> str:
        with CodeHashes(self.root) as hashes:
            return hashes.of_targets(settings)


def _require_module(key: str, target: str, root: Path) -> None:
    """Without importing it, which may take seconds."""
    module = target.partition(".")[0]
    is_own = (root / f"{module}.py").exists() or (root / module).is_dir()
    if "." not in target or not module.isidentifier() or not (is_own or importlib.util.find_spec(module)):
        raise KilnError(
            f'{key}: "{target}" is not found. For accept() in the workspace\'s checks.py, write checks.accept.'
        )


def _with_args(template: schema.Template, args: schema.Options) -> schema.Template:
    return dataclasses.replace(template, args=template.args | args)
