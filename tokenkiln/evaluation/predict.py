"""The `predict` step: run one model on one task.

It first looks for each prompt among the model's earlier predictions, and makes only the rest. Each goes to a journal at
once, so a killed run resumes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenkiln.chat.messages import Chat
from tokenkiln.chat.notation import Notation
from tokenkiln.chat.reading import Reader
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.core.artifact import AnyArtifact, json_lines, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.stage import Stage
from tokenkiln.core.terminal import counted, progress, say, warn
from tokenkiln.core.user_files import Reads, pin_reads
from tokenkiln.evaluation import predicting
from tokenkiln.evaluation.custom_generator import generate_with, open_generator
from tokenkiln.evaluation.planning import PredictPlan
from tokenkiln.evaluation.records import Job, Prediction, PredictionsManifest, Prompts
from tokenkiln.evaluation.reuse import (
    KEYS,
    PREDICTIONS,
    Finished,
    Made,
    PredictionFinder,
    PredictionKeys,
    journal_path,
    model_key,
)
from tokenkiln.evaluation.summary import describe_endings
from tokenkiln.models.completions import GenerationPrompt
from tokenkiln.models.config import TokenLimit
from tokenkiln.models.endings import Endings
from tokenkiln.models.engine import Engine, Probe, Setup
from tokenkiln.models.generation import model_end_ids, own_end_ids
from tokenkiln.models.journal import Journal
from tokenkiln.models.ledger import Ledger
from tokenkiln.models.open import open_engine
from tokenkiln.models.usage import add_usage, describe_left_out, describe_usage
from tokenkiln.models.versions import installed_versions


@dataclass(frozen=True, slots=True)
class Query:
    """One prediction to make: a prompt's index, and which of its samples this is."""

    index: int  # its line in predictions.jsonl
    prompt: int
    sample: int
    job: Job


def _all_queries(plan: PredictPlan, prompts: Prompts) -> list[Query]:
    own = plan.job and replace(plan.job, max_new_tokens=prompts.manifest.max_new_tokens or plan.job.max_new_tokens)
    runs = [(len(prompts), own)] if own else prompts.manifest.jobs
    jobs = [job for count, job in runs for _ in range(count)]
    each = [(prompt, sample, job) for prompt, job in enumerate(jobs) for sample in range(job.samples)]
    return [Query(index, *parts) for index, parts in enumerate(each)]


def _group_by_job(wanted: Sequence[Query]) -> list[tuple[Job, list[Query]]]:
    groups: dict[str, list[Query]] = {}
    for each in wanted:
        groups.setdefault(repr(each.job), []).append(each)
    return [(group[0].job, group) for group in groups.values()]


