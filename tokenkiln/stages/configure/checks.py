"""Rules that span several keys. They run before anything is fetched or computed."""

import codecs
import dataclasses
import datetime
import importlib.util
import os
import re
from collections.abc import Callable, Collection

from tokenkiln.artifacts.site import with_environment
from tokenkiln.config import schema
from tokenkiln.config.kinds import Settings
from tokenkiln.config.schema import project
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.rows.formats import FORMATS
from tokenkiln.stages.configure.training_args import check_options
from tokenkiln.tokenization.chat.template import NO_CHAT_TEMPLATE, compile_template
from tokenkiln.util.errors import KilnError, Mistakes, choose, nearest

_SECRET = re.compile(
    r"(^|_)(password|secret|credentials?|(api|access|secret)_key)$|^((hub|hf|api|auth|access)_)?token$"
)
_WITH_LM_EVAL = (
    *("lm_eval", "lm_eval_path", "metric", "allow_code", "fewshot", "seed", "limit", "subset", "system", "mode"),
    *("template_args", "max_new_tokens", "stop", "temperature", "top_p", "top_k", "too_long", "window"),
)


def check(params: schema.Params, mistakes: Mistakes) -> None:
    """Notes the first broken rule of each entry. One that has lost a faulty key is left alone."""

    def run(key: str, rule: Callable[..., None], *arguments: object) -> None:
        if key not in mistakes.entries:
            with mistakes.noting(key):
                rule(key, *arguments)

    def names(group: str) -> list[str]:
        faulty = [entry.partition(".")[2] for entry in sorted(mistakes.entries) if entry.startswith(f"{group}.")]
        return list(dict.fromkeys([*getattr(params, group), *faulty]))

    run("tokenizer", _tokenizer, params.tokenizer, False)
    run("template", _template, params)
    with mistakes.noting("runtime"):
        with_environment(params.runtime)
    with mistakes.noting("runtime"):
        _device(params.runtime)
    for name, source in params.sources.items():
        run(f"sources.{name}", _source, source)
    for name, task in params.tasks.items():
        run(f"tasks.{name}", _task, task)
    for name, teacher in params.teachers.items():
        run(f"teachers.{name}", _teacher, teacher)
    for name, model in params.models.items():
        run(f"models.{name}", _model, model)
    for name, student in params.students.items():
        run(f"students.{name}", _student, student, name in params.models)
    _names_in_entries(params, names("sources"), names("teachers"), mistakes)
    with mistakes.noting("secrets"):
        _no_secrets("", dataclasses.asdict(params))


def _names_in_entries(params: schema.Params, sources: list[str], teachers: list[str], mistakes: Mistakes) -> None:
    """These are wrong whatever else is, so an entry's other mistakes do not hide them."""
    for name, source in params.sources.items():
        with mistakes.noting(f"sources.{name}"):
            choose(f"sources.{name}.format", source.format, FORMATS)
    for name, task in params.tasks.items():
        with mistakes.noting(f"tasks.{name}"):
            choose(f"tasks.{name}.score", task.score, SCORERS)
    for name, teacher in params.teachers.items():
        for covered in teacher.sources or ():
            with mistakes.noting(f"teachers.{name}"):
                _refers(f"teachers.{name}.sources", covered, sources)
    for name, student in params.students.items():
        with mistakes.noting(f"students.{name}"):
            if student.teacher:
                _refers(f"students.{name}.teacher", student.teacher, teachers)


def _device(runtime: schema.Runtime) -> None:
    for key, device in (("runtime.device", runtime.device), ("TOKENKILN_DEVICE", os.environ.get("TOKENKILN_DEVICE"))):
        if device and not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            advice = (
                'Did you mean "cuda"?' if "gpu" in device.lower() else nearest(device, ["auto", "cpu", "cuda", "mps"])
            )
            raise KilnError(f'{key}: unknown device "{device}". {advice}')


