"""Run `download` and `format` on one source in a temporary folder, for `tokenkiln.prepare` and `tokenkiln inspect`.

It imports neither DVC nor torch, and leaves nothing behind but the tokenizer in the user's cache.
"""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenkiln.chat.config import DEFAULT_TOKENIZER, TokenizerPlan
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer, tokenizer_from_object
from tokenkiln.chat.tokenizer_stage import STAGE as TOKENIZER
from tokenkiln.core.context import RunContext, RuntimeConfig
from tokenkiln.core.errors import KilnError, Mistakes
from tokenkiln.core.pins import Pins
from tokenkiln.core.scripts import shipped_folder
from tokenkiln.core.settings import Options
from tokenkiln.core.stage import PlanContext
from tokenkiln.core.terminal import tally, warn
from tokenkiln.data.config import ReadingConfig
from tokenkiln.data.files import file_type, is_archive
from tokenkiln.pipeline.folders import Outputs
from tokenkiln.pipeline.params import compose_params, validate_entries
from tokenkiln.preparation import download, format
from tokenkiln.preparation.config import FormatConfig, MixConfig
from tokenkiln.preparation.prepared import Prepared
from tokenkiln.preparation.records import ASKED_FOR, Examples

_NAME = "rows"  # of the source, in `prepare`
_NEED_A_WORKSPACE = ("generate", "check", *(part.name for part in dataclasses.fields(MixConfig)))


class Standalone:
    """A formatter of sources that are in no pipeline. `settings` are params.yaml's tokenizer, template and format.

    Paths start at `root`, whose conf/ and pins are used if it is a workspace. `loaded` is a tokenizer object.
    """

    def __init__(self, root: Path, settings: Options, loaded: Any = None) -> None:
        self._root, self._settings = root, settings
        self._conf = root / "conf" if (root / "dvc.yaml").exists() else shipped_folder() / "conf"
        with self.planning(None, {}, hashes_files=True) as planning:
            plan: TokenizerPlan = next(iter(TOKENIZER.plans(planning)))
            planning.mistakes.raise_any()
            if loaded is None:
                self.tokenizer = resolve_tokenizer(plan, planning.run_context, without_torch=True)
            else:
                self.tokenizer = tokenizer_from_object(loaded, plan, planning.run_context)

    @contextmanager
    def planning(self, name: str | None, source: Options, hashes_files: bool = False) -> Iterator[PlanContext]:
        """Check the settings with this source, and yield a context whose outputs go to a temporary folder."""
        mistakes = Mistakes()
        params = compose_params(self._conf, self._settings | {"sources": {name: source} if name else {}}, mistakes)
        validate_entries(params, mistakes)
        mistakes.raise_any()
        pins = Pins(self._root, usual=[DEFAULT_TOKENIZER]) if hashes_files else Pins(self._root, lambda _: "")
        with tempfile.TemporaryDirectory() as folder:
            # One process, since a script without a main guard cannot start others.
            ctx = RunContext(Path(folder), RuntimeConfig(workers=1), pins.locations)
            yield PlanContext(params, pins, mistakes, ctx, Outputs(self._root).holds)

    def format(self, name: str, source: Options) -> tuple[Prepared, list[str]]:
        """Return a source's examples, and advice on what they have lost."""
        with self.planning(name, source) as planning:
            ctx, rows, plans = planning.run_context, [*download.STAGE.plans(planning)], [*format.STAGE.plans(planning)]
            planning.mistakes.raise_any()
            download.store_rows(rows[0], ctx)
            made = format.store_examples(plans[0], ctx, self.tokenizer)
            examples = Prepared(Examples(ctx.output("formatted", name), verify=False), self.tokenizer)
            return examples, list(format.remedies(plans[0], [*made.dropped, *made.notes]))


def origin_of(place: str | os.PathLike[str]) -> Options:
    """Return `path` for a file, a folder or a glob, and `repo` for what can only be a name on the Hub."""
    text, path = os.fspath(place), Path(place).expanduser()
    is_a_name = isinstance(place, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)
    is_local = path.parent.is_dir() or file_type(text, ReadingConfig()) or is_archive(text)
    return {"repo": text} if is_a_name and not is_local else {"path": text}


