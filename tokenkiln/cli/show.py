"""`tokenkiln show`: examples as they lie on disk, and what their teachers read in their place."""

from itertools import islice
from pathlib import Path

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import open_if_present
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.terminal import counted, say
from tokenkiln.distill.hardest import hardest_first
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.preparation.display import ExamplePrinter
from tokenkiln.preparation.records import Drop, Examples, Packed, Removal
from tokenkiln.training.workspace import Workspace

_UNTAUGHT_SHOWN, _HARDEST_SHOWN = 20, 10


def _source_names(root: Path, source: str | None) -> list[str]:
    names = [source] if source else sorted(path.parent.name for path in root.glob(f"data/formatted/*/{MANIFEST}"))
    if not names:
        raise KilnError("nothing has been formatted yet. Run `dvc repro`, or `dvc pull`.")
    return names


def _printer(tokens: bool) -> ExamplePrinter:
    if not (show := ExamplePrinter(tokens)).is_coloured:
        say("Targets are between ⟦ and ⟧.\n")
    return show


def show_hardest(root: Path, source: str | None, limit: int | None, tokens: bool) -> None:
    """Print for each teacher the examples with its highest mean loss, of one source or of all."""
    workspace, by_teacher = Workspace(root, verify=False), dict[str, dict[str, TeacherLogits]]()
    sources = {name: workspace.examples(name) for name in _source_names(root, source)}
    for name, examples in sources.items():
        for teacher, logits in _teachers_of(root, examples).items():
            by_teacher.setdefault(teacher, {})[name] = logits
    if not by_teacher:
        raise KilnError(
            "no teacher has scored these examples. Add one whose `sources` cover them, and run `dvc repro`."
        )
    tokenizer, show = Tokenizer(root / "data/tokenizer"), _printer(tokens)
    for teacher, covered in sorted(by_teacher.items()):
        for loss, name, index in islice(hardest_first(covered, sources), limit or _HARDEST_SHOWN):
            example = sources[name][index]
            targets = counted(example.mask.sum(), "target")
            say(f"── {name}, row {example.row}: {teacher}'s loss is {loss:.2f} on {targets}")
            show(tokenizer.token_texts(example.tokens), example.mask)


def show_sources(
    root: Path, source: str | None, row: int | None, limit: int | None, tokens: bool, dropped: bool
) -> None:
    """Print examples of one source or of all with their targets marked or, with `dropped`, the dropped rows."""
    names = _source_names(root, source)
    # Checksums would take a pass over all tokens to show a few.
    workspace, tokenizer = Workspace(root, verify=False), Tokenizer(root / "data/tokenizer")
    show = ExamplePrinter() if dropped else _printer(tokens)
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
                half = f", {example.half}" if examples.manifest.has_pairs else ""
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
    show: ExamplePrinter,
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
