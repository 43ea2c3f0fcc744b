"""Copies a source's rows into data/raw as JSON Lines."""

from collections import Counter

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.raw import RawManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import DownloadPlan
from tokenkiln.rows.reader import read_rows
from tokenkiln.util.terminal import progress, say
from tokenkiln.util.text import counted


def download(plan: DownloadPlan, site: Site) -> None:
    counts = Counter[str]()
    with (
        writing(site, "raw", plan.source) as draft,
        (draft.path / "rows.jsonl").open("wb") as out,
        progress(f"download {plan.source}", plan.rows.reading.limit, "rows") as advance,
    ):
        for read in read_rows(plan.rows, site, for_training=True):
            out.write(read.json + b"\n")
            counts[read.file] += 1
            advance(1)
        draft.manifest = RawManifest(rows=counts.total(), rows_by_file=dict(counts))
    origin = next(iter(counts)) if len(counts) == 1 else f"{len(counts)} files"
    say(f"download {plan.source}: {counted(counts.total(), 'row')} from {origin} → {site.shown('raw', plan.source)}")
