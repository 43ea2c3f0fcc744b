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
from tokenkiln.util.errors import DroppedRow
from tokenkiln.util.terminal import progress, say, tally, warn
from tokenkiln.util.text import counted


def answer_source(source: str, plan: WriterPlan, site: Site) -> None:
    label, limit = f"generate {source}", plan.writing.max_new_tokens
    questions = Questions(source, plan, site)
    finder = Finder(site, source, questions.writer)
    with AnswerJournal(site, source, limit) as journal:
        missing = {key for asking in questions for key in asking.keys} - journal.places.keys()
        for answer in finder.answers(missing, limit, remote=True):
            journal.add(answer)
        if new := len(missing):
            probes = [each.probe for each in (journal.setup, *finder.earlier) if each and each.probe]
            writer = Writer(label, plan, site, questions, journal.note_setup)
            with progress(label, new, "samples") as advance:
                for answer in writer.write(_wanted(questions, missing), probes, new):
                    journal.add(answer)
                    advance(1)
        with writing(site, "generated", source) as draft:
            draft.manifest = made = _write(draft.path / ANSWERS, questions, journal, limit)
            if origin := journal.setup or next(iter(finder.earlier), None):
                made.engine, made.route, made.probe = origin.engine, origin.route, origin.probe
    journal.remove()
    say(
        f"{label}: {counted(made.samples, 'sample')} of {counted(made.prompts, 'prompt')} ({new:,} generated), "
        f"{counted(made.tokens, 'token')} → {site.shown('generated', source)}"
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
