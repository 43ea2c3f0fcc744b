"""The `format` stage: turn one source's rows into examples with loss masks, and account for every row."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from msgspec import UNSET

from tokenkiln.chat.audit import FAILED_AUDIT
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.examples import TOO_LONG
from tokenkiln.chat.last_turn import NO_THOUGHT, THINKING_IS_OFF
from tokenkiln.chat.template import REFUSED
from tokenkiln.chat.tokenizer import FastTokenizerDiffers, Tokenizer
from tokenkiln.chat.turns import LOST_CALL, LOST_MESSAGE, LOST_REASONING, LOST_START, UNMASKABLE
from tokenkiln.core.artifact import json_lines, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.settings import select_keys
from tokenkiln.core.stage import PlanContext, Stage, for_each
from tokenkiln.core.terminal import counted, printable, progress, say, tally, warn
from tokenkiln.core.user_code import require_module, targets_hash
from tokenkiln.data.filters import FilterConfig, RowFilter
from tokenkiln.data.formats.labels import UnreadLabels, require_no_class_dropped
from tokenkiln.evaluation.judges.config import plan_judge
from tokenkiln.evaluation.judges.records import VERDICTS
from tokenkiln.preparation.checking import Checked, checked_input, estimate_check
from tokenkiln.preparation.config import (
    CheckConfig,
    FormatConfig,
    FormatPlan,
    PackConfig,
    SourceConfig,
    may_lack_answers,
)
from tokenkiln.preparation.formatter import STAND_IN
from tokenkiln.preparation.records import (
    ASKED_FOR,
    CUT_OFF,
    TRUNCATED,
    Drop,
    ExamplesManifest,
    example_writer,
    share_of_tokens,
    token_dtype,
)
from tokenkiln.preparation.verdicts import check_key
from tokenkiln.preparation.verify import verify_formatted
from tokenkiln.preparation.workers import format_file, format_on_ray, suits_ray

_NOT_MASKED = (REFUSED, UNMASKABLE, LOST_MESSAGE, FAILED_AUDIT)
_SHOWN = 3
_MOST_UNREAD = 100


def _plan(name: str, source: SourceConfig, ctx: PlanContext) -> Iterator[FormatPlan]:
    check, check_code, judge = source.check or (CheckConfig() if source.generate else None), None, None
    if check and check.judge:
        judge = plan_judge(f"sources.{name}.check", check.judge, source.fields, ctx)
        check = dataclasses.replace(check, judge=None)
    if check and check._target_:
        require_module(f"sources.{name}.check._target_", check._target_, ctx.root)
        check_code = targets_hash(ctx.root, dataclasses.asdict(check))
    plan = FormatPlan(
        source=name,
        formatting=source.formatting,
        template=ctx.section("template", TemplateConfig).with_args(source.template_args),
        format=ctx.section("format", FormatConfig),
        filters=select_keys(FilterConfig, source),
        check=check,
        check_code=check_code,
        may_lack_answers=may_lack_answers(name, source, ctx),
        checks_own_answers=bool(check and not source.generate),
        judge=judge,
        has_pairs=source.has_pairs,
    )
    yield dataclasses.replace(plan, seq_len=_limiting_seq_len(plan, ctx.section("pack", PackConfig)))


def _limiting_seq_len(plan: FormatPlan, pack: PackConfig) -> int | None:
    """Return `pack.seq_len` if it shortens the source's pieces. Otherwise changing it must not format them again."""
    is_split = plan.format.overlong == "split" and plan.formatting.reads_documents
    is_shorter = pack.seq_len < (plan.format.max_tokens or math.inf)
    return pack.seq_len if is_split and is_shorter and pack.strategy == "best_fit" else None


