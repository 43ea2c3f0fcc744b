"""Gathers a source's samples from earlier runs and from the model, and stores them in the order of their rows."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.generated import ANSWERS, Answer, AnsweredRow, GeneratedManifest, Question
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import WriterPlan
from tokenkiln.engines.base import Completion, Engine, GenerationPrompt, GenerationSettings
from tokenkiln.engines.endings import complete_all
from tokenkiln.engines.journal import Journal
from tokenkiln.engines.opening import open_engine
from tokenkiln.rows.formats.samples import Tools
from tokenkiln.rows.values import to_line
from tokenkiln.stages.generate.questions import Questions
from tokenkiln.stages.generate.store import Finder, is_usable
from tokenkiln.tokenization.chat.answers import read_answer
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.terminal import progress, say, tally, warn
from tokenkiln.util.text import counted


class _Sampler:
    """Has the model write one source's samples into its journal."""

    def __init__(self, source: str, plan: WriterPlan, site: Site) -> None:
        self.label, self.limit = f"generate {source}", plan.writing.max_new_tokens
        self._source, self._plan, self._site = source, plan, site
        self.questions = Questions(source, plan, site)
        self.finder = Finder(site, source, self.questions.writer)
        self.written = 0

    def all_keys(self) -> set[str]:
        return {key for asking in self.questions for key in asking.keys}

    def open_journal(self) -> Journal[Answer]:
        path = self._site.work / "resume" / f"generate-{self._source}.jsonl"
        return Journal(path, Answer, partial(is_usable, limit=self.limit))

    def _open_engine(self) -> Engine:
        site = self._site
        return open_engine(self._plan.model.deciding(), site, self.questions.tokenizer, on_ray=site.runtime.uses_ray)

    def write(self, keys: set[str], journal: Journal[Answer]) -> None:
        if not keys:
            return
        probes = [*journal.probes, *(each.probe for each in self.finder.earlier if each.probe)]
        settings = GenerationSettings(
            self.questions.sampling, self.limit, self._plan.writing.stop, self.questions.endings
        )
        with self._open_engine() as engine, progress(self.label, len(keys), "samples") as advance:
            completions = complete_all(
                engine, self._prompts(set(keys)), settings, lambda: engine.start(earlier=probes).report(self.label)
            )
            for (key, tools), completion in completions:
                answer = self._answer(key, tools, completion)
                if answer.ended == "context":
                    answer.max_length = engine.max_length
                journal.add(answer, None if answer.ended == "too_long" else engine.setup)
                advance(1)
        self.written += len(keys)

    def _prompts(self, missing: set[str]) -> Iterator[tuple[tuple[str, Tools], GenerationPrompt]]:
        """Yield a prompt for each missing sample, tagged with its key and tools. Rows with one prompt share samples."""
        for asking in self.questions:
            chat = asking.chat if asking.ids is None else None
            for key, seed in zip(asking.keys, asking.seeds, strict=True):
                if key in missing:
                    missing.remove(key)
                    yield (key, asking.chat.tools), GenerationPrompt(asking.ids, chat, seed)

    def _answer(self, key: str, tools: Tools, completion: Completion) -> Answer:
        tokenizer, renderer, ended = self.questions.tokenizer, self.questions.renderer, completion.ended
        if ended == "too_long":
            return Answer(key=key, message={}, ended=ended, tokens=0)
        message = completion.message or (renderer.read if renderer else read_answer)(completion.text, tools)
        if ended in ("end_token", "stop") and tokenizer and tokenizer.holds_control(message["content"]):
            ended = "malformed"  # what is left of its own markup would be trained as text
        return Answer(key=key, message=message, ended=ended, tokens=completion.tokens)

    def is_cut_by_context(self, answer: Answer) -> bool:
        return answer.ended == "context" and answer.tokens < self.limit

    def write_with_more_room(self, cut_off: list[str], journal: Journal[Answer]) -> None:
        """Write again the samples that a server's context cut off, if the server has more room now."""
        try:
            with self._open_engine() as engine:
                max_length = engine.max_length
        except KilnError as error:
            warn(f"{self.label}: samples that a server cut off are kept, since none can be asked again ({error})")
            return
        if max_length:
            self.write({key for key in cut_off if journal[key].max_length < max_length}, journal)
            return
        first, *others = sorted(cut_off)  # the server does not say how much room it has, so one sample finds out
        before = journal[first].tokens
        self.write({first}, journal)
        if not self.is_cut_by_context(journal[first]) or journal[first].tokens > before:
            self.write(set(others), journal)


