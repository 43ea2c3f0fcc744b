"""Copies a source's rows into data/raw as JSON Lines."""

from collections import Counter
from collections.abc import Iterable

from tokenkiln.artifacts.folder import Draft, writing
from tokenkiln.artifacts.raw import RawManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import DownloadPlan
from tokenkiln.rows.json_blocks import Unusual, read_blocks
from tokenkiln.rows.reader import read_rows
from tokenkiln.util.terminal import progress, say
from tokenkiln.util.text import counted


def download(plan: DownloadPlan, site: Site) -> None:
    with writing(site, "raw", plan.source) as draft:
        try:
            counts = _copy(plan, read_blocks(plan.rows, site), draft)
        except Unusual:
            rows = read_rows(plan.rows, site, for_training=True)
            counts = _copy(plan, ((read.file, 1, read.json + b"\n") for read in rows), draft)
        draft.manifest = RawManifest(rows=counts.total(), rows_by_file=dict(counts))
    origin = next(iter(counts)) if len(counts) == 1 else f"{len(counts)} files"
    say(f"download {plan.source}: {counted(counts.total(), 'row')} from {origin} → {site.shown('raw', plan.source)}")


def _copy(plan: DownloadPlan, blocks: Iterable[tuple[str, int, bytes]], draft: Draft) -> Counter[str]:
    """Returns the number of rows from each file."""
    counts: Counter[str] = Counter()
    with (
        (draft.path / "rows.jsonl").open("wb") as out,
        progress(f"download {plan.source}", plan.rows.reading.limit, "rows") as advance,
    ):
        for file, count, lines in blocks:
            out.write(lines)
            counts[file] += count
            advance(count)
    return counts
