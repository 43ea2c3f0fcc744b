"""Decide what a teacher reads of a source: the student's examples as they are, or a view of its own."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.chat.codec import ChatCodec
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.core.artifact import draft_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.terminal import progress
from tokenkiln.distill.plans import LogitsPlan, TeacherPlan
from tokenkiln.distill.rendering import Rendered, ViewRenderer
from tokenkiln.distill.sharding import covered
from tokenkiln.distill.shards import TeacherManifest
from tokenkiln.distill.view import LINKS, TeacherView, copy_pieces, has_row
from tokenkiln.distill.vocabularies import Spelling, VocabularyPair
from tokenkiln.models.generation import own_end_ids
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.records import Block, Examples, example_writer, token_dtype

Render = Callable[[ViewRenderer, RunContext], Iterable[Rendered]]


@dataclass(frozen=True)
class Viewing:
    """What a teacher is to score, and how its distributions then become the student's."""

    sequences: Examples  # the student's examples, or a `TeacherView`
    tokenizer: Tokenizer  # of the sequences
    plan: TeacherPlan  # with the settings that the teacher's own distributions are stored with
    pair: VocabularyPair | None = None  # None: they are the student's already
    in_students_ids: bool = True  # so the teacher must be checked to know those
    same_under: str | None = None  # a hash of the settings, if they alone show that nothing is rendered or projected

    @property
    def vocab_size(self) -> int:
        """Return how many ids the teacher chooses from."""
        return self.tokenizer.vocab_size_for(self.sequences.tokens)


@contextmanager
def teachers_view(
    plan: LogitsPlan, ctx: RunContext, examples: Examples, render: Render | None = None
) -> Iterator[Viewing]:
    """Yield what the plan's teacher reads of these examples. A view of its own lies in a temporary folder.

    `render` writes that view, for examples that were not formatted from the source's rows.
    """
    assert plan.scoring
    scoring, formatting, student = plan.scoring, plan.formatting, Tokenizer(ctx.input("tokenizer"), fast=False)
    if not formatting:
        yield Viewing(examples, student, scoring)
        return
    as_it_is, settings = Viewing(examples, student, scoring), _hash_of_settings(scoring, formatting, student)
    try:
        pair, template = _pair_for(scoring, formatting, ctx)
    except KilnError:  # a teammate who lacks the teacher's files can still reuse what it has stored
        earlier = cached_results(ctx, ("logits", plan.teacher, plan.source), TeacherManifest)
        if not any(result.manifest.same_under == settings for result in earlier):
            raise
        yield replace(as_it_is, same_under=settings)
        return
    if formatting.makes_chats and not pair.changes_no_id(as_it_is.vocab_size):
        as_it_is = replace(as_it_is, pair=pair)
    if _must_read_the_same(pair, formatting, template):
        yield as_it_is if as_it_is.pair else replace(as_it_is, same_under=settings)
        return
    (ctx.work / "drafts").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ctx.work / "drafts") as scratch:
        folder, count = Path(scratch) / "view", covered(examples, scoring)
        with progress(f"logits {plan.teacher}-{plan.source}: rendering", count, "examples") as advance:
            renderer = ViewRenderer(pair, formatting, template)
            rendered = render(renderer, ctx) if render else renderer.render(examples, count, ctx)
            is_the_same = _write_view(folder, pair.teacher.tokenizer, rendered, advance)
        if is_the_same and student.has_same_ids(pair.teacher.tokenizer):
            yield as_it_is
            return
        if not pair.shares_ids:  # `min_prob` then applies to the student's distributions, which add these entries up
            scoring = replace(scoring, storing=replace(scoring.storing, min_prob=0.0))
        yield Viewing(TeacherView(folder), pair.teacher.tokenizer, scoring, pair, not scoring.has_own_view)


def _hash_of_settings(scoring: TeacherPlan, plan: FormatPlan, student: Tokenizer) -> str:
    files = scoring.tokenizer and [scoring.tokenizer.origin.commit, scoring.tokenizer.origin.files]
    source = [asdict(plan.template), plan.makes_chats, plan.formatting.reasoning_as, plan.formatting.has_teacher_only]
    return digest([files, scoring.template_args, student.manifest.checksum, source])[:32]