def _teacher(key: str, teacher: schema.Teacher) -> None:
    _one_origin(key, teacher, "repo", "path")
    _serving(key, teacher)
    if teacher.engine == "openai":
        raise KilnError(
            f"{key}.engine: such a server gives no log-probabilities for given text. Use vllm or transformers, or let "
            "it write answers with a source's generate."
        )
    if teacher.engine == "vllm" and teacher.temperature != 1:
        raise KilnError(
            f"{key}.temperature: vLLM gives a prompt's log-probabilities at temperature 1 only, and its top k cannot "
            "be rescaled exactly. Set it to 1, or use engine: transformers."
        )


def _student(key: str, student: schema.Student, is_a_model: bool) -> None:
    _one_origin(key, student, "repo", "path")
    if is_a_model:
        raise KilnError(f"{key}: a model has this name too, and their scores would collide. Rename one.")
    _training(key, student)


def _training(key: str, training: schema.Training) -> None:
    check_options(f"{key}.args", training.args, "transformers", "TrainingArguments")
    check_options(f"{key}.lora", training.lora or (), "peft", "LoraConfig")
    if training.divergence == "reverse" and not (training.teacher and training.alpha):
        raise KilnError(f"{key}.divergence: applies only with a teacher, and an alpha above 0.")
    if training.rows_per_step and "gradient_accumulation_steps" in training.args:
        raise KilnError(f"{key}: set rows_per_step or args.gradient_accumulation_steps, not both.")


def _serving(key: str, entry: schema.Serving) -> None:
    if entry.served_as and entry.engine == "transformers":
        raise KilnError(f"{key}.served_as: applies only with engine: vllm or openai.")


def _sampling(key: str, entry: schema.Sampling, count: int, stop: list[str]) -> None:
    if "" in stop:
        raise KilnError(f"{key}.stop: an empty string would end every answer at once. Write [] for none.")
    if entry.temperature == 0 and count > 1:
        raise KilnError(f"{key}.temperature: at 0, all {count} samples would be the same. Raise it, or take one.")
    if entry.temperature is None and count == 1 and (entry.top_p < 1 or entry.top_k):
        raise KilnError(f"{key}.temperature: one sample is greedy unless this is set, so top_p and top_k do nothing.")


def _scoring(key: str, scoring: schema.Scoring) -> None:
    for option, pattern in [("extract", scoring.extract or ""), *(("ignore", pattern) for pattern in scoring.ignore)]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise KilnError(f"{key}.{option}: {pattern!r} is not a regular expression: {error}.") from None


def _generate(key: str, source: schema.Source, kind: str) -> None:
    if not (entry := source.generate):
        if source.check:
            raise KilnError(f"{key}.check: applies only with generate. To filter a source's own rows, use where.")
        return
    if FORMATS[kind].answer_fields is None:
        raise KilnError(f"{key}.generate: format {kind} has no prompts to answer. Use prompt_answer, with fields.")
    _one_origin(f"{key}.generate", entry, "repo", "path", required=not (entry.engine == "openai" and entry.served_as))
    _serving(f"{key}.generate", entry)
    _sampling(f"{key}.generate", entry, entry.n, entry.stop)
    if entry.engine == "openai" and entry.mode not in ("auto", "chat"):
        raise KilnError(f"{key}.generate.mode: with engine openai, the server applies its own chat template.")
    if check := source.check:
        _scoring(f"{key}.check", check)
        if check.score:
            fitting = [name for name in SCORERS if SCORERS[name].request == "generate"]
            _installed(f"{key}.check.score", choose(f"{key}.check.score", check.score, fitting))
        elif project(schema.Scoring, check) != project(schema.Scoring, schema.Check()):
            raise KilnError(f"{key}.check.score: set it, such as to exact_match, for the other scoring keys to apply.")
        if check.args and not check._target_:
            raise KilnError(f"{key}.check.args: applies only with _target_.")


