"""The `generate` stage: have a model answer a source's prompts.

Each sample has a key that is a hash of the model, the prompt and the sampling settings. The stage first looks for every
key among earlier results under any name, and generates only the rest. A finished sample goes to a journal at once, so a
killed run resumes.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from msgspec import UNSET

from tokenkiln.chat.tokenizer_stage import workspace_tokenizer
from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.files import file_sha256
from tokenkiln.core.json_values import serialize_record
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.retired import unfinished_work
from tokenkiln.core.settings import select_keys
from tokenkiln.core.stage import PlanContext, Stage, for_each, read_plan
from tokenkiln.core.terminal import counted, progress, say, tally, warn
from tokenkiln.data.filters import FilterConfig
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.models import resident
from tokenkiln.models.completions import NEVER_ANSWERED, Completion, GenerationPrompt
from tokenkiln.models.config import TokenLimit
from tokenkiln.models.engine import Engine, GenerationSettings
from tokenkiln.models.generation import complete_all
from tokenkiln.models.journal import Journal, read_journal
from tokenkiln.models.ledger import Ledger
from tokenkiln.models.open import open_engine
from tokenkiln.models.pinning import own_tokenizer, pin_model
from tokenkiln.models.usage import add_usage, describe_left_out, describe_usage
from tokenkiln.models.versions import Versions
from tokenkiln.preparation.config import GenerateConfig, SourceConfig, WriterPlan
from tokenkiln.preparation.old_samples import read_again
from tokenkiln.preparation.sample_prompts import SourcePrompts
from tokenkiln.preparation.samples import (
    ANSWERS,
    Answer,
    AnsweredPrompt,
    AnsweredRow,
    GeneratedManifest,
    read_answered,
    writing_pieces,
)
from tokenkiln.preparation.spending import prompt_tokens_for, spent_on


@dataclass(frozen=True)
class GeneratePlan:
    """The plan of the `generate` stage for one source."""

    source: str
    writer: WriterPlan | None  # None: the source has its own answers


def _plan(name: str, source: SourceConfig, ctx: PlanContext) -> Iterator[GeneratePlan]:
    if not (entry := source.generate):
        yield GeneratePlan(name, None)
        return
    model, own = pin_model(f"sources.{name}.generate", entry, ctx.pins), source.formatting
    tokenizer = None if entry.engine == "openai" else own_tokenizer(model) or workspace_tokenizer(ctx)
    prompting = FormattingConfig(
        format=own.format,
        fields=own.fields,
        ignore_columns=own.ignore_columns,
        system=own.system,
        teacher_only=own.teacher_only,
    )
    settings, filters = select_keys(GenerateConfig, entry), select_keys(FilterConfig, source)
    yield GeneratePlan(name, WriterPlan(model, tokenizer, settings, prompting, filters))


def generate(plan: GeneratePlan, ctx: RunContext) -> None:
    """Store a source's generated answers, or an empty artifact if the source has its own."""
    if not plan.writer:
        with write_artifact(ctx, "generated", plan.source) as draft:
            draft.manifest = GeneratedManifest()
        return

    answer_source(plan.source, plan.writer, ctx)
    if ctx.dvc_run and ctx.dvc_run.is_whole and resident.holds_model():
        _serve_later_sources(plan, ctx)


def _serve_later_sources(current: GeneratePlan, ctx: RunContext) -> None:
    """Write a later source's samples now, if another writer would take this one's place before that source's turn."""

    own, is_displaced = _model_to_load(current, ctx), False
    sources = [address.removeprefix("generate@") for address in ctx.planned if address.startswith("generate@")]
    for source in sources[sources.index(current.source) + 1 :]:
        later = read_plan(ctx.root, "generate", source, GeneratePlan)
        if not later.writer:
            continue
        if (model := _model_to_load(later, ctx)) and model != own:
            is_displaced = True
        elif model and is_displaced:
            with suppress(KilnError):  # its own stage will meet the same fault, and report it
                write_ahead(source, later.writer, ctx)


def _model_to_load(plan: GeneratePlan, ctx: RunContext) -> list[object] | None:
    """Return the writer's identity, or None if it runs on somebody else's server."""
    assert plan.writer
    return None if plan.writer.model.runs_elsewhere(ctx.runtime.servers) else plan.writer.model.identity


