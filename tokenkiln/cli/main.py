"""The command line. Each command imports what it needs when it runs, so that the others stay quick."""

from pathlib import Path
from typing import Annotated

import typer

import tokenkiln
from tokenkiln.cli import scaffold
from tokenkiln.core.errors import KilnError, nearest, reported
from tokenkiln.core.hub import refuse_hub_kernels
from tokenkiln.core.terminal import say

app = typer.Typer(
    help="Checked masks, packed tokens, teacher logits and scores. Edit params.yaml, then run `tokenkiln repro`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _workspace() -> Path | None:
    return next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / "dvc.yaml").exists()), None)


def _root() -> Path:
    here = Path.cwd()
    if root := _workspace() or (here if (here / "data").is_dir() else None):
        return root
    raise KilnError(f"{here} is not in a workspace. Change to one, or make one with `tokenkiln init DIR`.")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"tokenkiln {tokenkiln.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Take the options that stand before a command."""


@app.command()
def init(
    directory: Path,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Bring an existing workspace to this release.")] = False,
) -> None:
    """Make a workspace with the pipeline, default settings and sample data."""

    if upgrade:
        scaffold.upgrade(directory)
    else:
        scaffold.create(directory)


@app.command()
def inspect(
    file: Annotated[str, typer.Argument(help="A file, a folder, a glob, or a data set's name on the Hub.")],
    keys: Annotated[list[str] | None, typer.Argument(help="A source's keys, such as encoding=cp1252.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A name or a path. Default: the workspace's.")] = None,
    template: Annotated[str | None, typer.Option(help="A template's name. Default: the workspace's.")] = None,
) -> None:
    """Print a file's columns, a source entry that fits them, and what would be trained. Needs no workspace."""
    from tokenkiln.cli.inspect import inspect_rows

    inspect_rows(file, _workspace(), keys or (), tokenizer, template)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def repro(context: typer.Context) -> None:
    """Run `dvc repro` in this environment, with a line for each stage and a summary. Arguments go to DVC."""
    from tokenkiln.cli.repro import reproduce

    raise typer.Exit(reproduce(_root(), context.args))


@app.command()
def status() -> None:
    """Say what `dvc repro` would run and why, and what each teacher pass would take."""
    from tokenkiln.cli.status import show_status

    show_status(_root())


@app.command()
def show(
    source: Annotated[str | None, typer.Argument(help="Default: every source.")] = None,
    row: Annotated[int | None, typer.Option(min=1, help="Only this row, counted from 1.")] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, help="Default: 2 examples, the 10 hardest, or all drops.")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Show token boundaries.")] = False,
    dropped: Annotated[bool, typer.Option("--dropped", help="List the dropped rows instead.")] = False,
    hardest: Annotated[bool, typer.Option("--hardest", help="The examples that a teacher finds least likely.")] = False,
) -> None:
    """Print examples read back from disk, with their targets marked."""
    from tokenkiln.cli.show import show_hardest, show_sources

    if hardest and (row or dropped):
        raise KilnError("--hardest chooses the examples itself, so --row and --dropped do not apply.")
    if hardest:
        show_hardest(_root(), source, limit, tokens)
    else:
        show_sources(_root(), source, row, limit, tokens, dropped)


@app.command()
def verify(
    recompute: Annotated[
        int, typer.Option(min=0, help="Also recompute this many examples of each teacher and source.")
    ] = 0,
    repair: Annotated[
        bool, typer.Option("--repair", help="First replace damaged files with good copies, here and on the remote.")
    ] = False,
) -> None:
    """Check every artifact that is present, and DVC's cache. Exits with 1 on a fault."""
    from tokenkiln.cli.verify import verify_workspace

    raise typer.Exit(0 if verify_workspace(_root(), recompute, repair) else 1)


@app.command()
def export(
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    layout: Annotated[
        str, typer.Option("--format", help="trl, parquet, megatron, olmo, axolotl, distillkit or teacher_logits.")
    ] = "trl",
    split: Annotated[str | None, typer.Option(help="train or val. Default: train, or both for parquet.")] = None,
    teacher: Annotated[str | None, typer.Option(help="For parquet and the distillation formats.")] = None,
    source: Annotated[str | None, typer.Option(help="For teacher_logits.")] = None,
    packed: Annotated[bool, typer.Option("--packed", help="For trl: packed sequences, with seq_lengths.")] = False,
    student: Annotated[str | None, typer.Option(help="Write this student instead, with any adapter merged.")] = None,
    allow_outdated: Annotated[
        bool, typer.Option("--allow-outdated", help="Write it even if its inputs or settings have changed since.")
    ] = False,
) -> None:
    """Write a data set for another trainer, or a student as a standalone model."""
    from tokenkiln.cli.export import export_rows, export_student
    from tokenkiln.training.exports.base import Selection
    from tokenkiln.training.workspace import Workspace

    if not student:
        export_rows(_root(), Selection(Workspace(_root()), split, teacher, source, packed), layout, out, allow_outdated)
    elif teacher or source or packed or layout != "trl" or split not in (None, "train"):
        raise KilnError("--student writes a model, so the options for data sets do not apply.")
    else:
        export_student(_root(), student, out, allow_outdated)


@app.command()
def clean(
    model_work: Annotated[
        bool, typer.Option("--model-work", help="Also delete samples, shards and weights that exist nowhere else.")
    ] = False,
) -> None:
    """Delete what unfinished and trial runs left behind. Artifacts, caches and a model's work stay."""
    from tokenkiln.cli.clean import clean_workspace

    clean_workspace(_root(), model_work)


@app.command()
def merge() -> None:
    """Settle git's conflicts in dvc.lock and pins.json, keeping what each side has added."""
    from tokenkiln.cli.merge import merge_records

    merge_records(_root())


@app.command()
def unpin(repos: Annotated[list[str] | None, typer.Argument(help="Hub names. Default: all.")] = None) -> None:
    """Forget pinned Hub commits, so that the next run takes the newest."""
    from tokenkiln.core.pins import Pins, repo_of

    pins = Pins(_root())
    pinned = sorted(set(map(repo_of, pins.commits)))
    for repo in repos or ():
        if repo not in pinned:
            raise KilnError(f'"{repo}" is not pinned. {nearest(repo, pinned)}')
    pins.commits = {name: commit for name, commit in pins.commits.items() if repo_of(name) not in (repos or pinned)}
    pins.save()
    say(f"unpinned: {', '.join(repos or pinned) or 'nothing'}")


def main() -> None:
    """Run the command that the command line names."""
    refuse_hub_kernels()
    with reported():
        app()
