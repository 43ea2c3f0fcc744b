"""The `pretokenize` step: render one task's items as one model's prompts, and encode them. Nothing is truncated.

The ids are also cached by their text and tokenizer, for all of a user's workspaces and models.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from tokenkiln.chat.codec import PLAIN_SUFFIX, ChatCodec, pick_mode
from tokenkiln.chat.masking import MarkedText, encode_all, encode_exactly, plain_text, with_bos
from tokenkiln.chat.notation import Notation
from tokenkiln.chat.tokenizer import FastTokenizerDiffers, Tokenizer
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.core.artifact import json_lines, write_artifact
from tokenkiln.core.context import RunContext, RuntimeConfig
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.files import digest, private_folder, user_cache, write_atomic
from tokenkiln.core.stage import Stage
from tokenkiln.core.terminal import counted, quoted, say, warn
from tokenkiln.evaluation.answer_room import raised_default, require_no_stop_inside, require_room
from tokenkiln.evaluation.lm_eval.requests import as_document, encode_requests, render_chat
from tokenkiln.evaluation.planning import PretokenizePlan
from tokenkiln.evaluation.records import (
    TOOLS,
    Conversation,
    Job,
    Objects,
    Prompts,
    PromptsManifest,
    TaskItem,
    TaskItems,
    write_prompts,
)

_BATCH = 512


@dataclass(frozen=True)
class Rendered:
    """One prompt of an item as text, with the answers or choices whose likelihood is wanted."""

    item: TaskItem
    prompt: MarkedText  # its notes say what is left out of it
    continuations: list[str]


def _messages_of(item: TaskItem) -> Objects:
    messages = []
    for asked, answer in item.shots:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    messages += [dict(message) for message in item.messages] or [{"role": "user", "content": item.prompt}]
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = item.description + first["content"]
    return [{"role": "system", "content": item.system}, *messages] if item.system else messages


class PromptRenderer:
    """A renderer of items for one model, with a chat template or without, as the plan's mode says."""

    def __init__(self, plan: PretokenizePlan, tokenizer: Tokenizer, templates: dict[str, str]) -> None:
        self._plan, self._tokenizer = plan, tokenizer
        self.mode = pick_mode(f"tasks.{plan.task}.mode", plan.mode, plan.model, bool(templates))
        self._chat = ChatCodec(tokenizer, plan.template, templates) if self.mode in ("chat", "train") else None

    @property
    def notation(self) -> Notation | None:
        """Return the marks by which the model's outputs are read, if it is given a chat template."""
        return self._chat.reader.notation if self._chat else None

    def terminators(self, with_tools: bool) -> list[str]:
        """Return the texts that end the model's answer."""
        stops = {self._tokenizer.named_tokens["eos_token"]}
        # lm-eval stops only where the model's own settings say.
        if self._chat and not (self._plan.request == "lm_eval" and self.mode == "chat"):
            stops |= self._chat.stop_strings(with_tools)
        return sorted(stops)

    def render(self, item: TaskItem) -> list[Rendered]:
        """Return an item's prompts: one, or for a task of lm-eval's, one for each context."""
        try:
            return self._for_lm_eval(item) if self._plan.request == "lm_eval" else [self._own(item)]
        except DroppedRow as error:
            problem = f"{error.reason}: {quoted(error.detail)}"
            raise KilnError(f"tasks.{self._plan.task}: item {quoted(item.id)}: {problem}") from None

    def _for_lm_eval(self, item: TaskItem) -> list[Rendered]:
        rendered = []
        for ask in item.chat_asks if self._chat else item.asks:
            text, notes = render_chat(self._chat.template, ask.messages) if self._chat and ask.messages else ("", [])
            if self._chat and text and (ask.continuations or ask.context) and ask.messages[-1]["role"] != "assistant":
                text += self._chat.reader.before_answer(text)
            rendered.append(Rendered(item, MarkedText(text + ask.context, notes=notes), ask.continuations))
        return rendered

    def _own(self, item: TaskItem) -> Rendered:
        request = self._plan.request
        if request == "documents":
            return Rendered(item, plain_text(self._tokenizer, item.prompt, add_bos=True), [])
        if self._chat:
            prompt = self._chat.prompt(_messages_of(item), item.tools or None, item.variables)
        else:
            prompt = self._without_template(item)
        if request == "generate":
            return Rendered(item, prompt, [])
        if (
            self._chat
        ):  # an answer does not stand inside the thought that a prompt opens, nor before its channel's header
            prompt.text += self._chat.reader.before_answer(prompt.text)
        endings = [self._answer(item.prompt, text) for text in (item.choices if request == "choices" else item.answers)]
        if self.mode != "raw":
            return Rendered(item, prompt, endings)
        # As lm-eval does: a space at the end of a prompt belongs to the next word's token.
        asked = prompt.text.rstrip()
        return Rendered(item, replace(prompt, text=asked), [prompt.text[len(asked) :] + ending for ending in endings])

    def _answer(self, prompt: str, answer: str) -> str:
        """Return an answer as it follows its prompt. In raw mode a space is added, unless either has one."""
        if self._plan.answer_prefix is not None:
            return self._plan.answer_prefix + answer
        if self.mode == "raw" and not prompt[-1:].isspace() and not answer[:1].isspace():
            return " " + answer
        return answer

    def _without_template(self, item: TaskItem) -> MarkedText:
        suffix = PLAIN_SUFFIX if self.mode == "plain" else ""
        system = f"{item.system}\n\n" if item.system else ""
        solved = "".join(f"{asked}{suffix}{self._answer(asked, answer)}\n\n" for asked, answer in item.shots)
        turns = "\n\n".join(message["content"] for message in item.messages) or item.prompt
        parts = {
            "the tools": item.tools,
            "tool calls": any("tool_calls" in message for message in item.messages),
            "the documents": item.variables.get("documents"),
        }
        notes = [f"mode {self.mode} has no template, and leaves out {name}" for name, held in parts.items() if held]
        marked = plain_text(self._tokenizer, system + item.description + solved + turns + suffix, add_bos=True)
        return replace(marked, notes=notes)


