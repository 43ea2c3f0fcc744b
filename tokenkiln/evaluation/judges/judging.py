"""Get the judgement of each question once: from earlier results under any name, or else from the judge.

A judgement goes to a journal at once, and in the end to the verdicts.jsonl of a source's examples or a task's results,
where later runs and teammates find it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Self

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.core.artifact import Manifest, json_lines
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.retired import unfinished_work
from tokenkiln.core.terminal import counted, progress, quoted, say, tally
from tokenkiln.evaluation.judges.config import JudgePlan, require_private_allowed
from tokenkiln.evaluation.judges.hosted import HostedJudge, limit_of
from tokenkiln.evaluation.judges.local import TokenJudge
from tokenkiln.evaluation.judges.prompt import question_key
from tokenkiln.evaluation.judges.records import VERDICTS, JudgedBy, Judgement
from tokenkiln.models.engine import Probe
from tokenkiln.models.journal import Journal, each_once, read_journal
from tokenkiln.models.open import open_engine
from tokenkiln.models.openai_replies import estimate_tokens
from tokenkiln.models.usage import add_usage, describe_usage

_TRIAL, _AT_ONCE = 32, 1024  # questions in the first block, and in each later one
_JUDGED = (("formatted", "*"), ("eval", "*", "*"))  # the artifacts that hold judgements


class _Judged(Manifest, kw_only=True):
    judged_by: JudgedBy | None = None


def _is_usable(plan: JudgePlan, judgement: Judgement) -> bool:
    return judgement.is_final and not 0 < judgement.limit < limit_of(plan.rubric).plain


def _stored(
    plan: JudgePlan, ctx: RunContext, parts: tuple[str, ...], earlier: list[JudgedBy], remote: bool
) -> Iterator[Judgement]:
    """Yield a judge's earlier judgements, and add the summary of each artifact that is read to `earlier`."""
    salt, is_usable = plan.salt, partial(_is_usable, plan)
    for journal in unfinished_work(ctx, f"judge-{salt}-*.jsonl"):
        yield from (judgement for _, judgement in read_journal(journal, Judgement) if is_usable(judgement))
    kinds = [parts, *(other for other in _JUDGED if other[0] != parts[0])]
    for result in chain.from_iterable(cached_results(ctx, kind, _Judged, remote) for kind in kinds):
        if (made := result.manifest.judged_by) and made.judge == salt:
            earlier.append(made)
            yield from filter(is_usable, result.lines(VERDICTS, Judgement, ctx.work))


def estimate_judging(plan: JudgePlan, ctx: RunContext, parts: tuple[str, ...], questions: Iterable[str]) -> str:
    """Say how many of these questions have no judgement on this machine, and about how long they are."""
    salt = plan.salt
    missing = {question_key(salt, question): estimate_tokens(question) for question in questions}
    total = len(missing)
    for judgement in _stored(plan, ctx, parts, [], remote=False):
        missing.pop(judgement.key, None)
    tokens = f", after about {counted(sum(missing.values()), 'prompt token')}" if missing else ""
    return f"judging: at most {len(missing):,} of {counted(total, 'answer')}{tokens}"