def tokenizer_keys(name: str | os.PathLike[str]) -> Options:
    """Return the keys for a tokenizer that is named by its folder, its file, or its name on the Hub."""
    is_local = not isinstance(name, str) or Path(name).expanduser().exists() or name.startswith((".", "/", "~"))
    return {"path" if is_local else "repo": os.fspath(name)}


def prepare(rows: Any, *, tokenizer: Any, format: str, template: Any = None, **keys: Any) -> Prepared:
    """Turn rows into examples with loss masks, as the `format` stage does, with no workspace.

    `rows` is a list, a `datasets.Dataset`, a DataFrame, a path, or a data set's name on the Hub. `tokenizer` is a name,
    a path, an object, or the keys of params.yaml's. `keys` are a source's, and `max_tokens` and `overlong`.
    """
    if unusable := [name for name in _NEED_A_WORKSPACE if name in keys]:
        raise KilnError(f"{unusable[0]}: applies only in a workspace. Make one with `tokenkiln init DIR`.")
    if tokenizer is None:
        raise KilnError("tokenizer: give a name, a path or an object.")
    limits = {part.name: keys.pop(part.name) for part in dataclasses.fields(FormatConfig) if part.name in keys}
    settings: Options = {"format": limits} | ({"template": template} if template else {})
    is_object = not isinstance(tokenizer, str | os.PathLike | Mapping)
    with tempfile.TemporaryDirectory() as folder, _in_arguments_words():
        if is_object:  # the settings must name a tokenizer, and this one is never read
            (unused := Path(folder) / "tokenizer.json").touch()
            settings["tokenizer"] = tokenizer_keys(unused)
        else:
            settings["tokenizer"] = dict(tokenizer) if isinstance(tokenizer, Mapping) else tokenizer_keys(tokenizer)
        origin = origin_of(rows) if isinstance(rows, str | os.PathLike) else _saved(rows, Path(folder))
        standalone = Standalone(Path.cwd(), settings, tokenizer if is_object else None)
        examples, remedies = standalone.format(_NAME, origin | keys | {"format": format})
    if lost := {reason: n for reason, n in examples.manifest.dropped.items() if reason not in ASKED_FOR}:
        warn(f"dropped ({tally(lost)}). The result's `dropped` has each one.")
    if notes := {note: n for note, n in examples.notes.items() if note not in ASKED_FOR}:
        warn(f"kept, with a note ({tally(notes)}).")
    if examples.unread:
        warn(f"unread ({tally(examples.unread)}). Name what should be read in fields, and the rest in ignore_columns.")
    for remedy in remedies:
        warn(_as_arguments(remedy))
    return examples


def _as_arguments(message: str) -> str:
    """Word a message about params.yaml for the arguments of `prepare`."""
    message = re.sub(rf"sources\.{_NAME}(\.|: )|\bformat\.(?=\w)| in {_NAME}\.jsonl(?=\.$)", "", message)
    return message.replace(f"{_NAME}.jsonl line", "row")


@contextmanager
def _in_arguments_words() -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        raise KilnError(_as_arguments(str(error))) from None


def _saved(rows: Any, folder: Path) -> Options:
    """Write rows that are in memory as JSON Lines, and return their origin."""
    with (path := folder / f"{_NAME}.jsonl").open("w", encoding="utf-8") as file:
        for row in _each_row(rows):
            own = {"text": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
            file.write(json.dumps(_plain(own), default=str) + "\n")
    return {"path": str(path)}


def _each_row(rows: Any) -> Iterable[Any]:
    if isinstance(rows, Mapping):
        raise KilnError(
            f"rows: this is a mapping, with {', '.join(map(str, rows))}. Give one split, or a list of rows."
        )
    if hasattr(rows, "with_format"):  # a Dataset, which may be set to give tensors or only some columns
        return rows.with_format(None)
    if hasattr(rows, "isna"):  # pandas
        # It holds whole numbers as floats if one is missing, and 3 would be trained as 3.0.
        rows = rows.apply(lambda column: column.convert_dtypes() if column.hasnans else column)
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # polars and pyarrow
        if hasattr(rows, method):
            return getattr(rows, method)()
    if not isinstance(rows, Iterable):
        raise KilnError(f"rows: give a list, a Dataset, a DataFrame or a path, and not {type(rows).__name__}.")
    return rows


def _plain(value: Any) -> Any:
    """Turn numpy's arrays and numbers into JSON's, and its NaN for a missing cell into null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return None if isinstance(value, float) and value != value else value