def _pair_for(scoring: TeacherPlan, plan: FormatPlan, ctx: RunContext) -> tuple[VocabularyPair, TemplateConfig]:
    """Return the student's and the teacher's vocabularies for one source, and the template that the teacher reads."""
    student = teacher = Tokenizer(ctx.input("tokenizer"), fast=False)
    if scoring.has_own_view:
        teacher = Tokenizer(resolve_tokenizer(scoring.tokenizer, ctx).path, fast=False)
    codecs: list[ChatCodec | None] = [None, None]
    template = plan.template
    if plan.makes_chats:
        template = _teachers_template(scoring, plan, student, teacher)
        codecs = [ChatCodec(student, plan.template), ChatCodec(teacher, template)]
    ends = own_end_ids(scoring.model, scoring.tokenizer, ctx) if scoring.has_own_view else []
    pair = VocabularyPair(Spelling(student, codecs[0]), Spelling(teacher, codecs[1]), ends, scoring.has_own_view)
    if not pair.shares_ids:
        _require_projectable(scoring, pair)
    return pair, template


def _teachers_template(
    scoring: TeacherPlan, plan: FormatPlan, student: Tokenizer, teacher: Tokenizer
) -> TemplateConfig:
    if not scoring.has_own_view:
        return plan.template
    if "default" in teacher.spec.chat_templates:
        return TemplateConfig(args=scoring.template_args, date=plan.template.date)
    if scoring.template_args:
        raise KilnError(f"{scoring.model.origin.key}.template_args: the teacher has no chat template. Remove the key.")
    return replace(plan.template, jinja=plan.template.jinja or student.spec.chat_templates["default"], add_bos=True)


def _require_projectable(scoring: TeacherPlan, pair: VocabularyPair) -> None:
    key = scoring.model.origin.key
    for whose, spelling in (("its", pair.teacher), ("the data's", pair.student)):
        if not spelling.tokenizer.spec.pieces_are_exact:
            raise KilnError(
                f"{key}: its tokenizer is not the data's, and {whose} tokens do not spell a text byte for byte, as "
                "with WordPiece. Use a teacher with the data's tokenizer, or let it write answers with generate."
            )
    if scoring.storing.temperature != 1:
        raise KilnError(
            f"{key}.temperature: its tokenizer is not the data's, and probabilities can be carried over to other "
            "tokens at temperature 1 only. Set it to 1."
        )


def _must_read_the_same(pair: VocabularyPair, plan: FormatPlan, template: TemplateConfig) -> bool:
    """Say whether the teacher reads the student's tokens, as far as that is known without rendering anything."""
    student, teacher = pair.student.tokenizer, pair.teacher.tokenizer
    if plan.formatting.has_teacher_only or not (pair.shares_ids and student.has_same_ids(teacher)):
        return False
    if not plan.makes_chats or "default" not in teacher.spec.chat_templates:
        return True
    sources = {"default": plan.template.jinja} if plan.template.jinja else student.spec.chat_templates
    return (
        (student.fingerprint, sources) == (teacher.fingerprint, teacher.spec.chat_templates)
        and plan.template.args == template.args
        and not (plan.template.add_bos or plan.formatting.reasoning_as)
    )


def _write_view(
    folder: Path, tokenizer: Tokenizer, rendered: Iterable[Rendered], advance: Callable[[int], None]
) -> bool:
    """Store a view, and return whether all of its sequences are the student's examples."""
    dtype, is_the_same, last_row = token_dtype(tokenizer.vocab_size), True, 0
    with (
        draft_artifact(folder, folder.with_suffix(".draft"), "view") as draft,
        example_writer(draft.path, dtype) as out,
        (draft.path / LINKS).open("wb") as links_file,
    ):
        for part in rendered:
            for links in part.links:
                links["sequence"] = np.where(has_row(links), links["sequence"] + out.examples, 0)
                links_file.write(links.tobytes())
            if part.sequences:
                out.append(_block(part))
            is_the_same, last_row = is_the_same and part.is_the_same, part.row
            advance(len(part.links))
        copy_pieces(tokenizer, draft.path)
        draft.manifest = out.manifest(last_row, tokenizer.fingerprint)
    return is_the_same


def _block(part: Rendered) -> Block:
    tokens = [sequence.tokens.astype("<u4") for sequence in part.sequences]
    hashes = np.array([xxh3_64_intdigest(ids.data) for ids in tokens], "<u8")
    return Block(
        tokens=np.concatenate(tokens),
        mask=np.concatenate([sequence.mask for sequence in part.sequences]),
        lengths=np.array([len(ids) for ids in tokens], "<i8"),
        rows=np.full(len(tokens), part.row, "<i8"),
        hashes=hashes,
        groups=hashes if part.group is None else np.full(len(tokens), part.group, "<u8"),
    )