class Predictor:
    """A maker of one task's predictions, by the model's engine or by the user's own generator."""

    def __init__(self, plan: PredictPlan, ctx: RunContext, prompts: Prompts) -> None:
        self._plan, self._ctx, self._prompts, self._for_lm_eval = plan, ctx, prompts, plan.job is None
        self.setup: Setup | None = None  # how the engine runs the model, once it has started
        self.reads: Reads = {}  # the workspace's files that a user's generator has read so far
        self._tokenizer = resolve_tokenizer(plan.tokenizer, ctx) if prompts.manifest.tokenizer else None
        self._chats = [] if self._tokenizer else prompts.conversations()
        self._tools = prompts.tools()
        self._ledger = Ledger(f"models.{plan.model}", len(_all_queries(plan, prompts)))
        if self._tokenizer and self._tokenizer.fingerprint != prompts.manifest.tokenizer:
            raise KilnError(f"{prompts.path} was made with another tokenizer. Run `dvc repro --force` on its stage.")
        self.end_ids = own_end_ids(plan.weights, plan.tokenizer, ctx) if plan.weights else []
        if plan.weights and plan.weights.output and self._for_lm_eval:  # as lm-eval would, given a student's folder
            student = AnyArtifact(ctx.input(*plan.weights.output))
            student.check("model/generation_config.json")
            self.end_ids = model_end_ids(student.path / "model")

    def predict(self, waiting: list[Query], probes: list[Probe]) -> predicting.Numbered:
        """Yield each query's index with its prediction. A server must agree with `probes`."""
        for_engine = []
        for job, group in _group_by_job(waiting):
            if self._plan.generator and job.kind == "generate":
                yield from ((group[i].index, prediction) for i, prediction in self._with_generator(job, group))
            else:
                for_engine += group
        if for_engine:
            yield from self._with_engine(for_engine, probes)

    def limit(self, job: Job) -> TokenLimit:
        """Return the limit on the tokens of the job's outputs."""
        return TokenLimit.from_setting(self._plan.max_new_tokens, default=job.max_new_tokens)

    def _endings(self, job: Job, tokenizer: Tokenizer) -> Endings:
        made, limit = self._prompts.manifest, self.limit(job)
        return Endings(
            tokenizer,
            Reader(made.notation or Notation()),
            limit,
            job.stop,
            made.terminators,
            self.end_ids,
            self._for_lm_eval,
        )

    def _generation_prompt(self, query: Query) -> GenerationPrompt:
        if self._tokenizer:
            ids = self._prompts[query.prompt].input_ids
            seed = predicting.sample_seed(self._plan.seed, ids.tobytes(), query.sample)
            return GenerationPrompt(ids, None, seed, self._tools[query.prompt] or None)
        stored = self._chats[query.prompt]
        chat = Chat(stored.messages, stored.tools or None, stored.variables)
        return GenerationPrompt(None, chat, predicting.sample_seed(self._plan.seed, json_lines([stored]), query.sample))

    def _with_generator(self, job: Job, group: list[Query]) -> predicting.Numbered:
        plan, ctx, key = self._plan, self._ctx, f"models.{self._plan.model}"
        assert self._tokenizer
        with open_generator(key, plan.generator or {}, ctx) as generator:
            predictions = generate_with(
                key,
                generator,
                ctx,
                list(map(self._generation_prompt, group)),
                self._tokenizer,
                self._endings(job, self._tokenizer),
                job=job,
                model_path=ctx.locate_model(plan.weights.origin) if plan.weights else None,
            )
            for numbered in predictions:
                self.reads = generator.watcher.reads
                yield numbered

    def _with_engine(self, waiting: list[Query], probes: list[Probe]) -> predicting.Numbered:
        plan = self._plan
        if not plan.weights:
            raise KilnError(f"models.{plan.model}: tasks.{plan.task} needs likelihoods, and so a repo or a path.")
        with open_engine(plan.weights, self._ctx, self._tokenizer) as engine:
            window = predicting.window_for(engine, plan.window, f"tasks.{plan.task}.window")
            overlong = self._overlong(engine, waiting) if self._tokenizer else set()
            if plan.too_long != "truncate":
                yield from ((index, Prediction(ended="too_long")) for index in sorted(overlong))
                waiting = [query for query in waiting if query.index not in overlong]
            self.setup = engine.start(stored_probes=probes)
            self.setup.report(f"predict {plan.model}-{plan.task}")
            if self._tokenizer:
                engine.require_known_ids(int(self._prompts.array("ids.bin", "<u4").max()))
            refused = []  # the other answers are on their way and paid for, so they are stored first
            for job, group in _group_by_job(waiting):
                for number, prediction in self._do_job(engine, job, group, window):
                    if prediction.ended == "too_long" and plan.too_long != "wrong":
                        refused.append(group[number])
                        continue
                    prediction.truncated = group[number].index in overlong
                    yield group[number].index, prediction
            if refused:
                raise self._refused_by_server(min(refused, key=lambda query: query.index))

    def _do_job(self, engine: Engine, job: Job, group: list[Query], window: int) -> predicting.Numbered:
        tokenizer = self._tokenizer
        if job.kind == "generate":
            endings, truncate = self._endings(job, tokenizer) if tokenizer else None, self._plan.too_long == "truncate"
            asked = list(map(self._generation_prompt, group))
            own = {name: f"tasks.{self._plan.task}.{name}" for name in self._plan.own_sampling}
            return predicting.generations(engine, asked, job, self.limit(job), endings, truncate, own, self._ledger)
        assert tokenizer
        prompts = [self._prompts[query.prompt] for query in group]
        if job.kind == "likelihood":
            return predicting.likelihoods(engine, prompts, tokenizer)
        return predicting.rolling(engine, prompts, window)

    def _refused_by_server(self, query: Query) -> KilnError:
        plan = self._plan
        advice = f", or set tasks.{plan.task}.too_long: wrong to count it as wrong" if plan.job else ""
        return KilnError(
            f"tasks.{plan.task}: the server of {plan.model} refuses or cuts prompt {query.prompt + 1} as too long for "
            f"its context. Shorten it or max_new_tokens, or give the server a longer context{advice}."
        )

    def _overlong(self, engine: Engine, waiting: list[Query]) -> set[int]:
        plan = self._plan

        def needed(each: Query) -> int:
            return predicting.positions_needed(
                engine, each.job, self._prompts[each.prompt], plan.too_long == "truncate"
            )

        overlong = [each for each in waiting if needed(each) > engine.context]
        if overlong and plan.too_long == "error":
            unit, count = "prompt" if self._for_lm_eval else "item", len({each.prompt for each in overlong})
            advice = (
                "truncate to cut their start as lm-eval does" if self._for_lm_eval else "wrong to count them as wrong"
            )
            raise KilnError(
                f"tasks.{plan.task}: {unit} {overlong[0].prompt + 1} has {needed(overlong[0]):,} tokens, and the "
                f"context of {plan.model} is {engine.context:,} ({count:,} {unit}s are too long). Shorten them, or "
                f"set tasks.{plan.task}.too_long: {advice}{engine.longer_context}."
            )
        return {each.index for each in overlong}