class _Sampler:
    """A driver of the model that writes one source's samples into its journal."""

    def __init__(self, source: str, plan: WriterPlan, ctx: RunContext) -> None:
        self.label, self.limit = f"generate {source}", plan.generation.limit
        self._source, self._plan, self._ctx = source, plan, ctx
        self.prompts = SourcePrompts(source, plan, ctx)
        self.finder = SampleFinder(ctx, source, self.prompts.writer)
        self.written = 0
        self._journal_path = ctx.work / "resume" / f"generate-{source}.jsonl"
        chosen = [*plan.generation.chosen, *(["seed"] if plan.generation.seed else [])]
        self.own_keys = {name: f"{plan.model.origin.key}.{name}" for name in chosen}

    @cached_property
    def _keys(self) -> set[str]:
        return {key for record in self.prompts for key in record.keys}

    def all_keys(self) -> set[str]:
        return set(self._keys)

    def open_journal(self) -> Journal[Answer]:
        return Journal(self._journal_path, Answer, partial(is_usable, limit=self.limit))

    def _open_engine(self) -> Engine:
        ctx = self._ctx
        return open_engine(self._plan.model.deciding(), ctx, self.prompts.tokenizer, on_ray=ctx.runtime.uses_ray)

    def _ledger(self, journal: Journal[Answer]) -> Ledger:
        budget = self._plan.generation.max_total_tokens
        spent = spent_on(self._keys, journal, self.finder.failed) if budget else 0
        return Ledger(self._plan.model.origin.key, len(self._keys), budget, spent)

    def write(self, keys: set[str], journal: Journal[Answer]) -> None:
        if not keys:
            return
        probes = [*journal.probes, *(each.probe for each in self.finder.earlier if each.probe)]
        generation, ledger = self._plan.generation, self._ledger(journal)
        ledger.require_budget()
        settings = GenerationSettings(
            self.prompts.sampling, self.limit, generation.stop, self.prompts.endings, self.own_keys, ledger
        )
        with self._open_engine() as engine, progress(self.label, len(keys), "samples") as advance:
            completions = complete_all(
                engine,
                self._prompts(set(keys)),
                settings,
                lambda: engine.start(stored_probes=probes).report(self.label),
            )
            for key, completion in completions:
                answer = _answer(key, completion)
                answer.extra_tokens += self.finder.failed[key]
                if answer.ended == "context" and engine.max_length:
                    answer.max_length = engine.max_length
                journal.add(answer, None if answer.ended == "too_long" else engine.setup)
                advance(1)
        self.written += len(keys)

    def _prompts(self, missing: set[str]) -> Iterator[tuple[str, GenerationPrompt]]:
        """Yield a prompt for each missing sample, tagged with its key. Rows with one prompt share samples."""
        for record in self.prompts:
            chat = record.chat if record.ids is None else None
            for key, seed in zip(record.keys, record.seeds, strict=True):
                if key in missing:
                    missing.remove(key)
                    yield key, GenerationPrompt(record.ids, chat, seed, record.chat.tools)

    def read_older_samples(self, journal: Journal[Answer]) -> set[str]:
        """Read the journal's samples of an older version again. Return the keys of those that must be written anew."""
        unusable = set()
        for record in self.prompts:
            for key in record.keys:
                if key in journal and journal[key].fault is UNSET:
                    answer = read_again(journal[key], record, self.prompts)
                    if answer and is_usable(answer, self.limit):
                        journal.add(answer)
                    else:
                        unusable.add(key)
        return unusable

    def is_cut_by_context(self, answer: Answer) -> bool:
        return answer.ended == "context" and answer.tokens < answer.allowed_tokens(self.limit)

    def write_with_more_room(self, cut_off: list[str], journal: Journal[Answer]) -> None:
        """Write again the samples that a server's context cut off, if the server has more room now."""
        if self._ledger(journal).is_used_up:
            return
        try:
            with self._open_engine() as engine:
                max_length = engine.max_length
        except KilnError as error:
            warn(f"{self.label}: samples that a server cut off are kept, since none can be asked again ({error})")
            return
        if max_length:
            self.write({key for key in cut_off if (journal[key].max_length or 0) < max_length}, journal)
            return
        first, *others = sorted(cut_off)  # the server does not say how much room it has, so one sample finds out
        before = journal[first].tokens
        self.write({first}, journal)
        if not self.is_cut_by_context(journal[first]) or journal[first].tokens > before:
            self.write(set(others), journal)


