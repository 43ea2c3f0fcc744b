"""Call a source's `check` function once for each sample, since a call may cost money.

A verdict is found by the sample's text and its row. It holds for as long as the function's code, its arguments and the
files that it read stay the same. Each one goes to a journal at once, and in the end to verdicts.jsonl in
data/formatted/S, where later runs and teammates find it.
"""

import copy
import dataclasses
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.core.artifact import json_lines
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.retired import unfinished_work
from tokenkiln.core.terminal import progress
from tokenkiln.core.user_code import load_function
from tokenkiln.core.user_files import Reads, ReadWatcher, as_they_are, pin_reads, require_reads
from tokenkiln.evaluation.judges.records import VERDICTS
from tokenkiln.models.journal import Journal, Keyed, each_once, read_journal
from tokenkiln.preparation.checks import Case, Checker
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.format_input import FormatInput
from tokenkiln.preparation.records import CheckedBy, ExamplesManifest
from tokenkiln.preparation.workers import die_with_parent, local_workers

_READS = "reads"  # the key of the journal's line that lists the files read so far
_CALLS_AHEAD = 16  # for each process


class Verdict(Keyed, kw_only=True, omit_defaults=True):
    """What the function said about one sample."""

    accepted: bool = False
    reads: Reads = {}


@dataclass(frozen=True)
class Verdicts:
    """The verdicts on all of a source's samples that reach its function."""

    accepted: dict[str, bool]
    checked_by: CheckedBy
    journal: Journal[Verdict]

    @property
    def rejected(self) -> frozenset[str]:
        """Return the keys of the samples that the function rejected."""
        return frozenset(key for key, is_accepted in self.accepted.items() if not is_accepted)

    def write(self, folder: Path) -> None:
        """Store the verdicts in an artifact's draft."""
        verdicts = (Verdict(key=key, accepted=is_accepted) for key, is_accepted in self.accepted.items())
        (folder / VERDICTS).write_bytes(json_lines(verdicts))


def check_key(plan: FormatPlan) -> str | None:
    """Return the place of the source's function in params.yaml, or None if it has none."""
    return f"sources.{plan.source}.check" if plan.check and plan.check._target_ else None


class _Caller:
    """A caller of the user's function, which is loaded on the first call."""

    def __init__(self, plan: FormatPlan, ctx: RunContext) -> None:
        assert plan.check
        self._check, self._key, self._root = plan.check, str(check_key(plan)), ctx.root
        self._watcher = ReadWatcher(ctx, dataclasses.asdict(plan.check))

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return load_function(self._key, str(self._check._target_), self._check.args, self._root, ("text", "row"))

    def __call__(self, call: Case) -> Verdict:
        where = f"{self._key}: row {call.number}: {self._check._target_}"
        with self._watcher.watching():
            function = self._function
            try:
                verdict = function(call.text, copy.deepcopy(call.row))
            except Exception as error:  # the user's own code
                raise KilnError(f"{where} raised {error!r}") from error
        if not (isinstance(verdict, int | float | np.bool_ | np.number) and verdict in (0, 1)):
            raise KilnError(f"{where} returned {verdict!r:.60}, not True or False.")
        return Verdict(key=call.key, accepted=bool(verdict), reads=self._watcher.reads)


_caller: _Caller | None = None


def _start_worker(caller: _Caller) -> None:
    global _caller
    _caller = caller
    die_with_parent()


def _call_in_worker(call: Case) -> Verdict:
    assert _caller
    return _caller(call)


def _call_all(caller: _Caller, calls: Iterator[Case], workers: int) -> Iterator[Verdict]:
    if workers <= 1:
        yield from map(caller, calls)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (caller,)) as pool:
        while futures := [pool.submit(_call_in_worker, call) for call in islice(calls, _CALLS_AHEAD * workers)]:
            for future in sorted(futures, key=lambda future: future.exception() is not None):  # keep what was paid for
                yield future.result()


def collect_verdicts(plan: FormatPlan, ctx: RunContext, given: FormatInput) -> Verdicts:
    """Find each sample's verdict among earlier results, and call the function for the others."""
    assert plan.check
    function = digest([plan.check._target_, plan.check.args, plan.check_code])[:32]
    checker = Checker(plan, given)
    path = ctx.work / "resume" / f"verdicts-{function}-{plan.source}.jsonl"
    repeats = bool(ctx.dvc_run and ctx.dvc_run.repeats_work and not ctx.dvc_run.is_whole)
    with Journal(path, Verdict) as journal:
        reads = journal[_READS].reads if _READS in journal else {}
        if as_they_are(ctx, reads) != reads:
            journal.remove()
            reads = {}
    with Journal(path, Verdict) as journal:

        def keep(verdict: Verdict, its_reads: Reads) -> None:
            if its_reads.keys() - reads.keys():
                reads.update(its_reads | reads)
                journal.add(Verdict(key=_READS, reads=reads))
            journal.add(Verdict(key=verdict.key, accepted=verdict.accepted))

        wanted = dict.fromkeys(call.key for call in checker.cases())
        missing = {key for key in wanted if key not in journal}
        for verdict, its_reads in () if repeats else _stored(plan, ctx, function, missing):
            keep(verdict, its_reads)
        if missing:
            require_reads(ctx, str(check_key(plan)))
            calls = (call for _, call in each_once(((call.key, call) for call in checker.cases()), missing))
            with progress(f"check {plan.source}", len(missing), "samples") as advance:
                for verdict in _call_all(_Caller(plan, ctx), calls, local_workers(given.file, ctx.runtime.workers)):
                    keep(verdict, verdict.reads)
                    advance(1)
        accepted = {key: journal[key].accepted for key in wanted}
    pin_reads(ctx, str(check_key(plan)), reads)
    return Verdicts(accepted, CheckedBy(function, dict(sorted(reads.items()))), journal)


def _stored(plan: FormatPlan, ctx: RunContext, function: str, missing: set[str]) -> Iterator[tuple[Verdict, Reads]]:
    """Yield the stored verdicts with `missing` keys that still hold, and remove each key from that set."""
    for journal in unfinished_work(ctx, f"verdicts-{function}-*.jsonl"):
        verdicts = {verdict.key: verdict for _, verdict in read_journal(journal, Verdict)}
        reads = verdicts[_READS].reads if _READS in verdicts else {}
        for key in missing & verdicts.keys() if as_they_are(ctx, reads) == reads else ():
            missing.remove(key)
            yield verdicts[key], reads
    results = cached_results(ctx, ("formatted", plan.source), ExamplesManifest)
    while missing and (earlier := next(results, None)):
        checked_by = earlier.manifest.checked_by
        if not checked_by or checked_by.function != function or as_they_are(ctx, checked_by.reads) != checked_by.reads:
            continue
        for verdict in earlier.lines(VERDICTS, Verdict, ctx.work):
            if verdict.key in missing:
                missing.remove(verdict.key)
                yield verdict, checked_by.reads