def _gather(
    label: str,
    wanted: dict[str, Query],
    predictor: Predictor,
    finder: PredictionFinder | None,
    journal: Journal[Finished],
) -> int:
    """Put a prediction for each key into the journal, and return how many had to be made."""
    missing = {key: predictor.limit(query.job) for key, query in wanted.items() if key not in journal}
    for finished in finder.predictions(missing) if finder else ():
        journal.add(finished)
    for earlier in finder.earlier if finder else ():
        journal.note(earlier.libraries)
    if missing:
        journal.note(installed_versions())
        keys = {wanted[key].index: key for key in missing}
        probes = [*journal.probes, *(each.probe for each in (finder.earlier if finder else ()) if each.probe)]
        with progress(label, len(missing), "predictions") as advance:
            for index, prediction in predictor.predict([wanted[key] for key in missing], probes):
                key = keys[index]
                finished = Finished(key=key, limit=missing[key], prediction=prediction, reads=predictor.reads)
                journal.add(finished, predictor.setup)
                advance(1)
    return len(missing)


def generator_key(plan: PredictPlan) -> str | None:
    """Return the place of the model's generator in params.yaml, or None if the task needs none."""
    return f"models.{plan.model}.generator" if plan.generator else None


def predict(plan: PredictPlan, ctx: RunContext) -> None:
    """Find or make every prediction, and store all of them in the prompts' order."""
    prompts, label = Prompts(ctx.input("prompts", plan.model, plan.task)), f"predict {plan.model}-{plan.task}"
    wanted, predictor = _all_queries(plan, prompts), Predictor(plan, ctx, prompts)
    unit = "item" if len(wanted) == len(prompts) and plan.job else "prediction"
    model = model_key(plan, ctx, STAGE.code(ctx.root))
    namer, finder = PredictionKeys(model, plan, prompts, predictor.end_ids), PredictionFinder(plan, ctx, model)
    keys = [namer.key(query.prompt, query.sample, query.job, predictor.limit(query.job)) for query in wanted]
    distinct: dict[str, Query] = {}
    for key, query in zip(keys, wanted, strict=True):
        distinct.setdefault(key, query)

    def is_usable(finished: Finished) -> bool:
        return finished.key in distinct and finder.is_usable(finished, predictor.limit(distinct[finished.key].job))

    with Journal(journal_path(plan, ctx, model), Finished, is_usable) as journal:
        repeats = ctx.dvc_run and ctx.dvc_run.repeats_work
        reused = len(distinct) - _gather(label, distinct, predictor, None if repeats else finder, journal)
        finished = [journal[key] for key in keys]
    predictions = [each.prediction for each in finished]
    reads = dict(sorted({name: sha256 for each in finished for name, sha256 in each.reads.items()}.items()))
    pin_reads(ctx, str(generator_key(plan)), reads)
    endings = Counter[str](prediction.ended for prediction in predictions if prediction.ended)
    manifest = PredictionsManifest(
        count=len(wanted),
        request=prompts.manifest.request,
        ended=dict(sorted(endings.items())),
        samples=plan.job.samples if plan.job else 1,
        mode=prompts.manifest.mode,
        warnings=list(prompts.manifest.warnings),
        libraries=journal.libraries,
        model=model,
        reads=reads,
    )
    if cut := sum(prediction.truncated for prediction in predictions):
        manifest.warnings.append(f"{cut:,} of {len(wanted):,} prompts lost their start to fit the context")
        warn(f"{label}: {manifest.warnings[-1]}.")
    manifest.tokens = sum(prediction.written_tokens for prediction in predictions)
    add_usage(manifest, predictions)
    if manifest.left_out:
        manifest.warnings.append(describe_left_out(manifest.left_out))
    if setup := journal.setup or next(iter(finder.earlier), None):
        manifest.engine, manifest.route, manifest.probe = setup.engine, setup.route, setup.probe
    with write_artifact(ctx, "predictions", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / PREDICTIONS).write_bytes(json_lines(predictions))
        (draft.secret / KEYS).write_bytes(json_lines(Made(key=each.key, limit=each.limit) for each in finished))
        draft.manifest = manifest
    if not ctx.scratch:  # otherwise the model's own stage is still to store them
        journal.remove(stored=distinct)

    if endings["max_new_tokens"]:
        limits = sorted(
            {
                TokenLimit.from_setting(plan.max_new_tokens, query.job.max_new_tokens).of(bool(each.reasoning_tokens))
                for query, each in zip(wanted, predictions, strict=True)
                if each.ended == "max_new_tokens"
            }
        )
        outputs = counted(endings["max_new_tokens"], "output")
        warn(f"{label}: {outputs} hit max_new_tokens, which is {' or '.join(map(str, limits))}.")
    if endings["failed"]:
        warn(f"{label}: `dvc repro --force --downstream score@{plan.model}` asks again for those that got no answer.")
    summary = counted(manifest.count, unit)
    if reused:
        summary += f", {reused:,} reused"
    if endings:
        summary += f" ({describe_endings(endings)})"
    if manifest.prompt_tokens or manifest.tokens:
        summary += f", {describe_usage(manifest)}"
    if manifest.left_out:
        say(f"{label}: {describe_left_out(manifest.left_out)}")
    say(f"{label}: {summary} → {ctx.shown('predictions', plan.model, plan.task)}")


STAGE: Stage[PredictPlan] = Stage(
    name="predict",
    version=2,
    folder="predictions",
    per=("model", "task"),
    plan_type=PredictPlan,
    run=predict,
    user_code=generator_key,
    model_work=("*",),
    needs_own_process=lambda plan, ctx: bool(plan.generator),  # which may keep the GPU for as long as its process lives
)