@dataclass(frozen=True)
class Tokenized:
    """The ids of a task's prompts and continuations."""

    sequences: list[np.ndarray]  # each prompt, followed by its continuations
    lossy: int  # texts with characters that the tokenizer cannot represent


def tokenize(tokenizer: Tokenizer, prompts: list[MarkedText], continuations: list[list[str]]) -> Tokenized:
    """Encode each prompt, and each of its continuations as it is encoded after that prompt."""
    sequences, lossy = [], 0
    for start in range(0, len(prompts), _BATCH):
        pairs = zip(prompts[start : start + _BATCH], continuations[start : start + _BATCH], strict=True)
        texts = [
            text
            for prompt, endings in pairs
            for text in (prompt, *(_joined(tokenizer, prompt, end) for end in endings))
        ]
        for text, encoded in zip(texts, encode_all(tokenizer, texts), strict=True):
            if isinstance(encoded, DroppedRow):
                lossy += 1
                without_surrogates = replace(text, text=text.text.encode(errors="replace").decode())
                encoded = encode_exactly(tokenizer, without_surrogates, strict=False)
                encoded = with_bos(tokenizer, encoded) if text.add_bos else encoded
            ids, mask = encoded
            sequences.append(ids[mask == 1] if text.edges else ids)
    return Tokenized(sequences, lossy)


def _joined(tokenizer: Tokenizer, prompt: MarkedText, ending: str) -> MarkedText:
    start = len(prompt.text)
    literals = prompt.literals | {start + at for at in plain_text(tokenizer, ending).literals}
    return MarkedText(prompt.text + ending, (start, start + len(ending)), literals)


def _cache_key(code: str, fingerprint: str, prompts: list[MarkedText], continuations: list[list[str]]) -> str:
    """Hash all that decides the ids: the rendered text, the tokenizer and the code's version."""
    return digest([code, fingerprint, [[p.text, sorted(p.literals), p.add_bos] for p in prompts], continuations])