def _refers(key: str, name: str, group: Collection[str]) -> None:
    if name not in group:
        raise KilnError(f'{key}: there is no "{name}". {nearest(name, group)}')


def _one_origin(key: str, entry: schema.Origin, *kinds: str, required: bool = True) -> None:
    given = [kind for kind in kinds if getattr(entry, kind)]
    if len(given) > 1 or (required and not given):
        raise KilnError(f"{key}: set exactly one of {', '.join(kinds)} (it has {' and '.join(given) or 'none'}).")
    if entry.revision and not entry.repo:
        raise KilnError(f"{key}.revision: applies only with repo.")


def _tokenizer(key: str, spec: schema.TokenizerSpec, required: bool = True) -> None:
    _one_origin(key, spec, "repo", "path", "tiktoken", "char", required=required)
    if spec.add_special_tokens and spec.tiktoken:
        raise KilnError(f"{key}.add_special_tokens: a tiktoken encoding takes no new tokens. Use repo or path.")
    if not all(token.strip() for token in spec.add_special_tokens or ()):
        raise KilnError(f"{key}.add_special_tokens: a token cannot be empty.")
    if spec.tiktoken:
        import tiktoken

        _refers(f"{key}.tiktoken", spec.tiktoken, tiktoken.list_encoding_names())


def _template(key: str, params: schema.Params) -> None:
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


def _rows(key: str, rows: schema.Rows) -> None:
    _one_origin(key, rows, "repo", "path", "synthetic")
    try:
        codecs.lookup(rows.encoding)
    except LookupError:
        common = ["utf-8", "utf-16", "cp1252", "latin-1", "shift_jis", "gb18030"]
        raise KilnError(f'{key}.encoding: "{rows.encoding}" is not known. {nearest(rows.encoding, common)}') from None
    if rows.delimiter is not None and len(rows.delimiter) != 1:
        raise KilnError(f'{key}.delimiter: must be one character, such as ";" or "\\t" in double quotes.')
    if len(set(rows.columns)) < len(rows.columns):
        raise KilnError(f"{key}.columns: a name stands twice.")
    if rows.name and not rows.repo:
        raise KilnError(f"{key}.name: names a subset of a Hub data set, so it applies only with repo.")
    if (made := rows.synthetic) and not (made.families and made.templates and made.depths):
        raise KilnError(f"{key}.synthetic: families, templates and depths each need at least one entry.")


def _source(key: str, source: schema.Source) -> None:
    _rows(key, source)
    name = choose(f"{key}.format", source.format, FORMATS)
    for renamed in source.fields:
        _refers(f"{key}.fields", renamed, FORMATS[name].all_fields)
    if source.split_turns and (source.train_on == "all" or not FORMATS[name].makes_chats):
        raise KilnError(f"{key}.split_turns: applies only where the assistant's turns are trained.")
    if source.weight is not None and source.tokens is not None:
        raise KilnError(f"{key}: set weight or tokens, not both.")
    if source.use == "val" and (source.weight is not None or source.tokens is not None):
        raise KilnError(f"{key}.use: a validation set is used once as it is, so it takes no weight or tokens.")
    _generate(key, source, name)
    defaults = dataclasses.asdict(schema.Continuation())
    given = dataclasses.asdict(project(schema.Continuation, source))
    changed = [option for option in defaults if given[option] != defaults[option]]
    for option in changed:
        if name != "continuation":
            raise KilnError(f"{key}.{option}: applies only to format continuation. To rename a column, use fields.")
        if option.endswith(("_words", "_tokens")) and not option.endswith(source.cut):
            raise KilnError(f"{key}.{option}: applies only with cut: {option.split('_')[1]}.")


