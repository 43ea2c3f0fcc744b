"""Turn a chunk of a source's rows into examples: convert, render, encode and audit them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.chat.audit import FAILED_AUDIT, Audit, MaskClaim
from tokenkiln.chat.codec import ChatCodec, MarkedChat
from tokenkiln.chat.examples import TOO_LONG, TurnSplitter
from tokenkiln.chat.masking import Encoded, MarkedText, encode_all, plain_text
from tokenkiln.chat.messages import Chat, SizedDrop, as_question
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import Row, normalize_name, parse
from tokenkiln.data.filters import FilterConfig, RowFilter
from tokenkiln.data.formats.base import Document, Passage, Sample
from tokenkiln.data.formats.converter import Converter
from tokenkiln.data.formats.labels import UnreadLabels
from tokenkiln.evaluation.judges.prompt import columns_of
from tokenkiln.preparation.checks import Checker
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.cutting import NO_ANSWER, Continuation, PassageCutter, choose_trained, split_document
from tokenkiln.preparation.drops import DropList
from tokenkiln.preparation.format_input import FormatInput
from tokenkiln.preparation.pairs import Half, broken_pairs
from tokenkiln.preparation.records import SPLIT, TRUNCATED, Block, Drop, token_dtype
from tokenkiln.preparation.samples import read_answered

STAND_IN = "?"  # for the answer to a prompt that a student will answer itself

Numbered = tuple[int, Sample]  # with its row
Rendered = tuple[int, Sample, MarkedText | DroppedRow]  # an example's row, its sample and its text


def _with_stand_in(sample: Sample) -> Sample:
    """Make a prompt an example, so that it is rendered, cleaned and mixed as any other."""
    if not isinstance(sample, Chat):
        return sample
    try:
        chat = as_question(sample, None)[0]
    except DroppedRow as dropped:
        return dropped
    earlier = [message | {"weight": 0} if message["role"] == "assistant" else message for message in chat.messages]
    return replace(chat, messages=[*earlier, {"role": "assistant", "content": STAND_IN}])


@dataclass
class Formatted:
    """The examples of one chunk of rows, and what was left out of them."""

    block: Block
    n_rows: int
    dropped: list[Drop] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)  # a note → how many examples have it
    unread: Counter[str] = field(default_factory=Counter)  # an unread column or key → how many rows have it
    labels: UnreadLabels = field(default_factory=UnreadLabels)
    truncated_tokens: int = 0


@dataclass(slots=True)
class Candidate:
    """An example that is still to be audited."""

    row: int
    tokens: np.ndarray
    mask: np.ndarray
    group: str | int | None  # a number is the group's hash
    marked: MarkedText
    claim: MaskClaim | None  # None if all of its tokens are trained
    tokens_left_out: int = 0  # by truncating
    sample: Sample | None = None  # what it was made from


@dataclass
class _Findings:
    """What formatting a chunk finds beside its examples."""

    drops: DropList
    unread: dict[int, set[str]] = field(default_factory=dict)  # by row
    labels: UnreadLabels = field(default_factory=UnreadLabels)


class Formatter:
    """A function from lines of a `FormatInput` to audited examples."""

    def __init__(
        self, plan: FormatPlan, tokenizer: Tokenizer, given: FormatInput | None = None, thorough_audit: bool = False
    ) -> None:
        self._thorough_audit = thorough_audit
        self._plan, self._options, self._tokenizer = plan, plan.formatting, tokenizer
        self._dtype, self._is_only_prompts = token_dtype(tokenizer.vocab_size), bool(given and given.is_only_prompts)
        self._convert = Converter(plan.formatting, answer_optional=plan.is_generated or self._is_only_prompts)
        self._row_filter = RowFilter(f"sources.{plan.source}", plan.filters, plan.formatting.ignore_columns)
        self._has_filter = plan.filters != FilterConfig()
        self._splits_turns = bool(plan.formatting.split_turns) and plan.formatting.train_on != "all"
        # Documents have classes and no verdicts, a pair says which answer is bad, and a model's samples owe nothing to
        # the row's answer unless they are compared with it.
        self._trusts_answers = plan.formatting.format not in ("text", "continuation", "preference") and not (
            plan.is_generated and plan.check and not plan.check.needs_gold
        )
        self._read_columns = [*self._row_filter.columns, *(columns_of(plan.judge).values() if plan.judge else ())]
        self._last_measured = "", 0
        self._checker = None
        if plan.check and given:
            self._checker = Checker(plan, given, not plan.is_generated or self._shows_reasoning())

    def _shows_reasoning(self) -> bool:
        return bool(self._codec.reader.notation.thought if self._splits_turns else self._codec.profile().reasoning_keys)

    @cached_property
    def _codec(self) -> ChatCodec:
        key = self._options.reasoning_as
        codec = ChatCodec(self._tokenizer, self._plan.template, reasoning_as=key)
        if key and not codec.template.mentions(key):
            raise KilnError(f'sources.{self._plan.source}.reasoning_as: the template reads no "{key}". Remove the key.')
        return codec

    @cached_property
    def _splitter(self) -> TurnSplitter:
        return TurnSplitter(self._codec, self._tokenizer, self._plan.format.max_tokens)

    @cached_property
    def _cut_passages(self) -> PassageCutter:
        return PassageCutter(self._plan, self._tokenizer, self._template_tokens)

    def _template_tokens(self, chat: Chat) -> int:
        """Return the length of a chat's example, or 0 if it gives none. Most sources ask about only one chat."""
        if (key := repr(chat)) != self._last_measured[0]:
            texts = [text for _, _, text in self._render(0, self._with_trained(chat)) if isinstance(text, MarkedText)]
            lengths = [len(each[0]) for each in encode_all(self._tokenizer, texts) if isinstance(each, tuple)]
            self._last_measured = key, max(lengths, default=0)
        return self._last_measured[1]

    @cached_property
    def audit(self) -> Audit:
        """Return the independent checker of this source's masks."""
        return Audit(self._tokenizer, self._codec.template, self._thorough_audit)

    def __call__(self, lines: list[bytes], first_row: int) -> Formatted:
        """Format these lines, the first of which is the row `first_row`."""
        findings = _Findings(DropList(self._tokenizer))
        made = self._audited(self._samples(lines, first_row, findings), len(lines), findings)
        made.block = replace(made.block, tokens=made.block.tokens.astype(self._dtype))
        for row in findings.unread.keys() & made.block.rows.tolist() if findings.unread else ():
            made.unread.update(name for name in findings.unread[row] if not self._is_known(name))
        return made

    def _audited(self, numbered: list[Numbered], n_rows: int, findings: _Findings) -> Formatted:
        candidates = self._candidates(numbered, findings)
        block = self._block(candidates)
        claims = [candidate.claim for candidate in candidates]
        if any(claims) and (faults := dict(self.audit.faults(claims, block.tokens, block.mask, block.lengths))):
            candidates = _without(candidates, {i: (FAILED_AUDIT, fault) for i, fault in faults.items()}, findings.drops)
        if self._plan.has_pairs:
            halves = [Half.of(each.row, each.sample, each.marked, each.tokens) for each in candidates]
            candidates = _without(candidates, {i: (reason, "") for i, reason in broken_pairs(halves)}, findings.drops)
        if len(candidates) < len(claims):
            block = self._block(candidates)
        made = Formatted(block, n_rows, findings.drops.counted(), labels=findings.labels)
        for candidate in candidates:
            if candidate.marked.notes:
                made.notes.update(candidate.marked.notes)
            if candidate.tokens_left_out:
                made.notes[TRUNCATED] += 1
                made.truncated_tokens += candidate.tokens_left_out
        return made

    def _is_known(self, name: str) -> bool:
        return self._convert.is_ignored(name) or normalize_name(name) in map(normalize_name, self._read_columns)

    def candidates(self, lines: list[bytes], first_row: int) -> list[Candidate]:
        """Return the rows' unaudited examples."""
        findings = _Findings(DropList(self._tokenizer))
        return self._candidates(self._samples(lines, first_row, findings), findings)

    def examples_of(self, samples: Sequence[Chat | Document]) -> list[list[Candidate]]:
        """Return the unaudited examples of each sample. A chat must have its `trained` turns, or else gives none."""
        made: list[list[Candidate]] = [[] for _ in samples]
        usable: list[Numbered] = [
            (i, each) for i, each in enumerate(samples) if isinstance(each, Document) or each.trained
        ]
        for candidate in self._candidates(usable, _Findings(DropList(self._tokenizer))):
            made[candidate.row].append(candidate)
        return made

    def _candidates(self, numbered: list[Numbered], findings: _Findings) -> list[Candidate]:
        rendered = [each for row, sample in numbered for each in self._render(row, sample)]
        encoded = iter(encode_all(self._tokenizer, [text for _, _, text in rendered if isinstance(text, MarkedText)]))
        candidates: list[Candidate] = []
        splits = self._plan.piece_tokens if self._options.format == "text" else None
        for row, sample, text in rendered:
            result = text if isinstance(text, DroppedRow) else next(encoded)
            if splits and isinstance(text, MarkedText) and isinstance(result, tuple) and len(result[0]) > splits:
                candidates += self._pieces(row, text, result[0], splits, findings.drops)
                continue
            made = text if isinstance(text, DroppedRow) else self._candidate(row, sample, text, result)
            if isinstance(made, DroppedRow):
                findings.drops.add(row, made, sample)
                continue
            candidates.append(made)
            if isinstance(text, MarkedChat) and text.unread:
                findings.unread.setdefault(row, set()).update(text.unread)
                if self._trusts_answers:
                    findings.labels.add_messages(row, text.messages, text.trained, text.unread)
        return candidates

    def _pieces(
        self, row: int, document: MarkedText, ids: np.ndarray, limit: int, drops: DropList
    ) -> Iterator[Candidate]:
        group = xxh3_64_intdigest(ids.astype("<u4").data)  # as if it were whole, so no limit moves it to another split
        for tokens, mask in split_document(self._tokenizer, ids, limit):
            mask[0] = 0
            if len(tokens) > 1:
                yield Candidate(row, tokens, mask, group, MarkedText("", notes=[*document.notes, SPLIT]), None)
            else:
                drops.add(row, SizedDrop("too short", "a piece of one token", 1))

    def _block(self, kept: list[Candidate]) -> Block:
        """Join examples into flat arrays. An example with no group of its own shares one with its exact copies."""
        tokens = [example.tokens.astype("<u4", copy=False) for example in kept]
        hashes = [xxh3_64_intdigest(ids.data) for ids in tokens]
        groups = [_group_hash(example.group or own) for example, own in zip(kept, hashes, strict=True)]
        return Block(
            tokens=np.concatenate([np.empty(0, "<u4"), *tokens]),
            mask=np.concatenate([np.empty(0, "u1"), *(example.mask for example in kept)]),
            lengths=np.array([len(ids) for ids in tokens], "<i8"),
            rows=np.array([example.row for example in kept], "<i8"),
            hashes=np.array(hashes, "<u8"),
            groups=np.array(groups, "<u8"),
        )

    def _samples(self, lines: list[bytes], first_row: int, findings: _Findings) -> list[Numbered]:
        numbered: list[Numbered] = []
        for number, line in enumerate(lines, first_row):
            row, samples, unread = self._read(number, line)
            for sample in samples:
                if isinstance(sample, DroppedRow):
                    findings.drops.add(number, sample, self._convert.read_values(row), 1 / len(samples))
                else:
                    numbered.append((number, sample))
            if unread:
                findings.unread[number] = unread
                if self._trusts_answers:
                    findings.labels.add_row(number, row, samples, unread)
        if self._options.cuts_passages:
            pieces = self._cut_passages([sample for _, sample in numbered])
            numbered = [(number, piece) for (number, _), own in zip(numbered, pieces, strict=True) for piece in own]
        return [(number, self._with_trained(sample)) for number, sample in numbered]

    def _with_trained(self, sample: Sample) -> Sample:
        if isinstance(sample, Chat):
            try:
                choose_trained(sample, self._options)
            except DroppedRow as dropped:
                return SizedDrop(dropped.reason, dropped.detail, sample)
        return sample

    def _read(self, number: int, line: bytes) -> tuple[Row, list[Sample], set[str]]:
        answered = None
        if self._checker and self._plan.is_generated:
            answered = read_answered(line)
            if answered.row is None:
                return {}, [DroppedRow(*question.dropped) for question in answered.questions if question.dropped], set()
            row = answered.row
        else:
            row = parse(line)
            if self._has_filter and (left_out := self._row_filter.left_out(row, number)):
                return row, [left_out], set()
        try:
            samples, unread = self._convert(row)
        except KilnError as error:
            raise KilnError(f"sources.{self._plan.source}: row {number}: {error}") from None
        if self._is_only_prompts:
            samples = list(map(_with_stand_in, samples))
        if checker := self._checker:
            samples = list(
                checker.fill(number, answered, samples) if answered else checker.filter(number, row, samples)
            )
        return row, samples, unread

    def _render(self, row: int, sample: Sample) -> list[Rendered]:
        if isinstance(sample, DroppedRow):
            return [(row, sample, sample)]
        rendered: list[Rendered]
        try:
            rendered = self._chat(row, sample) if isinstance(sample, Chat) else [(row, sample, self._document(sample))]
        except DroppedRow as dropped:
            return [(row, sample, dropped)]
        for _, _, marked in rendered:
            if self._options.special_tokens == "parse" and isinstance(marked, MarkedText):
                marked.literals = frozenset()
            if self._options.train_on == "all" and isinstance(marked, MarkedText):
                marked.edges = (0, len(marked.text))
        return rendered

    def _document(self, document: Document | Passage) -> MarkedText:
        marked = plain_text(self._tokenizer, document.text, add_bos=True)
        marked.text += self._tokenizer.named_tokens["eos_token"]
        marked.edges = (0, len(marked.text))
        return marked

    def _chat(self, row: int, chat: Chat) -> list[Rendered]:
        examples: Sequence[MarkedChat | DroppedRow]
        if not self._splits_turns:
            examples = [self._codec.conversation(chat.messages, chat.tools, chat.trained, chat.variables)]
        elif self._options.split_turns == "auto":
            examples = self._splitter.fewest_examples(chat)
        else:
            examples = self._splitter.example_for_each_turn(chat)
        if not chat.group and (len(examples) > 1 or self._options.split_turns is True):
            # Conversations that open alike give one example twice. Grouping by the opening keeps them on one side.
            first_answer = next(i for i, message in enumerate(chat.messages) if message["role"] == "assistant")
            chat.group = repr(chat.messages[: first_answer + 1])
        if chat.cut and isinstance(last := examples[-1], MarkedChat):
            self._cut_terminator(last)
        earlier = replace(chat, cut=False) if chat.cut else chat
        return [(row, chat if example is examples[-1] else earlier, example) for example in examples]

    def _cut_terminator(self, marked: MarkedChat) -> None:
        start, end = marked.edges[-2:]
        closers = self._codec.profile(bool(marked.context.tools)).terminators
        ends = [end - len(closer) for closer in closers if marked.text.endswith(closer, start, end)]
        marked.text = marked.text[: min(ends, default=end)]
        marked.edges = (*marked.edges[:-1], len(marked.text))

    def _candidate(
        self, row: int, sample: Sample, marked: MarkedText, encoded: Encoded | DroppedRow
    ) -> Candidate | DroppedRow:
        if isinstance(encoded, DroppedRow):
            return encoded
        (ids, mask), settings = encoded, self._plan.format
        if len(mask):
            mask[0] = 0  # nothing stands before the first token to predict it from
        chat = sample if isinstance(sample, Chat) else None
        cut, left_out = bool(chat and chat.cut), 0
        is_piece = isinstance(chat, Continuation) and chat.is_piece
        if is_piece:
            marked.notes = [*marked.notes, SPLIT]
        limit = self._plan.piece_tokens or settings.max_tokens
        if limit and (len(ids) > limit or (cut and not is_piece)):
            if settings.overlong == "error":
                raise KilnError(
                    f"sources.{self._plan.source}: row {row} is longer than format.max_tokens ({settings.max_tokens}). "
                    "Raise the limit, or set format.overlong to split, drop or truncate."
                )
            whole = round(len(ids) / marked.rendered_share) if isinstance(marked, MarkedChat) else len(ids)
            # A document has no natural length, so cutting it to fit is part of making it an example.
            if isinstance(chat, Continuation):
                whole += chat.tokens_left_out
            elif settings.overlong != "truncate":
                is_shortened = isinstance(marked, MarkedChat) and marked.is_shortened
                return SizedDrop(TOO_LONG, f"{len(ids):,} tokens{' or more' if is_shortened else ''}", whole)
            ids, mask, cut = ids[:limit], mask[:limit], True
            left_out = whole - len(ids)
        if 1 not in mask.tobytes():  # several times quicker than numpy is on so short an array
            return SizedDrop("no target left after truncating" if cut else NO_ANSWER, "", len(ids) + left_out)
        claim = None
        if chat and isinstance(marked, MarkedChat) and self._options.train_on != "all":
            claim = MaskClaim(
                marked.messages, marked.context, marked.trained, cut, self._splits_turns, marked.has_added_thought
            )
        return Candidate(row, ids, mask, chat.group if chat else None, marked, claim, left_out, sample)


def _without(candidates: list[Candidate], faulty: dict[int, tuple[str, str]], drops: DropList) -> list[Candidate]:
    """Drop the candidates at these indices, each for a reason with a detail, and return the others."""
    for i, (reason, detail) in faulty.items():
        drops.add(candidates[i].row, SizedDrop(reason, detail, len(candidates[i].tokens)))
    return [candidate for i, candidate in enumerate(candidates) if i not in faulty]


def _group_hash(group: str | int) -> int:
    return xxh3_64_intdigest(group.encode(errors="replace")) if isinstance(group, str) else group