def _answer(key: str, completion: Completion) -> Answer:
    reply, ended = completion.reply, completion.ended
    return Answer(
        key=key,
        message={} if ended in NEVER_ANSWERED else reply.message(),
        ended=ended,
        tokens=completion.tokens,
        reasoning_tokens=completion.reasoning_tokens,
        fault=reply.fault,
        prompt_tokens=completion.prompt_tokens,
        extra_tokens=completion.extra_tokens,
        cause=completion.cause,
        error=completion.error,
        left_out=completion.left_out,
    )


def write_ahead(source: str, plan: WriterPlan, ctx: RunContext) -> None:
    """Write the samples that a source lacks into its journal, where the source's own stage will find them."""
    if plan.generation.max_total_tokens:  # only its own stage counts what the stored samples have cost
        return
    sampler = _Sampler(source, plan, ctx)
    missing = sampler.all_keys()
    for _ in sampler.finder.answers(missing, sampler.limit, remote=True):
        pass  # each one that is found leaves `missing`
    if missing:
        with sampler.open_journal() as journal:
            sampler.write(missing, journal)
        say(f"{sampler.label}: {counted(sampler.written, 'sample')} written ahead, while the model is loaded")


def answer_source(source: str, plan: WriterPlan, ctx: RunContext) -> None:
    """Find or generate every sample of a source, and store them in the order of their rows."""
    sampler = _Sampler(source, plan, ctx)
    label, limit, prompts, finder = sampler.label, sampler.limit, sampler.prompts, sampler.finder
    with sampler.open_journal() as journal:
        wanted = sampler.all_keys()
        missing = {key for key in wanted if key not in journal}
        for answer in finder.answers(missing, limit, remote=True):
            journal.note(finder.libraries)
            journal.add(answer)
        if any(journal[key].fault is UNSET for key in wanted - missing):
            missing |= sampler.read_older_samples(journal)
        if plan.model.serving and sampler.own_keys:  # a sample drawn without a value that is now set is another one
            missing |= {key for key in wanted - missing if sampler.own_keys.keys() & journal[key].left_out}
        from_server = wanted - missing if plan.model.serving else ()
        cut_off = [key for key in from_server if sampler.is_cut_by_context(journal[key])]
        sampler.write(missing, journal)
        if cut_off:
            sampler.write_with_more_room(cut_off, journal)
        with write_artifact(ctx, "generated", source) as draft:
            draft.manifest = made = _write(draft.path, prompts, journal, limit)
            made.libraries = journal.libraries
            add_usage(made, (journal[key] for key in wanted))
            if origin := journal.setup or next(iter(finder.earlier), None):
                made.engine, made.route, made.probe = origin.engine, origin.route, origin.probe
    journal.remove(stored=wanted)
    # An upgraded dvc.yaml no longer names the one file that samples were stored in, so DVC leaves it behind.
    if (whole := ctx.output("generated", source, f"{ANSWERS}.jsonl")).is_file() and file_sha256(whole) in finder.read:
        whole.unlink()
    say(
        f"{label}: {counted(made.samples, 'sample')} of {counted(made.prompts, 'prompt')} "
        f"({sampler.written:,} generated), {describe_usage(made)} → {ctx.shown('generated', source)}"
    )
    if plan.model.serving and (count := made.ended.get("context", 0) + made.ended.get("too_long", 0)):
        warn(
            f"{label}: the server's context was too short for {counted(count, 'sample')}. Once it is longer, "
            f"`dvc repro --force --downstream generate@{source}` writes only those again."
        )
    if made.left_out:
        say(f"{label}: {describe_left_out(made.left_out)}")
    if made.causes:
        again = f" `dvc repro --force --downstream generate@{source}` asks again for those that got no answer."
        warn(f"{label}: some samples are dropped ({tally(made.causes)}).{again if 'failed' in made.ended else ''}")


def _write(folder: Path, source: SourcePrompts, journal: Journal[Answer], limit: TokenLimit) -> GeneratedManifest:
    ended, lengths, prompts = Counter[str](), [], 0
    with writing_pieces(folder) as out:
        for row, found in source.by_row():
            line = AnsweredRow(row, [])
            for record in found:
                if isinstance(record, DroppedRow):
                    line.questions.append(AnsweredPrompt(dropped=(record.reason, record.detail)))
                    continue
                answers = [journal[key] for key in record.keys]
                line.questions.append(AnsweredPrompt(answers))
                prompts += 1
                ended.update(answer.ended_under(limit) for answer in answers)
                lengths += [min(answer.tokens, answer.allowed_tokens(limit)) for answer in answers]
            out.write(serialize_record(line) + b"\n")
    marks = np.percentile(lengths or [0], [50, 95, 100], method="lower").tolist()
    return GeneratedManifest(
        writer=source.writer,
        prompts=prompts,
        samples=len(lengths),
        tokens=sum(lengths),
        max_new_tokens=limit.plain,
        max_with_reasoning=limit.with_reasoning if limit.with_reasoning > limit.plain else 0,
        ended=dict(sorted(ended.items())),
        lengths=dict(zip(("median", "p95", "max"), map(int, marks), strict=True)),
    )