def _load_or_build(
    key: str, runtime: RuntimeConfig, private: bool, build: Callable[[], Tokenized]
) -> tuple[Tokenized, str]:
    """Return the cached ids or build them, and say which happened: "hit", "built", "rebuilt" or "off"."""
    if runtime.prompt_cache == "off":
        return build(), "off"
    moved = None if private else runtime.prompt_cache_dir  # others may be able to read that folder
    path = (private_folder(Path(moved).expanduser()) if moved else user_cache("prompts")) / f"{key}.bin"
    existed = path.exists()
    if existed and runtime.prompt_cache == "use":
        content = path.read_bytes()
        if content[:32] == _checksum(key, content[32:]):
            words = np.frombuffer(content, "<u4", offset=32)
            lengths, ids = np.split(words[2:], [words[0]])
            return Tokenized(np.split(ids, np.cumsum(lengths[:-1], dtype=np.int64)), int(words[1])), "hit"
    made = build()
    header = [len(made.sequences), made.lossy, *map(len, made.sequences)]
    content = np.concatenate([header, *made.sequences]).astype("<u4").tobytes()
    write_atomic(path, _checksum(key, content) + content, mode=0o600)
    return made, "rebuilt" if existed else "built"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def pretokenize(plan: PretokenizePlan, ctx: RunContext) -> None:
    """Store a task's prompts for one model: as ids or, for a hosted model, as messages."""
    task = TaskItems(ctx.input("tasks", plan.task))
    items = task.read()
    is_raw = plan.mode == "raw" and not plan.as_messages
    jobs = [task.manifest.jobs[ask.job] for item in items for ask in (item.asks if is_raw else item.chat_asks)]
    if plan.as_messages:
        _store_conversations(plan, ctx, items, jobs)
    else:
        _store_ids(plan, ctx, items, jobs)


def _store_ids(plan: PretokenizePlan, ctx: RunContext, items: list[TaskItem], jobs: list[Job]) -> None:
    """Render, encode and store the prompts. `jobs` has one for each prompt of lm-eval's, and is otherwise empty."""
    tokenizer = resolve_tokenizer(plan.tokenizer, ctx)
    template_source = resolve_tokenizer(plan.training_tokenizer, ctx) if plan.training_tokenizer else tokenizer
    renderer = PromptRenderer(plan, tokenizer, template_source.spec.chat_templates)
    rendered = [each for item in items for each in renderer.render(item)]
    made, status = _tokenized(plan, ctx, tokenizer, rendered)
    counts = [1 + len(each.continuations) for each in rendered]
    sequences, firsts = list(made.sequences), np.cumsum(counts) - counts
    for number, first in enumerate(firsts):
        if plan.request == "documents" or (jobs and jobs[number].kind == "rolling"):
            sequences[first] = as_document(tokenizer, sequences[first])
    lengths = np.array([len(sequences[first]) for first in firsts])
    if not lengths.all():
        empty = quoted(rendered[lengths.argmin()].item.id, str(lengths.argmin() + 1))
        raise KilnError(f"tasks.{plan.task}: the prompt of item {empty} is empty once tokenized.")

    notes = Counter(note for each in rendered for note in each.prompt.notes)
    warnings = [f"{note} ({count:,} of {counted(len(rendered), 'prompt')})" for note, count in sorted(notes.items())]
    if made.lossy:
        warnings.append(f"the tokenizer cannot represent part of {made.lossy:,} texts")
    manifest = PromptsManifest(
        count=len(rendered),
        total=int(lengths.sum()),
        median=float(np.median(lengths)),
        p95=int(np.percentile(lengths, 95, method="lower")),
        max=int(lengths.max()),
        mode=renderer.mode,
        request=plan.request,
        unrepresentable=made.lossy,
        terminators=renderer.terminators(any(item.tools for item in items)),
        pad_id=tokenizer.pad_id,
        token_type_ids=tokenizer.spec.type_id is not None,
        tokenizer=tokenizer.fingerprint,
        warnings=warnings,
        jobs=_runs(jobs),
        notation=renderer.notation,
        has_tools=any(item.tools for item in items),
        max_new_tokens=_room_for_answers(plan, items, tokenizer),
    )
    with write_artifact(ctx, "prompts", plan.model, plan.task, private=plan.private) as draft:
        write_prompts(draft.secret, sequences, counts, tokenizer.spec.type_id)
        if manifest.has_tools:
            (draft.secret / TOOLS).write_bytes(json_lines(Conversation([], each.item.tools) for each in rendered))
        draft.manifest = manifest
    figures = f"{manifest.total:,} tokens (median {manifest.median:g}, p95 {manifest.p95}, max {manifest.max})"
    _tell(plan, ctx, manifest, f"{figures}, mode {renderer.mode}, cache {status}")


