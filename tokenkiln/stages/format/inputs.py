"""The file whose lines a source's examples are made from."""

from dataclasses import dataclass
from pathlib import Path

from tokenkiln.artifacts.generated import ANSWERS, Generated
from tokenkiln.artifacts.raw import RawRows
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import FormatPlan
from tokenkiln.util.errors import KilnError


@dataclass(frozen=True)
class FormatInput:
    file: Path
    rows: int
    root: Path = Path()  # where a check's code lies
    max_new_tokens: int = 0


def format_input(plan: FormatPlan, site: Site) -> FormatInput:
    raw = RawRows(site.input("raw", plan.source))
    if not plan.check:
        return FormatInput(raw.file("rows.jsonl"), raw.manifest.rows)
    generated = Generated(site.input("generated", plan.source))
    if not generated.manifest.writer:
        raise KilnError(f"{generated.path} holds no answers. Run `dvc repro`.")
    return FormatInput(generated.file(ANSWERS), raw.manifest.rows, site.root, generated.manifest.max_new_tokens)
