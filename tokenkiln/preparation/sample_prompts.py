"""Turn a source's rows into prompts for the model that answers them, and give each sample its key and seed."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tokenkiln.chat.codec import PLAIN_SUFFIX, ChatCodec, pick_mode
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.masking import MarkedText, encode_all, plain_text
from tokenkiln.chat.messages import Chat, as_question, as_teacher_sees
from tokenkiln.chat.notation import Notation
from tokenkiln.chat.reading import ANY_MODEL, Reader
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.files import digest
from tokenkiln.core.json_values import Row, parse, serialize
from tokenkiln.data.filters import RowFilter
from tokenkiln.data.formats.base import Sample
from tokenkiln.data.formats.converter import Converter
from tokenkiln.models.endings import Endings
from tokenkiln.models.generation import own_end_ids
from tokenkiln.preparation.config import WriterPlan
from tokenkiln.preparation.records import RawRows

# Every sample's key holds this. Raise it, with the stage's version, only if stored samples must be written again.
SAMPLE_VERSION = 1


@dataclass(frozen=True)
class PromptRecord:
    """One prompt of a source, with the keys and seeds of its samples."""

    row: int
    chat: Chat
    ids: np.ndarray | None  # None for a server that takes messages
    keys: list[str]  # one for each sample
    seeds: list[int]


class SourcePrompts:
    """The prompts of one source, as its writer gets them. Iterating reads the rows from disk again."""

    def __init__(self, source: str, plan: WriterPlan, ctx: RunContext) -> None:
        self._plan, self._raw = plan, RawRows(ctx.input("raw", source))
        self._row_filter = RowFilter(f"sources.{source}", plan.filters, plan.formatting.ignore_columns)
        self._convert = Converter(plan.formatting, answer_optional=True)
        generation = plan.generation
        self.sampling, self.writer = generation.for_count(generation.n), plan.model.writer_key(SAMPLE_VERSION)
        deciding: list[object] = [self.writer, sorted(generation.stop)]
        if self.sampling.temperature:
            deciding += [float(self.sampling.temperature), float(generation.top_p), generation.top_k, generation.seed]
        self.tokenizer: Tokenizer | None = None
        self.codec: ChatCodec | None = None
        self.endings: Endings | None = None
        self.reader = ANY_MODEL
        if plan.tokenizer:
            self.tokenizer = Tokenizer(resolve_tokenizer(plan.tokenizer, ctx).path, fast=False)
            self.endings = self._prepare(self.tokenizer, ctx)
            deciding += [sorted(self.endings.ids), sorted(self.endings.strings)]
        self._salt = digest(deciding)

    def _prepare(self, tokenizer: Tokenizer, ctx: RunContext) -> Endings:
        origin, generation = self._plan.model.origin, self._plan.generation
        self._mode = pick_mode(f"{origin.key}.mode", generation.mode, "the model", bool(tokenizer.spec.chat_templates))
        terminators = {tokenizer.named_tokens["eos_token"]}
        if self._mode == "chat":
            self.codec = ChatCodec(tokenizer, TemplateConfig(args=generation.template_args))
            terminators |= self.codec.stop_strings()
        ends = own_end_ids(self._plan.model, self._plan.tokenizer, ctx)
        # Any of the writer's special tokens would be trained as text, and not only those of its template.
        notation = self.codec.reader.notation if self.codec else Notation()
        self.reader = Reader(replace(notation, structure=tuple(tokenizer.controls)))
        return Endings(tokenizer, self.reader, generation.limit, generation.stop, sorted(terminators), ends)

    def by_row(self) -> Iterator[tuple[Row | None, list[PromptRecord | DroppedRow]]]:
        """Yield each row with its prompts. A row that a filter leaves out is None, with the reason as its prompt."""
        with self._raw.file("rows.jsonl").open("rb") as lines:
            for number, line in enumerate(lines, 1):
                row = parse(line)
                if left_out := self._row_filter.left_out(row, number):
                    yield None, [left_out]
                else:
                    yield row, [self._record(number, sample) for sample in self._convert(row)[0]]

    def __iter__(self) -> Iterator[PromptRecord]:
        return (record for _, found in self.by_row() for record in found if isinstance(record, PromptRecord))

    def _record(self, row: int, sample: Sample) -> PromptRecord | DroppedRow:
        if isinstance(sample, DroppedRow):
            return sample
        assert isinstance(sample, Chat)
        ids, generation = None, self._plan.generation
        try:
            chat = as_teacher_sees(as_question(sample, self._plan.formatting.system)[0])
            if self.tokenizer:
                marked = self._render(chat, self.tokenizer)
                if marked.notes:  # its answer would be trained after a prompt that its writer never saw
                    return DroppedRow(f"the writer would not see all of the prompt: {marked.notes[0]}")
                if isinstance(encoded := encode_all(self.tokenizer, [marked])[0], DroppedRow):
                    return encoded
                ids = encoded[0]
        except DroppedRow as dropped:
            return dropped
        chat = replace(chat, variables=generation.template_args | chat.variables)
        seen = serialize([chat.messages, chat.tools, chat.variables]) if ids is None else ids.data
        prompt = hashlib.sha256(seen).hexdigest()
        keys = [digest([self._salt, prompt, number])[:32] for number in range(generation.n)]
        seeds = [int(digest([generation.seed, prompt, number])[:15], 16) for number in range(generation.n)]
        return PromptRecord(row, chat, ids, keys, seeds)

    def _render(self, chat: Chat, tokenizer: Tokenizer) -> MarkedText:
        if self.codec:
            return self.codec.prompt(chat.messages, chat.tools, chat.variables)
        text = "\n\n".join(message["content"] for message in chat.messages)
        marked = plain_text(tokenizer, text + PLAIN_SUFFIX if self._mode == "plain" else text, add_bos=True)
        return replace(marked, notes=["without a chat template, the tools are left out"] if chat.tools else [])
