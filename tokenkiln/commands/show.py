"""`tokenkiln show`: examples as they lie on disk."""

import sys
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from tokenkiln.artifacts.examples import Example, Examples
from tokenkiln.artifacts.folder import MANIFEST
from tokenkiln.artifacts.packed import Packed
from tokenkiln.loading.workspace import Workspace
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import printable, say


def show_sources(
    root: Path, source: str | None, row: int | None, limit: int | None, tokens: bool, dropped: bool
) -> None:
    names = [source] if source else sorted(path.parent.name for path in root.glob(f"data/formatted/*/{MANIFEST}"))
    if not names:
        raise KilnError("nothing has been formatted yet. Run `dvc repro`, or `dvc pull`.")
    # Checksums would take a pass over all tokens to show a few.
    workspace, tokenizer = Workspace(root, verify=False), Tokenizer(root / "data/tokenizer")
    console = Console(soft_wrap=True, highlight=False)
    coloured = sys.stdout.isatty() and not console.no_color
    if not (coloured or dropped):
        say("Targets are between ⟦ and ⟧.\n")
    for name in names:
        examples = workspace.examples(name)
        if source and row and row > examples.manifest["rows"]:
            raise KilnError(f"{name} has only {examples.manifest['rows']:,} rows.")
        if not dropped:
            chosen = np.flatnonzero(examples.rows == row)[:limit] if row else range(min(limit or 2, len(examples)))
            for example in map(examples.__getitem__, chosen):
                say(f"── {name}, row {example.row}: {len(example.tokens):,} tokens, {example.mask.sum():,} targets")
                text = _marked(example, tokenizer, tokens, coloured)
                console.print(text, end="\n\n") if coloured else print(text.plain, end="\n\n")
        if dropped or row:
            drops = [drop for drop in _drops(root, examples) if row in (None, drop["row"])]
            for drop in islice(drops, limit):
                say(
                    f"{name}, row {drop['row']}: dropped: {drop['reason']}"
                    + f" ({drop['detail']})" * bool(drop["detail"])
                )
            if dropped and not drops:
                say(f"{name}: nothing was dropped")


def _drops(root: Path, examples: Examples) -> list[dict]:
    drops = list(examples.records("dropped.jsonl"))
    if (root / "data/packed" / MANIFEST).exists():
        packed = Packed(root / "data/packed")
        if examples.tokens_hash in (source["tokens_hash"] for source in packed.manifest["sources"]):
            drops += [drop for drop in packed.records("removed.jsonl") if drop["source"] == examples.path.name]
    return sorted(drops, key=lambda drop: drop["row"])


def _marked(example: Example, tokenizer: Tokenizer, boundaries: bool, coloured: bool) -> Text:
    text = Text()
    for target, run in groupby(
        zip(tokenizer.token_texts(example.tokens), example.mask, strict=True), key=lambda pair: pair[1]
    ):
        words = printable(("│" if boundaries else "").join(piece for piece, _ in run))
        if coloured:
            text.append("│" * (boundaries and bool(text)), "dim").append(words, "black on green" if target else "dim")
        else:
            text.append(f"⟦{words}⟧" if target else words)
    return text
