"""Write the card of an exported data set, from the plans and manifests that made it.

It names what is on the Hub. It holds no local path, no system prompt and no text that only teachers get.
"""

import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import yaml

from tokenkiln.chat.config import TemplateConfig, TokenizerPlan
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core import hub
from tokenkiln.core.artifact import open_if_present
from tokenkiln.core.errors import KilnError
from tokenkiln.core.pins import Pinned
from tokenkiln.core.stage import read_plan
from tokenkiln.distill.plans import LogitsPlan
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.download import DownloadPlan
from tokenkiln.preparation.generate import GeneratePlan
from tokenkiln.preparation.records import Packed, PackedSource
from tokenkiln.training.student import save_for_transformers

Plan = TypeVar("Plan")

_UNKNOWN = "not recorded"
_COLUMNS = """\
| column | holds |
| --- | --- |
| `input_ids` | one example's tokens |
| `labels` | the same tokens where they are trained, and -100 elsewhere. They are not shifted |
| `source` | the name of its source |"""
_TEACHER_COLUMNS = """
| `teacher_ids`, `teacher_logprobs` | for each label that is not -100, a list of the teacher's likeliest tokens |

**List j describes the example's j-th trained token itself,** as predicted from the tokens before it. The values are
not renormalised, so all other tokens share `1 - sum(exp(teacher_logprobs[j]))`. A token with an empty list has no
distribution."""


def write_card(folder: Path, root: Path, teacher: str | None, sizes: dict[str, int]) -> None:
    """Write README.md and the tokenizer into an export. `sizes` has the number of examples in each split."""
    sources = [
        each for each in Packed(root / "data/packed").manifest.sources if each.train.examples or each.val.examples
    ]
    files = [{"split": name, "path": f"data/{name}-*.parquet"} for name in sizes]
    header = {"configs": [{"config_name": "default", "data_files": files}], "task_categories": ["text-generation"]}
    counts = " and ".join(f"{size:,} in `{name}`" for name, size in sizes.items())
    sections = [
        f"---\n{yaml.safe_dump(header | {'tags': ['tokenkiln']}, sort_keys=False)}---",
        f"# Tokenized training data\n\nExamples with loss masks, {counts}, made by tokenkiln {version('tokenkiln')}.",
        _COLUMNS + (_TEACHER_COLUMNS if teacher else ""),
        "## How it was made",
        "\n".join(_how_it_was_made(folder, root, teacher, sources)),
        "| source | rows from | format | answers by | training examples |\n| --- | --- | --- | --- | --- |\n"
        + "\n".join(_source_line(root, source) for source in sources),
        "The licences of all these may apply to this data.",
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _how_it_was_made(folder: Path, root: Path, teacher: str | None, sources: list[PackedSource]) -> list[str]:
    plan, formatting = _plan(root, "tokenizer", "", TokenizerPlan), _plan(root, "format", sources[0].name, FormatPlan)
    named = plan and (plan.options.tiktoken or ("characters" if plan.options.char else _described(plan.origin)))
    is_own = plan and formatting and not (formatting.template.jinja or plan.chat_template)
    template = "the tokenizer's own chat template" if is_own else "one of the workspace's" if formatting else _UNKNOWN
    lines = [f"- Tokenizer: {named or _UNKNOWN}.", f"- Template: {template}."]
    tokenizer = open_if_present(Tokenizer, root / "data/tokenizer")
    if formatting and tokenizer and "tokenizer.json" in tokenizer.manifest.files:
        (folder / "tokenizer").mkdir()
        used = TemplateConfig(jinja=formatting.template.jinja, add_bos=formatting.template.add_bos)
        save_for_transformers(tokenizer, folder / "tokenizer", used)
        lines[-1] += " Both are in `tokenizer/`, for `AutoTokenizer`."
    if teacher:
        plans = (_plan(root, "logits", f"{teacher}-{source.name}", LogitsPlan) for source in sources)
        scoring = next((plan.scoring for plan in plans if plan and plan.scoring), None)
        stored = scoring and f"its top {scoring.storing.top_k} at temperature {scoring.storing.temperature:g}"
        lines.append(
            f"- Teacher: {_described(scoring.model.origin)}; {stored}." if scoring else f"- Teacher: {_UNKNOWN}."
        )
    return lines


def _source_line(root: Path, source: PackedSource) -> str:
    rows, formatting = (
        _plan(root, "download", source.name, DownloadPlan),
        _plan(root, "format", source.name, FormatPlan),
    )
    written = _plan(root, "generate", source.name, GeneratePlan)
    origin = rows and ("synthetic puzzles" if rows.rows.reading.synthetic else _described(rows.rows.origin, "dataset"))
    writer = written and "the rows"
    if written and written.writer:
        model = written.writer.model
        is_hosted = model.serving and model.serving.served_as and not (model.origin.repo or model.origin.files)
        writer = _as_name(model.serving.served_as) if model.serving and is_hosted else _described(model.origin)
    cells = [source.name, origin, formatting and formatting.formatting.format, writer, f"{source.train.examples:,}"]
    return f"| {' | '.join(str(cell or _UNKNOWN) for cell in cells)} |"


def _plan(root: Path, stage: str, name: str, kind: type[Plan]) -> Plan | None:
    with suppress(KilnError):  # it has not been pulled
        return read_plan(root, stage, name, kind)
    return None


def _described(origin: Pinned, kind: str = "model") -> str:
    if not origin.repo:
        return "local files"
    licence = hub.licence_of(origin.repo, origin.commit, kind)
    return f"`{origin.repo}` at `{origin.commit}`, licence {_as_name(licence) if licence else _UNKNOWN}"


def _as_name(text: object) -> str:
    return "`" + re.sub(r"[^\w./:@, -]", "", str(text)) + "`"