def write_ahead(source: str, plan: WriterPlan, site: Site) -> None:
    """Write the samples that a source lacks into its journal, where the source's own stage will find them."""
    sampler = _Sampler(source, plan, site)
    missing = sampler.all_keys()
    for _ in sampler.finder.answers(missing, sampler.limit, remote=True):
        pass  # each one that is found leaves `missing`
    if missing:
        with sampler.open_journal() as journal:
            sampler.write(missing, journal)
        say(f"{sampler.label}: {counted(sampler.written, 'sample')} written ahead, while the model is loaded")


def answer_source(source: str, plan: WriterPlan, site: Site) -> None:
    sampler = _Sampler(source, plan, site)
    label, limit, questions, finder = sampler.label, sampler.limit, sampler.questions, sampler.finder
    with sampler.open_journal() as journal:
        wanted = sampler.all_keys()
        missing = {key for key in wanted if key not in journal}
        for answer in finder.answers(missing, limit, remote=True):
            journal.add(answer)
        from_server = (key for key in wanted if key in journal) if plan.model.serving else ()
        cut_off = [key for key in from_server if sampler.is_cut_by_context(journal[key])]
        sampler.write(missing, journal)
        if cut_off:
            sampler.write_with_more_room(cut_off, journal)
        with writing(site, "generated", source) as draft:
            draft.manifest = made = _write(draft.path / ANSWERS, questions, journal, limit)
            if origin := journal.setup or next(iter(finder.earlier), None):
                made.engine, made.route, made.probe = origin.engine, origin.route, origin.probe
    journal.remove()
    say(
        f"{label}: {counted(made.samples, 'sample')} of {counted(made.prompts, 'prompt')} "
        f"({sampler.written:,} generated), {counted(made.tokens, 'token')} → {site.shown('generated', source)}"
    )
    if plan.model.serving and (count := made.ended.get("context", 0) + made.ended.get("too_long", 0)):
        warn(
            f"{label}: the server's context was too short for {counted(count, 'sample')}. Once it is longer, "
            f"`dvc repro --force --downstream generate@{source}` writes only those again."
        )
    if made.notes:
        warn(f"{label}: the model did not see all of some prompts ({tally(made.notes)}).")


def _write(path: Path, questions: Questions, journal: Journal[Answer], limit: int) -> GeneratedManifest:
    ended, notes, lengths, prompts = Counter[str](), Counter[str](), [], 0
    with path.open("wb") as out:
        for row, found in questions.by_row():
            line = AnsweredRow(row, [])
            for asking in found:
                if isinstance(asking, DroppedRow):
                    line.questions.append(Question(dropped=(asking.reason, asking.detail)))
                    continue
                answers = [journal[key] for key in asking.keys]
                line.questions.append(Question(answers))
                prompts += 1
                notes.update(asking.notes)
                ended.update(answer.ended_under(limit) for answer in answers)
                lengths += [min(answer.tokens, limit) for answer in answers]
            out.write(to_line(line) + b"\n")
    marks = np.percentile(lengths or [0], [50, 95, 100], method="lower").tolist()
    return GeneratedManifest(
        writer=questions.writer,
        prompts=prompts,
        samples=len(lengths),
        tokens=sum(lengths),
        max_new_tokens=limit,
        ended=dict(sorted(ended.items())),
        notes=dict(sorted(notes.items())),
        lengths=dict(zip(("median", "p95", "max"), map(int, marks), strict=True)),
    )