def _changed(entry: Settings, kind: type[Settings]) -> list[str]:
    """Those keys of `kind` that the entry does not leave at their defaults."""
    usual = type(entry)()
    names = [part.name for part in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return [name for name in names if getattr(entry, name) != getattr(usual, name)]


def _installed(key: str, score: str) -> None:
    package = SCORERS[score].package
    if package and not importlib.util.find_spec(package):
        raise KilnError(f'{key}: {score} needs {package}. Run `pip install "tokenkiln[{score}]"`.')


def _task(key: str, task: schema.Task) -> None:
    _sampling(key, task, task.samples, task.stop)
    if task.lm_eval:
        _harness_task(key, task)
        return
    for name in _changed(task, schema.Harness):
        raise KilnError(f"{key}.{name}: applies only with lm_eval.")
    _rows(key, task)
    if task.fewshot_from:
        _rows(f"{key}.fewshot_from", task.fewshot_from)
    score = choose(f"{key}.score", task.score, SCORERS)
    _installed(f"{key}.score", score)
    _scoring(key, task)
    request = SCORERS[score].request
    if request != "generate" and (task.samples > 1 or task.temperature):
        raise KilnError(f"{key}: score {score} generates nothing, so samples and temperature do not apply.")
    if task.too_long == "truncate":
        raise KilnError(f"{key}.too_long: truncate applies only with lm_eval. Set it to error or wrong.")
    if request != "documents" and (task.window or task.text != schema.Task.text):
        raise KilnError(f"{key}.{'window' if task.window else 'text'}: applies only with score: perplexity.")
    if request == "documents":
        for name in sorted({"prompt", "answer", "description", "system", "fewshot"} & {*_changed(task, schema.Items)}):
            raise KilnError(f'{key}.{name}: perplexity scores whole documents. Name them in text, as "{{{{ body }}}}".')
    if score == "tool_call" and task.fewshot:
        raise KilnError(f"{key}.fewshot: does not apply to tool calls. Put examples among each row's messages.")


def _harness_task(key: str, task: schema.Task) -> None:
    for name in _changed(task, schema.Task):
        if name not in _WITH_LM_EVAL:
            instead = {"path": " For a folder of task files, use lm_eval_path.", "score": " To pick one, use metric."}
            raise KilnError(
                f"{key}.{name}: does not apply with lm_eval, whose task file decides the data, the prompts and the "
                f"metrics.{instead.get(name, '')}"
            )
    if task.limit and task.subset:
        raise KilnError(f"{key}: set limit or subset, not both.")
    if task.mode == "plain":
        raise KilnError(f"{key}.mode: lm-eval's prompts are given as they are, or with chat or train in a template.")
    if task.too_long == "wrong":
        raise KilnError(f"{key}.too_long: lm-eval's metrics need every response. Set it to error or truncate.")


def _model(key: str, model: schema.Model) -> None:
    is_named = (model.generator and model.tokenizer) or (model.engine == "openai" and model.served_as)
    _one_origin(key, model, "repo", "path", required=not is_named)
    _serving(key, model)
    if model.generator and model.engine != "transformers":
        raise KilnError(f"{key}: set generator or engine, not both.")
    if model.engine == "openai" and (model.tokenizer or model.mode not in (None, "auto", "chat")):
        name = "tokenizer" if model.tokenizer else "mode"
        raise KilnError(f"{key}.{name}: with engine openai, the server applies its own tokenizer and chat template.")
    if model.tokenizer:
        _tokenizer(f"{key}.tokenizer", model.tokenizer)
    if model.generator is not None and not isinstance(model.generator.get("_target_"), str):
        raise KilnError(f"{key}.generator: needs a _target_, such as my_module.MyGenerator.")


def _no_secrets(key: str, value: object) -> None:
    if not isinstance(value, dict):
        return
    for name, item in value.items():
        if isinstance(item, str) and _SECRET.search(str(name).lower()) and not key.endswith("fields."):
            raise KilnError(f"{key}{name}: params and plans are shared, so pass secrets in the environment instead.")
        _no_secrets(f"{key}{name}.", item)
