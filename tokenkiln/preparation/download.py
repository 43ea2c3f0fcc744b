"""The `download` stage: copy a source's rows into data/raw as JSON Lines."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.stage import PlanContext, Stage, for_each
from tokenkiln.core.terminal import counted, progress, say
from tokenkiln.data.config import RowsPlan
from tokenkiln.data.files import plan_rows
from tokenkiln.data.filters import RowFilter
from tokenkiln.data.formats import FORMATS
from tokenkiln.data.formats.converter import teachers_system_prompt
from tokenkiln.data.reader import read_rows
from tokenkiln.preparation.config import SourceConfig, may_lack_answers
from tokenkiln.preparation.records import RawManifest


@dataclass(frozen=True)
class DownloadPlan:
    """The plan of the `download` stage for one source."""

    source: str
    rows: RowsPlan


def _plan(name: str, source: SourceConfig, ctx: PlanContext) -> Iterator[DownloadPlan]:
    key, needs_no_answer = f"sources.{name}", bool(source.generate) and not (source.check and source.check.needs_gold)
    needs_no_answer |= may_lack_answers(name, source, ctx)
    columns = FORMATS[source.formatting.format].required_columns(source.fields, answer_optional=needs_no_answer)
    rows, row_filter = plan_rows(key, source, columns, source.fields, ctx), RowFilter(key, source)
    rows = dataclasses.replace(rows, in_where=row_filter.columns, keys_in_where=row_filter.keys)
    if template := teachers_system_prompt(f"{key}.teacher_only.system", source):
        rows = dataclasses.replace(rows, in_teacher_only=list(template.columns.values()))
    yield DownloadPlan(name, rows)


def download(plan: DownloadPlan, ctx: RunContext) -> None:
    """Store a source's rows, and say how many there are."""
    counts = store_rows(plan, ctx)
    origin = next(iter(counts)) if len(counts) == 1 else f"{len(counts)} files"
    say(f"download {plan.source}: {counted(counts.total(), 'row')} from {origin} → {ctx.shown('raw', plan.source)}")


def store_rows(plan: DownloadPlan, ctx: RunContext) -> Counter[str]:
    """Read every row of a source, and store each as one line. Return how many each file has."""
    counts = Counter[str]()
    with (
        write_artifact(ctx, "raw", plan.source) as draft,
        (draft.path / "rows.jsonl").open("wb") as out,
        progress(f"download {plan.source}", plan.rows.reading.limit, "rows") as advance,
    ):
        for read in read_rows(plan.rows, ctx, for_training=True):
            out.write(read.json + b"\n")
            counts[read.file] += 1
            advance(1)
        draft.manifest = RawManifest(rows=counts.total(), rows_by_file=dict(counts))
    return counts


STAGE = Stage(
    name="download",
    version=2,
    folder="raw",
    per=("source",),
    plan_type=DownloadPlan,
    plans=for_each("sources", SourceConfig, _plan),
    run=download,
    is_costly=lambda plan: bool(plan.rows.origin.repo),
)
