"""Gathers a source's samples from earlier runs and from the model, and stores them in the order of their rows."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.generated import ANSWERS, AnsweredRow, GeneratedManifest, Question
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import WriterPlan
from tokenkiln.rows.answered import to_line
from tokenkiln.stages.generate.questions import Questions
from tokenkiln.stages.generate.store import AnswerJournal, Finder
from tokenkiln.stages.generate.writing import Wanted, Writer
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.terminal import progress, say, tally, warn
from tokenkiln.util.text import counted


class _Sampler:
    """Has the model write one source's samples into its journal."""

    def __init__(self, source: str, plan: WriterPlan, site: Site) -> None:
        self.label, self.limit = f"generate {source}", plan.writing.max_new_tokens
        self._plan, self._site = plan, site
        self.questions = Questions(source, plan, site)
        self.finder = Finder(site, source, self.questions.writer)
        self.written = 0

    def all_keys(self) -> set[str]:
        return {key for asking in self.questions for key in asking.keys}

    def _writer(self, journal: AnswerJournal) -> Writer:
        return Writer(self.label, self._plan, self._site, self.questions, journal.note_setup)

    def write(self, keys: set[str], journal: AnswerJournal) -> None:
        if not keys:
            return
        probes = [each.probe for each in (journal.setup, *self.finder.earlier) if each and each.probe]
        with progress(self.label, len(keys), "samples") as advance:
            for answer in self._writer(journal).write(_wanted(self.questions, set(keys)), probes, len(keys)):
                journal.add(answer)
                advance(1)
        self.written += len(keys)

    def write_with_more_room(self, cut_off: dict[str, int], journal: AnswerJournal) -> None:
        """Write again the samples that a server's context cut off, if the server has more room now."""
        try:
            max_length = self._writer(journal).max_length()
        except KilnError as error:
            warn(f"{self.label}: samples that a server cut off are kept, since none can be asked again ({error})")
            return
        if max_length:
            self.write({key for key, earlier in cut_off.items() if earlier < max_length}, journal)
            return
        first, *others = sorted(cut_off)  # the server does not say how much room it has, so one sample finds out
        before = journal[first].tokens
        self.write({first}, journal)
        if first not in journal.out_of_room or journal[first].tokens > before:
            self.write(set(others), journal)


def write_ahead(source: str, plan: WriterPlan, site: Site) -> None:
    """Write the samples that a source lacks into its journal, where the source's own stage will find them."""
    sampler = _Sampler(source, plan, site)
    missing = sampler.all_keys()
    for _ in sampler.finder.answers(missing, sampler.limit, remote=True):
        pass  # each one that is found leaves `missing`
    if missing:
        with AnswerJournal(site, source, sampler.limit) as journal:
            sampler.write(missing, journal)
        say(f"{sampler.label}: {counted(sampler.written, 'sample')} written ahead, while the model is loaded")


def answer_source(source: str, plan: WriterPlan, site: Site) -> None:
    sampler = _Sampler(source, plan, site)
    label, limit, questions, finder = sampler.label, sampler.limit, sampler.questions, sampler.finder
    with AnswerJournal(site, source, limit) as journal:
        wanted = sampler.all_keys()
        missing = wanted - journal.places.keys()
        for answer in finder.answers(missing, limit, remote=True):
            journal.add(answer)
        cut_off = {key: max_length for key, max_length in journal.out_of_room.items() if key in wanted}
        sampler.write(missing, journal)
        if cut_off and plan.model.serving:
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


def _wanted(questions: Questions, missing: set[str]) -> Iterator[Wanted]:
    """Rows with the same prompt share its samples."""
    for asking in questions:
        for number, key in enumerate(asking.keys):
            if key in missing:
                missing.remove(key)
                yield Wanted(asking, number)


def _write(path: Path, questions: Questions, journal: AnswerJournal, limit: int) -> GeneratedManifest:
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
