"""What a model's work would take, for `tokenkiln status`."""

import contextlib
import io
from collections.abc import Container

import numpy as np

from tokenkiln.artifacts.examples import Examples, token_dtype
from tokenkiln.artifacts.site import Site, with_environment
from tokenkiln.config.plans import DownloadPlan, GeneratePlan, LogitsPlan
from tokenkiln.config.schema import Storing
from tokenkiln.stages.configure.run import Resolved
from tokenkiln.stages.logits.rates import tokens_a_second
from tokenkiln.stages.logits.reuse import Reuse
from tokenkiln.stages.logits.work import Work
from tokenkiln.stages.table import STAGES
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import duration, size
from tokenkiln.util.text import counted

_ROW_BYTES = 10  # beside a row's entries: its count, its log-sum-exp and its real token's log-probability
_HEADER_BYTES = 1000


def _prepare(steps: list[tuple[str, str]], resolved: Resolved, site: Site, stale: Container[str]) -> str | None:
    """Runs these into the site's scratch folder if it must, which is quick beside a model. Otherwise says why not."""
    for name, run in steps:
        stage, step = STAGES[name], resolved.plans[name, run]
        if stage.address(step) not in stale or site.output(*stage.output(step)).exists():
            continue
        if isinstance(step, DownloadPlan) and step.rows.origin.repo:
            return f"its cost is known once `dvc repro {stage.address(step)}` has fetched the rows"
        if isinstance(step, GeneratePlan) and step.writer:
            return f"its cost is known once `dvc repro {stage.address(step)}` has written the answers"
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                stage.run(step, site)
        except KilnError as error:
            return f"its cost is not known: {error}"
    return None


def generation_cost(plan: GeneratePlan, resolved: Resolved, site: Site, stale: Container[str]) -> str:
    from tokenkiln.stages.generate.questions import Questions
    from tokenkiln.stages.generate.store import Finder

    assert plan.writer
    if unknown := _prepare([("download", plan.source)], resolved, site, stale):
        return unknown
    limit = plan.writer.writing.max_new_tokens
    try:
        questions = Questions(plan.source, plan.writer, site)
        missing = {key for asking in questions for key in asking.keys}
    except KilnError as error:
        return f"its cost is not known: {error}"
    total = len(missing)
    known = sum(1 for _ in Finder(site, plan.source, questions.writer).answers(missing, limit, remote=False))
    return f"generation: {total - known:,} of {counted(total, 'sample')}, at most {(total - known) * limit:,} tokens"


def teacher_cost(plan: LogitsPlan, resolved: Resolved, site: Site, stale: Container[str]) -> str:
    assert plan.scoring
    steps = [("tokenizer", ""), *((name, plan.source) for name in ("download", "generate", "format"))]
    if unknown := _prepare(steps, resolved, site, stale):
        return unknown
    vocab_size, storing = Tokenizer(site.input("tokenizer")).vocab_size, plan.scoring.storing
    reuse = Reuse(plan, site, Examples(site.input("formatted", plan.source)), vocab_size)
    reuse.look()
    works, needed = reuse.works, reuse.missing()
    tokens = sum(len(work.tokens) for work in needed)
    n_bytes = sum(_shard_bytes(work, storing, vocab_size) for work in needed)
    rows = len({row for work in needed for row in work.rows.tolist()})
    rate = tokens_a_second(plan.scoring.model, with_environment(site.runtime))
    time = ""
    if rate and tokens:
        time = f". That takes about {duration(tokens / rate)}, at an earlier pass's {rate:,.0f} tokens a second"
    return (
        f"teacher pass: {len(needed):,} of {counted(len(works), 'shard')}, {counted(rows, 'row')}, {tokens:,} tokens, "
        f"{'at most' if storing.min_prob else 'about'} {size(n_bytes)} on disk, and as much again in DVC's cache{time}"
    )


def _shard_bytes(work: Work, storing: Storing, vocab_size: int) -> int:
    rows = len(work.tokens) - len(work.rows) if storing.positions == "all" else int(np.count_nonzero(work.mask))
    entry_bytes = token_dtype(vocab_size).itemsize + (4 if storing.store_dtype == "float32" else 2)
    return rows * (min(storing.top_k, vocab_size) * entry_bytes + _ROW_BYTES) + _HEADER_BYTES
