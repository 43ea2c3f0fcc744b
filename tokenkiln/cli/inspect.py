"""`tokenkiln inspect`: say how a file's first rows can be read, and what the `format` stage would make of them."""

import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from tokenkiln.cli.first_rows import FirstRows, first_rows
from tokenkiln.core.errors import KilnError
from tokenkiln.core.settings import Options
from tokenkiln.core.terminal import counted, muted, one_line, say, shortened, tally
from tokenkiln.data.files import uncompressed
from tokenkiln.data.guessing import Column, describe_columns, guess_readings, why_nothing_fits
from tokenkiln.pipeline.params import apply_overrides, read_params
from tokenkiln.pipeline.standalone import Standalone, origin_of, tokenizer_keys
from tokenkiln.preparation.display import ExamplePrinter
from tokenkiln.preparation.prepared import Prepared, PreparedExample

_PROMPT_SHOWN, _ANSWER_SHOWN, _DROPS_SHOWN = 200, 150, 3
_FROM_THE_WORKSPACE = ("tokenizer", "template", "template_args", "format", "pack")


def inspect_rows(
    place: str, workspace: Path | None, keys: Sequence[str], tokenizer: str | None, template: str | None
) -> None:
    """Print the columns of a file, a folder or a Hub data set, and each source entry that fits, with its result."""
    root, own = workspace or Path.cwd(), read_params(workspace / "params.yaml") if workspace else {}
    settings = {name: own[name] for name in _FROM_THE_WORKSPACE if name in own}
    if tokenizer:
        named = tokenizer_keys(tokenizer)
        settings["tokenizer"] = {"path": str(Path(tokenizer).expanduser().absolute())} if "path" in named else named
    settings |= {"template": template} if template else {}
    given = _origin(place, workspace) | _parsed(keys)
    name, standalone = _source_name(place), Standalone(root, settings)
    try:
        sample = first_rows(standalone, name, given)
    except KilnError as error:
        names_a_key = re.search(rf"sources\.{name}\.(?!path|repo)", str(error))
        hint = "\nGive inspect such a key after the file, as KEY=VALUE." if names_a_key else ""
        raise KilnError(f"{error}{hint}") from None
    columns = describe_columns(sample.rows)
    files = f" of {len(sample.files):,} files" if len(sample.files) > 1 else ""
    say(f"{one_line(place)}: {'' if sample.is_whole else 'the first '}{counted(len(sample.rows), 'row')}{files}\n")
    _print_columns(columns, len(sample.rows))
    if not given.keys() & {"format", "fields"} and (reason := why_nothing_fits(columns)):
        raise KilnError(f"{reason}\nTo choose a reading yourself, add format=… and fields.NAME=COLUMN.")
    readings = [{}] if "format" in given else guess_readings(columns) or [{"format": "text"}]
    results = [_tried(standalone, name, sample, reading) for reading in readings]
    if not (fitting := [(entry, made) for entry, made in results if not isinstance(made, KilnError)]):
        say(f"The nearest entry is this one, but it does not work yet.\n\n{_as_yaml(name, results[0][0])}")
        raise KilnError(str(results[0][1]))
    for number, (entry, (examples, remedies)) in enumerate(fitting, 1):
        heading = f"reading {number} of {len(fitting)}: " if len(fitting) > 1 else ""
        say(f"── {heading}format {entry['format']}. Paste this into params.yaml:\n\n{_as_yaml(name, entry)}")
        _print_result(examples, remedies)
    if "format" not in given:
        say("This is a guess, so read the example. To try another, add format=… or fields.NAME=COLUMN.")


def _origin(place: str, workspace: Path | None) -> Options:
    """Return the origin as a workspace needs it: a path from its folder if the file lies there, or else a whole one."""
    if "repo" in (origin := origin_of(place)):
        return origin
    path = Path(os.path.abspath(Path(place).expanduser()))
    with suppress(ValueError):
        path = path.relative_to(workspace) if workspace else path
    return {"path": str(path)}


def _parsed(keys: Sequence[str]) -> Options:
    parsed: Options = {}
    for key in keys:
        if "=" not in key:
            raise KilnError(f'inspect takes one file or folder, or a glob in quotes. "{key}" is no KEY=VALUE either.')
    apply_overrides(parsed, keys)
    return parsed


def _source_name(place: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", uncompressed(Path(place).name).stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"rows_{name}".strip("_")


def _tried(
    standalone: Standalone, name: str, sample: FirstRows, reading: Options
) -> tuple[Options, tuple[Prepared, list[str]] | KilnError]:
    """Return a source's entry, and what formatting the sample's rows with it gives."""
    entry = sample.keys | reading | sample.keys  # the user's keys come first, and win
    if fields := reading.get("fields", {}) | sample.keys.get("fields", {}):
        entry["fields"] = fields
    try:
        with muted():  # what reading the file warns of has been printed once
            return entry, standalone.format(name, entry | {"limit": len(sample.rows)})
    except KilnError as error:
        return entry, error


def _as_yaml(name: str, entry: Options) -> str:
    yaml, text, lines = YAML(), io.StringIO(), CommentedMap(entry)
    yaml.default_flow_style, yaml.width = None, 10_000  # an inner list or mapping stays on one line
    yaml.version = (1, 1)  # so that `no` gets quotes, and is text to any reader of YAML
    lines.fa.set_block_style()
    yaml.dump({"sources": {name: lines}}, text)
    return text.getvalue().partition("---\n")[2]


def _print_columns(columns: list[Column], rows: int) -> None:
    names = [one_line(column.name)[:40] for column in columns]
    for name, column in zip(names, columns, strict=True):
        first = one_line(shortened(str(column.values[0]), 60)) if column.values else ""
        empty = f" (empty in {rows - len(column.values):,})" if 0 < len(column.values) < rows else ""
        say(f"  {name:<{max(map(len, names))}}  {column.kind:<6}  {first}{empty}")
    say("")


def _print_result(examples: Prepared, remedies: list[str]) -> None:
    lengths, made = [len(example.tokens) for example in examples], examples.manifest
    say(
        f"{counted(len(examples), 'example')}, in tokens: shortest {min(lengths):,}, median {np.median(lengths):,.0f}, "
        f"longest {max(lengths):,}. {made.targets / made.tokens:.0%} of the tokens are targets."
    )
    say(f"dropped: {tally(made.dropped) or 'nothing'}")
    for drop in examples.dropped[:_DROPS_SHOWN]:
        say(f"  row {drop.row}: {drop.reason}{f' ({one_line(drop.detail)})' if drop.detail else ''}")
    say(f"unread: {one_line(tally(examples.unread)) or 'nothing'}")
    for line in [*([f"kept, with a note: {tally(examples.notes)}"] if examples.notes else []), *remedies]:
        say(line)
    show = ExamplePrinter()
    for example in examples[: 2 if made.has_pairs else 1]:
        half = f", {example.half}" if made.has_pairs else ""
        say(f"\nRow {example.row}{half}, with its targets {'in green' if show.is_coloured else 'between ⟦ and ⟧'}:")
        show(*_around_first_target(example))


def _around_first_target(example: PreparedExample) -> tuple[list[str], np.ndarray]:
    first = int(example.mask.argmax())
    shown = slice(max(0, first - _PROMPT_SHOWN), first + _ANSWER_SHOWN)
    texts = example.token_texts[shown]
    texts[0] = f"[…] {texts[0]}" if shown.start else texts[0]
    texts[-1] += " […]" if shown.stop < len(example.tokens) else ""
    return texts, example.mask[shown]
