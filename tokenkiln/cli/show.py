"""`tokenkiln show`: examples as they lie on disk, and what their teachers read in their place."""

import sys
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import open_if_present
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.terminal import counted, printable, say
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.preparation.records import Drop, Examples, Packed, Removal
from tokenkiln.training.workspace import Workspace

_UNTAUGHT_SHOWN = 20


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

    def show(texts: list[str], mask: np.ndarray) -> None:
        text = _marked(texts, mask, tokens, coloured)
        if coloured:
            console.print(text, end="\n\n")
        else:
            print(text.plain, end="\n\n")

    if not (coloured or dropped):
        say("Targets are between ⟦ and ⟧.\n")
    for name in names:
        examples = workspace.examples(name)
        if source and row and row > examples.manifest.rows:
            raise KilnError(f"{name} has only {counted(examples.manifest.rows, 'row')}.")
        if not dropped:
            teachers = _teachers_of(root, examples)
            chosen = np.flatnonzero(examples.rows == row) if row else range(len(examples))
            count = limit or (len(chosen) if row else 2)
            for index in chosen[: 2 * count if examples.manifest.has_pairs else count]:
                example = examples[index]
                targets = counted(example.mask.sum(), "target")
                half = (", rejected" if example.is_rejected else ", chosen") if examples.manifest.has_pairs else ""
                say(f"── {name}, row {example.row}{half}: {len(example.tokens):,} tokens, {targets}")
                show(tokenizer.token_texts(example.tokens), example.mask)
                for teacher, logits in teachers.items():
                    _show_view(teacher, logits, examples, index, tokenizer, show)
        if dropped or row:
            drops = [drop for drop in _drops(root, examples) if row in (None, drop.row)]
            for drop in drops[:limit]:
                detail = f" ({drop.detail})" if drop.detail else ""
                say(f"{name}, row {drop.row}: dropped: {drop.reason}{detail}")
            if dropped and not drops:
                say(f"{name}: nothing was dropped")


def _teachers_of(root: Path, examples: Examples) -> dict[str, TeacherLogits]:
    """Return the teachers whose distributions for these very examples are on this machine."""
    folders = sorted(root.glob(f"data/logits/*/{examples.path.name}"))
    found = {folder.parent.name: open_if_present(TeacherLogits, folder) for folder in folders}
    return {name: each for name, each in found.items() if each and each.manifest.tokens_hash == examples.tokens_hash}


def _show_view(
    teacher: str,
    logits: TeacherLogits,
    examples: Examples,
    index: int,
    tokenizer: Tokenizer,
    show: Callable[[list[str], np.ndarray], None],
) -> None:
    """Print what a teacher read for one example, if that was anything else."""
    if index >= len(logits) or (view := logits.view) is None:
        return
    counts, example = logits.counts(index), examples[index]
    for sequence in map(view.__getitem__, view.sequences_for(examples, index)):
        say(f"── as teacher {teacher} reads it: {len(sequence.tokens):,} tokens, with its own turn marked")
        show(view.token_texts(sequence.tokens), sequence.mask)
    if not counts.all():
        untaught = [repr(tokenizer.decode([token])) for token in example.tokens[example.mask == 1][counts == 0]]
        listed = " ".join(untaught[:_UNTAUGHT_SHOWN]) + " …" * (len(untaught) > _UNTAUGHT_SHOWN)
        say(f"── {len(untaught):,} of {counted(len(counts), 'target')} without a row of teacher {teacher}: {listed}\n")


def _drops(root: Path, examples: Examples) -> list[Drop | Removal]:
    drops: list[Drop | Removal] = [*examples.drops()]
    if (root / "data/packed" / MANIFEST).exists():
        packed = Packed(root / "data/packed")
        if examples.tokens_hash in (source.tokens_hash for source in packed.manifest.sources):
            drops += [removal for removal in packed.removals() if removal.source == examples.path.name]
    return sorted(drops, key=lambda drop: drop.row)


def _marked(texts: list[str], mask: np.ndarray, boundaries: bool, coloured: bool) -> Text:
    text, separator = Text(), "│" if boundaries else ""
    pieces = zip(texts, mask, strict=True)
    for target, run in groupby(pieces, key=lambda pair: pair[1]):
        words = printable(separator.join(piece for piece, _ in run))
        if not coloured:
            text.append(f"⟦{words}⟧" if target else words)
            continue
        if text:
            text.append(separator, "dim")
        text.append(words, "black on green" if target else "dim")
    return text