def is_usable(answer: Answer, limit: TokenLimit) -> bool:
    """Say whether a stored sample is valid under this max_new_tokens. One that a lower limit cut off is not."""
    is_cut_too_soon = answer.ended == "max_new_tokens" and answer.tokens < answer.allowed_tokens(limit)
    return answer.ended not in NEVER_ANSWERED and not is_cut_too_soon


class SampleFinder:
    """A search for samples that one model has written before: in journals, in DVC's cache and on its remote."""

    def __init__(self, ctx: RunContext, source: str, writer: str) -> None:
        self._ctx, self._source, self._writer = ctx, source, writer
        self.earlier: list[GeneratedManifest] = []  # the stored results that the same model wrote
        self.libraries: Versions = {}  # those that wrote the sample which was found last
        self.read: set[str] = set()  # the checksums of their files that have been searched
        # What each wanted sample's failed requests have cost. A later attempt's cost includes the earlier ones'.
        self.failed = Counter[str]()

    def answers(self, wanted: set[str], limit: TokenLimit, remote: bool) -> Iterator[Answer]:
        """Yield the stored samples with `wanted` keys, and remove each key that is found from that set."""
        found = self._all(remote)
        while wanted and (answer := next(found, None)):
            if answer.key in wanted and is_usable(answer, limit):
                wanted.remove(answer.key)
                yield answer
            elif answer.key in wanted and answer.ended in NEVER_ANSWERED:
                self.failed[answer.key] = max(self.failed[answer.key], answer.cost)

    def _all(self, remote: bool) -> Iterator[Answer]:
        for journal in unfinished_work(self._ctx, "generate-*.jsonl"):
            yield from (answer for _, answer in read_journal(journal, Answer))
        for earlier in cached_results(self._ctx, ("generated", self._source), GeneratedManifest, remote):
            manifest = earlier.manifest
            if manifest.writer != self._writer:
                continue
            self.earlier.append(manifest)
            self.libraries = manifest.libraries
            for name, checksum in manifest.files.items():
                if checksum.sha256 in self.read:
                    continue
                with tempfile.TemporaryDirectory(dir=self._ctx.work) as folder:
                    if earlier.fetch(name, copy := Path(folder) / "piece"):
                        self.read.add(checksum.sha256)
                        with copy.open("rb") as lines:
                            for line in lines:
                                for question in read_answered(line).questions:
                                    yield from question.answers


def _estimate(plan: GeneratePlan, ctx: RunContext) -> str:
    assert plan.writer
    sampler = _Sampler(plan.source, plan.writer, ctx)
    missing = sampler.all_keys()
    total = len(missing)
    spent = sum(answer.cost for answer in sampler.finder.answers(missing, sampler.limit, remote=False))
    spent += sum(sampler.finder.failed[key] for key in missing)
    new, limit = len(missing), sampler.limit
    estimate = f"generation: {new:,} of {counted(total, 'sample')}, at most {new * limit.plain:,} tokens"
    if new and limit.with_reasoning > limit.plain:
        estimate += f", or {new * limit.with_reasoning:,} if the model reasons"
    if new:
        about = "" if plan.writer.tokenizer else "about "
        estimate += f", after {about}{counted(prompt_tokens_for(sampler.prompts, missing), 'prompt token')}"
    if budget := plan.writer.generation.max_total_tokens:
        estimate += f"; {spent:,} of max_total_tokens ({budget:,}) are spent"
    return estimate


STAGE = Stage(
    name="generate",
    version=2,
    folder="generated",
    per=("source",),
    plan_type=GeneratePlan,
    plans=for_each("sources", SourceConfig, _plan),
    run=generate,
    optional_outputs=(ANSWERS,),
    model_work=("*",),
    is_costly=lambda plan: bool(plan.writer),
    estimate=_estimate,
)
