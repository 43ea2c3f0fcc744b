"""The lines that a source's examples are made from: its rows or, if a model writes its answers, the rows with those."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tokenkiln.chat.messages import Chat, as_question
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import parse
from tokenkiln.data.formats.converter import Converter
from tokenkiln.models.config import TokenLimit
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.records import RawRows
from tokenkiln.preparation.samples import Generated


@dataclass(frozen=True)
class FormatInput:
    """The file whose lines a source's examples are made from, with one line for each row."""

    file: Path
    rows: int
    limit: TokenLimit | None = None  # on a generated sample's tokens
    rejected: frozenset[str] = frozenset()  # the keys of the answers that the source's `check` function rejected
    scores: dict[str, float | None] | None = None  # its judge's, by their questions' keys
    is_only_prompts: bool = False


@contextmanager
def format_input(plan: FormatPlan, ctx: RunContext) -> Iterator[FormatInput]:
    """Yield a source's raw rows or, if a model writes its answers, a temporary file with all of those."""
    raw = RawRows(ctx.input("raw", plan.source))
    if not plan.is_generated:
        is_only_prompts = plan.may_lack_answers and not _has_answers(plan, raw.file("rows.jsonl"))
        yield FormatInput(raw.file("rows.jsonl"), raw.manifest.rows, is_only_prompts=is_only_prompts)
        return
    generated = Generated(ctx.input("generated", plan.source))
    if not generated.manifest.writer:
        raise KilnError(f"{generated.path} holds no answers. Run `dvc repro`.")
    (ctx.work / "drafts").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ctx.work / "drafts") as folder:
        with (joined := Path(folder) / "answers.jsonl").open("wb") as file:
            file.writelines(generated.row_lines())
        yield FormatInput(joined, raw.manifest.rows, generated.manifest.limit)


def _has_answers(plan: FormatPlan, file: Path) -> bool:
    """Say whether any row of a file ends with an answer."""
    convert = Converter(plan.formatting, answer_optional=True)
    with file.open("rb") as lines:
        for line in lines:
            with suppress(KilnError, DroppedRow):  # formatting reports those
                if any(isinstance(chat, Chat) and as_question(chat, None)[1] for chat in convert(parse(line))[0]):
                    return True
    return False