def format_source(plan: FormatPlan, ctx: RunContext) -> None:
    """Write a source's examples, and tell the user what was dropped, noted or left unread."""
    made = store_examples(plan, ctx, Tokenizer(ctx.input("tokenizer")))
    examples = counted(made.examples // 2, "pair") if made.has_pairs else counted(made.examples, "example")
    say(
        f"format {plan.source}: {examples} from {counted(made.rows, 'row')}, "
        f"{counted(made.tokens, 'token')}, {counted(made.targets, 'target')} → {ctx.shown('formatted', plan.source)}"
    )
    if made.is_only_prompts:
        say(
            f"format {plan.source}: no row has an answer, so only on-policy students use it. "
            f'Its targets are a stand-in, "{STAND_IN}", which is never trained.'
        )
    _tell_losses(plan.source, made)
    if made.unread:
        warn(
            f"unread in {plan.source} ({tally(made.unread)}). Name what should be read in "
            f"sources.{plan.source}.fields, and the rest in ignore_columns."
        )
    for remedy in remedies(plan, [*made.dropped, *made.notes]):
        warn(remedy)


def _tell_losses(source: str, made: ExamplesManifest) -> None:
    """Say what was left out. What the settings ask for is no part of the whole that the other losses are a share of."""
    tokens = Counter(made.dropped_tokens or {})
    unwanted = sum(tokens[reason] for reason in ASKED_FOR)
    wanted = made.tokens + tokens.total() - unwanted
    if asked_for := {reason: n for reason, n in made.dropped.items() if reason in ASKED_FOR}:
        share = f" ({share_of_tokens(unwanted, wanted + unwanted)})" if unwanted else ""
        say(f"format {source}: {tally(asked_for)}{share}")
    if asked_for := {note: n for note, n in made.notes.items() if note in ASKED_FOR}:
        say(f"format {source}: {tally(asked_for)}")
    if dropped := {reason: n for reason, n in made.dropped.items() if reason not in ASKED_FOR}:
        share = share_of_tokens(sum(tokens[reason] for reason in dropped), wanted)
        warn(f"dropped from {source} ({tally(dropped)}): {share}. See `tokenkiln show {source} --dropped`.")
    if notes := {note: n for note, n in made.notes.items() if note not in ASKED_FOR}:
        cut = f" Truncating left out {share_of_tokens(tokens[TRUNCATED], wanted)}." if TRUNCATED in notes else ""
        warn(f"kept in {source}, with a note ({tally(notes)}).{cut}")


def remedies(plan: FormatPlan, reasons: list[str]) -> Iterator[str]:
    """Yield the settings that would spare a source these drops and notes."""
    if {TOO_LONG, TRUNCATED} & {*reasons} and plan.formatting.reads_documents and plan.format.overlong == "drop":
        yield "to keep long documents, in pieces, set format.overlong: split."
    if CUT_OFF in reasons:
        yield f"if you raise sources.{plan.source}.generate.max_new_tokens, only the cut-off samples are written again."
    if LOST_CALL in reasons:
        yield f"{plan.source} has tool calls that this template cannot write. To keep those rows, set template: chatml."
    if (LOST_REASONING in reasons or LOST_START in reasons) and not plan.formatting.split_turns:
        yield f"to train all the reasoning that the model would write, remove sources.{plan.source}.split_turns."
    elif LOST_REASONING in reasons:
        yield "this template's model does not reason. To train the reasoning, set template: chatml."
    if THINKING_IS_OFF in reasons:
        yield f"to train that reasoning, set sources.{plan.source}.template_args: {{enable_thinking: true}}."
    if NO_THOUGHT in reasons:
        yield (
            "those answers do not teach a student to end the thought that its prompt opens. Give them reasoning, or "
            "start them with an empty <think></think>."
        )


def store_examples(plan: FormatPlan, ctx: RunContext, tokenizer: Tokenizer) -> ExamplesManifest:
    """Format a source's stored rows, and return the manifest of its examples."""
    with checked_input(plan, ctx) as checked:
        try:
            return _write(plan, ctx, tokenizer, checked, ctx.runtime.fast_tokenizer)
        except FastTokenizerDiffers:
            warn("fastokens and the reference tokenizer disagree on this text, so formatting starts again without it.")
            return _write(plan, ctx, tokenizer, checked, False)


def _write(plan: FormatPlan, ctx: RunContext, tokenizer: Tokenizer, checked: Checked, fast: bool) -> ExamplesManifest:
    given = checked.given
    tokenizer.check()
    dtype = token_dtype(tokenizer.vocab_size)
    dropped, notes, unread = Counter[str](), Counter[str](), Counter[str]()
    dropped_tokens, labels = Counter[str](), UnreadLabels()
    firsts: list[Drop] = []
    if suits_ray(given, ctx.runtime):
        parts = format_on_ray(given, plan, tokenizer, ctx.runtime, fast)
    else:
        parts = format_file(given, plan, tokenizer.path, ctx.runtime.workers, fast)
    with (
        closing(parts),
        write_artifact(ctx, "formatted", plan.source) as draft,
        example_writer(draft.path, dtype) as out,
        (draft.path / "dropped.jsonl").open("wb") as drops,
        progress(f"format {plan.source}", given.rows, "rows") as advance,
    ):
        for part in parts:
            out.append(part.block)
            drops.write(json_lines(part.dropped))
            notes += part.notes
            unread += part.unread
            labels.update(part.labels)
            if part.truncated_tokens:
                dropped_tokens[TRUNCATED] += part.truncated_tokens
            for drop in part.dropped:
                dropped[drop.reason] += 1
                dropped_tokens[drop.reason] += drop.tokens
                if dropped[drop.reason] <= _SHOWN:
                    firsts.append(drop)
            advance(part.n_rows)
        key = f"sources.{plan.source}"
        require_no_class_dropped(key, dropped)
        labels.require_no_verdicts(key, plan.formatting.ignore_columns, RowFilter(key, plan.filters).columns)
        _require_enough(plan, out.examples, dropped, firsts)
        draft.manifest = manifest = ExamplesManifest(
            rows=given.rows,
            examples=out.examples,
            dropped=dict(sorted(dropped.items())),
            dropped_tokens=dict(sorted(dropped_tokens.items())) or UNSET,
            notes=dict(sorted(notes.items())),
            tokens=out.tokens,
            targets=out.targets,
            dtype=dtype.name,
            tokenizer=tokenizer.fingerprint,
            unread=_most_common(unread),
            train_on=plan.formatting.train_on,
            is_only_prompts=given.is_only_prompts or UNSET,
            has_pairs=plan.has_pairs or UNSET,
        )
        checked.write(draft.path, manifest)
    return manifest


def _most_common(unread: Counter[str]) -> dict[str, int]:
    """Keep only the commonest unread names, since a file whose keys are its data could have millions."""
    ranked = sorted(unread.items(), key=lambda pair: (-pair[1], pair[0]))
    listed = dict(sorted(ranked[:_MOST_UNREAD]))
    if others := ranked[_MOST_UNREAD:]:
        listed[f"{len(others):,} other names"] = sum(count for _, count in others)
    return listed


def _require_enough(plan: FormatPlan, examples: int, dropped: Counter[str], firsts: list[Drop]) -> None:
    unmasked = sum(dropped[reason] for reason in _NOT_MASKED)
    total = examples + sum(count for reason, count in dropped.items() if reason not in ASKED_FOR)
    if not examples:
        problem = f"no row is left ({tally(dropped)})."
    elif unmasked > plan.format.max_unmaskable * total:
        firsts = [drop for drop in firsts if drop.reason in _NOT_MASKED]
        problem = (
            f"{unmasked:,} of {total:,} rows cannot be masked, which is past format.max_unmaskable "
            f"({plan.format.max_unmaskable}). Choose another template, or raise that share."
        )
    else:
        return
    rows = ""
    for drop in firsts:
        rows += f"\n  row {drop.row}: {drop.reason}"
        if drop.detail:
            rows += f": {drop.detail}"
    advice = "".join(f"\n{remedy}" for remedy in remedies(plan, list(dropped)))
    raise KilnError(f"sources.{plan.source}: {problem} The first:{printable(rows)}{advice}")


def _needs_own_process(plan: FormatPlan, ctx: RunContext) -> bool:
    """Say whether the stage could tie up the worker, with a user's check that keeps the GPU, or with Ray."""
    return bool(plan.check_code) or ctx.runtime.uses_ray


STAGE = Stage(
    name="format",
    version=2,
    folder="formatted",
    per=("source",),
    plan_type=FormatPlan,
    plans=for_each("sources", SourceConfig, _plan),
    run=format_source,
    optional_outputs=(VERDICTS,),
    model_work=(VERDICTS,),
    user_code=check_key,
    verify=verify_formatted,
    is_costly=lambda plan: bool(check_key(plan) or plan.judge),
    estimate=estimate_check,
    needs_own_process=_needs_own_process,
)