class Judging:
    """The judgements for one artifact, data/PARTS. Those of a `private` task keep none of the judge's words."""

    def __init__(self, plan: JudgePlan, ctx: RunContext, parts: tuple[str, ...], private: bool = False) -> None:
        self._plan, self._ctx, self._parts, self._private, self._salt = plan, ctx, parts, private, plan.salt
        self._label = f"judge {'-'.join(parts[1:])}"
        path = ctx.work / "resume" / f"judge-{self._salt}-{'-'.join(parts)}.jsonl"
        self._journal = Journal(path, Judgement, partial(_is_usable, plan))
        self._keys: dict[str, None] = {}
        self._probes: list[Probe] = self._journal.probes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Close the journal. After a stage has stored the judgements, delete them from it."""
        self._journal.__exit__()
        if not (error or self._ctx.scratch):
            self._journal.remove(stored=self._keys)

    def __getitem__(self, question: str) -> Judgement:
        return self._journal[question_key(self._salt, question)]

    def scores(self) -> dict[str, float | None]:
        """Return the score of each question by its key."""
        return {key: self._journal[key].score(self._plan.rubric) for key in self._keys}

    def _find(self, questions: Iterable[str]) -> set[str]:
        """Gather the stored judgements of these questions. Return the keys of those that have none."""
        self._keys = dict.fromkeys(question_key(self._salt, question) for question in questions)
        missing, run, earlier = (
            {key for key in self._keys if key not in self._journal},
            self._ctx.dvc_run,
            list[JudgedBy](),
        )
        if not (run and run.repeats_work and not run.is_whole):
            self._journal.take(missing, _stored(self._plan, self._ctx, self._parts, earlier, remote=True))
        for made in earlier:
            self._journal.note(made.libraries)
            self._probes += [made.probe] if made.probe else []
        return missing

    def judge(self, questions: Callable[[], Iterable[str]]) -> JudgedBy:
        """Find or buy the judgement of every question, and return their summary. `questions` is read twice."""
        if missing := self._find(questions()):
            keyed = ((question_key(self._salt, question), question) for question in questions())
            self._ask(each_once(keyed, missing), len(missing))
        self._require_verdicts(list(self._keys), allowed=0.5)
        made = self._summary()
        said = f"{counted(made.verdicts, 'verdict')} ({len(missing):,} new)"
        said += f", {made.from_replies:,} read from its replies" if made.from_replies else ""
        said += f", {made.mass:.1%} of its probability on the options" if made.mass is not None else ""
        said += f", {made.unreadable:,} unreadable" if made.unreadable else ""
        say(f"{self._label}: {said}{f', {describe_usage(made)}' if made.is_served else ''}")
        return made

    def _ask(self, questions: Iterator[tuple[str, str]], count: int) -> None:
        plan, ctx = self._plan, self._ctx
        if self._private:
            require_private_allowed(plan, ctx.runtime)
        tokenizer = Tokenizer(resolve_tokenizer(plan.tokenizer, ctx).path, fast=False) if plan.tokenizer else None
        judge = TokenJudge(plan, tokenizer) if tokenizer else HostedJudge(plan, len(self._keys))
        self._require_good_start()
        with open_engine(plan.model.deciding(), ctx, tokenizer) as engine:
            engine.start(stored_probes=self._probes).report(self._label)
            with progress(self._label, count, "answers") as advance:
                size = _TRIAL
                while block := dict(islice(questions, size)):
                    for judgement in judge(engine, block):
                        judgement.said = "" if self._private else judgement.said
                        self._journal.add(judgement, engine.setup)
                        advance(1)
                    self._require_good_start()
                    size = _AT_ONCE

    def _require_good_start(self) -> None:
        """Stop before more is paid for, if the judge has read the first questions and answered none as asked."""
        trial = list(islice(self._keys, _TRIAL))
        if all(key in self._journal and not self._journal[key].cause for key in trial):
            self._require_verdicts(trial, allowed=1 - 1 / _TRIAL)

    def _require_verdicts(self, keys: list[str], allowed: float) -> None:
        """Raise an error if more than the `allowed` share of these judgements put little mass on the options."""
        rubric, key, instead, mass = self._plan.rubric, self._plan.key, Counter[str](), 0.0
        for judgement in map(self._journal.__getitem__, keys):
            if judgement.mass < rubric.min_mass or judgement.score(rubric) is None:
                instead[f"({judgement.cause})" if judgement.cause else quoted(repr(judgement.said))] += 1
                mass += judgement.mass
        if instead.total() > allowed * len(keys):
            how = 'answer_prefix, such as "Score:"' if self._plan.tokenizer else "a higher max_new_tokens"
            share = f"only {mass / instead.total():.1%} of its probability, where min_mass is {rubric.min_mass}"
            raise KilnError(
                f"{key}: for {instead.total():,} of {counted(len(keys), 'answer')}, its options "
                f"({', '.join(rubric.options)}) get {share if mass else 'no verdict'}. "
                f"It wanted to say {tally(dict(instead.most_common(3)))}. "
                f"End the prompt by asking for an option alone, spell the options as it does, or give it {how}."
            )

    def _summary(self) -> JudgedBy:
        made = JudgedBy(judge=self._salt, verdicts=len(self._keys), unreadable=0, libraries=self._journal.libraries)
        made.is_served, made.probe = (
            bool(self._plan.model.serving),
            next(iter(self._journal.probes or self._probes), None),
        )
        masses = []
        for judgement in map(self._journal.__getitem__, self._keys):
            made.unreadable += judgement.score(self._plan.rubric) is None
            made.from_replies += judgement.is_from_reply
            made.not_final += not judgement.is_final
            made.tokens += judgement.tokens
            masses += [judgement.mass] if judgement.probs and not judgement.is_from_reply else []
        made.mass = round(fmean(masses), 6) if masses else None
        add_usage(made, map(self._journal.__getitem__, self._keys))
        return made

    def write(self, folder: Path) -> None:
        """Add the judgements to the verdicts in an artifact's draft."""
        with (folder / VERDICTS).open("ab") as file:
            file.writelines(json_lines([self._journal[key]]) for key in self._keys)
