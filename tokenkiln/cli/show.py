"""`tokenkiln show`: examples as they lie on disk."""

import sys
from itertools import groupby
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.terminal import counted, printable, say
from tokenkiln.prepare.records import Drop, Example, Examples, Packed, Removal
from tokenkiln.training.workspace import Workspace


def show_sources(
    root: Path, source: str | None, row: int | None, limit: int | None, tokens: bool, dropped: bool
) -> None:
    """Print examples of one source or of all with their targets marked or, with `dropped`, the dropped rows."""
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
        if source and row and row > examples.manifest.rows:
            raise KilnError(f"{name} has only {counted(examples.manifest.rows, 'row')}.")
        if not dropped:
            chosen = np.flatnonzero(examples.rows == row)[:limit] if row else range(min(limit or 2, len(examples)))
            for index in chosen:
                example = examples[index]
                targets = counted(example.mask.sum(), "target")
                say(f"── {name}, row {example.row}: {len(example.tokens):,} tokens, {targets}")
                text = _marked(example, tokenizer, tokens, coloured)
                if coloured:
                    console.print(text, end="\n\n")
                else:
                    print(text.plain, end="\n\n")
        if dropped or row:
            drops = [drop for drop in _drops(root, examples) if row in (None, drop.row)]
            for drop in drops[:limit]:
                detail = f" ({drop.detail})" if drop.detail else ""
                say(f"{name}, row {drop.row}: dropped: {drop.reason}{detail}")
            if dropped and not drops:
                say(f"{name}: nothing was dropped")


def _drops(root: Path, examples: Examples) -> list[Drop | Removal]:
    drops: list[Drop | Removal] = [*examples.drops()]
    if (root / "data/packed" / MANIFEST).exists():
        packed = Packed(root / "data/packed")
        if examples.tokens_hash in (source.tokens_hash for source in packed.manifest.sources):
            drops += [removal for removal in packed.removals() if removal.source == examples.path.name]
    return sorted(drops, key=lambda drop: drop.row)


def _marked(example: Example, tokenizer: Tokenizer, boundaries: bool, coloured: bool) -> Text:
    text, separator = Text(), "│" if boundaries else ""
    pieces = zip(tokenizer.token_texts(example.tokens), example.mask, strict=True)
    for target, run in groupby(pieces, key=lambda pair: pair[1]):
        words = printable(separator.join(piece for piece, _ in run))
        if not coloured:
            text.append(f"⟦{words}⟧" if target else words)
            continue
        if text:
            text.append(separator, "dim")
        text.append(words, "black on green" if target else "dim")
    return text