def _tokenized(
    plan: PretokenizePlan, ctx: RunContext, tokenizer: Tokenizer, rendered: list[Rendered]
) -> tuple[Tokenized, str]:
    prompts, continuations = [each.prompt for each in rendered], [each.continuations for each in rendered]
    as_lm_eval = plan.request == "lm_eval"

    def encode(using: Tokenizer) -> Tokenized:
        if as_lm_eval:
            return Tokenized(encode_requests(using, [prompt.text for prompt in prompts], continuations), 0)
        return tokenize(using, prompts, continuations)

    def build() -> Tokenized:
        try:
            return encode(tokenizer)
        except FastTokenizerDiffers:
            return encode(Tokenizer(tokenizer.path, fast=False))

    code = f"{STAGE.code(ctx.root)} {as_lm_eval}"
    return _load_or_build(
        _cache_key(code, tokenizer.fingerprint, prompts, continuations), ctx.runtime, plan.private, build
    )


def _store_conversations(plan: PretokenizePlan, ctx: RunContext, items: list[TaskItem], jobs: list[Job]) -> None:
    """Store the prompts as messages, for a server that has its own template and tokenizer."""
    variables, asks = plan.template.args, [ask for item in items for ask in item.chat_asks]
    if any(job.kind != "generate" for job in jobs) or any(
        ask.context or ask.messages[-1]["role"] != "user" for ask in asks
    ):
        raise KilnError(
            f"models.{plan.model}: with engine openai it can only answer a conversation, and tasks.{plan.task} asks "
            "for more. Use engine vllm or transformers."
        )
    if plan.request == "lm_eval":
        conversations = [Conversation(ask.messages, variables=variables) for ask in asks]
    else:
        conversations = [Conversation(_messages_of(item), item.tools, variables | item.variables) for item in items]
    manifest = PromptsManifest(
        count=len(conversations),
        total=0,
        median=0,
        p95=0,
        max=0,
        unrepresentable=0,
        pad_id=0,
        mode="chat",
        request=plan.request,
        terminators=[],
        token_type_ids=False,
        tokenizer="",
        jobs=_runs(jobs),
        max_new_tokens=_room_for_answers(plan, items, None),
    )
    if plan.mode not in ("auto", "chat"):
        manifest.warnings = [f"the task's mode is {plan.mode}, but the server applies its own chat template"]
    with write_artifact(ctx, "prompts", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "messages.jsonl").write_bytes(json_lines(conversations))
        draft.manifest = manifest
    _tell(plan, ctx, manifest, "as messages for its server")


def _runs(jobs: list[Job]) -> list[tuple[int, Job]]:
    return [(len(list(run)), job) for job, run in groupby(jobs)]


def _tell(plan: PretokenizePlan, ctx: RunContext, manifest: PromptsManifest, details: str) -> None:
    label = f"pretokenize {plan.model}-{plan.task}"
    for text in manifest.warnings:
        warn(f"{label}: {text}.")
    say(f"{label}: {counted(manifest.count, 'prompt')}, {details} → {ctx.shown('prompts', plan.model, plan.task)}")


def _room_for_answers(plan: PretokenizePlan, items: list[TaskItem], tokenizer: Tokenizer | None) -> int | None:
    """Return the limit that replaces a default which is too short. Refuse such a limit of the user's own."""
    if not plan.max_new_tokens or plan.own_limits.is_judged:
        return None
    require_no_stop_inside(f"tasks.{plan.task}", items, plan.own_limits)
    if not plan.own_limits.key:
        return raised_default(items, plan.max_new_tokens, tokenizer)
    require_room(f"tasks.{plan.task}", items, plan.own_limits, plan.max_new_tokens, tokenizer)
    return None


def verify_prompts(path: Path, ctx: RunContext) -> Iterator[str]:
    """Yield a fault if the stored prompts' lengths do not add up to the manifest's total."""
    prompts = Prompts(path, verify=False)
    has_ids = prompts.manifest.tokenizer and not prompts.private
    if has_ids and sum(len(prompt.input_ids) for prompt in prompts) != prompts.manifest.total:
        yield "its ids and offsets disagree in length"


STAGE: Stage[PretokenizePlan] = Stage(
    name="pretokenize",
    version=2,
    folder="prompts",
    per=("model", "task"),
    plan_type=PretokenizePlan,
    run=pretokenize,
    verify=verify_prompts,
)
