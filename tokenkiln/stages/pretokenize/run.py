"""Tokenizes one task for one model."""

from collections import Counter
from itertools import groupby

import numpy as np

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.prompts import Conversation, PromptsManifest, write_prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItem, TaskItems
from tokenkiln.config.plans import Job, PretokenizePlan
from tokenkiln.evaluation.harness.prompts import as_document, encode_requests
from tokenkiln.stages.code import stage_code
from tokenkiln.stages.pretokenize.cache import cache_key, cached
from tokenkiln.stages.pretokenize.encoding import Tokenized, tokenize
from tokenkiln.stages.pretokenize.rendering import PromptRenderer, Rendered, messages_of
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.tokenization.tokenizer import FastTokenizerDiffers, Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say, warn
from tokenkiln.util.text import counted, quoted


def pretokenize(plan: PretokenizePlan, site: Site) -> None:
    task = TaskItems(site.input("tasks", plan.task))
    items = task.read()
    is_raw = plan.mode == "raw" and not plan.as_messages
    jobs = [task.manifest.jobs[ask.job] for item in items for ask in (item.asks if is_raw else item.chat_asks)]
    if plan.as_messages:
        _store_conversations(plan, site, items, jobs)
    else:
        _store_ids(plan, site, items, jobs)


def _store_ids(plan: PretokenizePlan, site: Site, items: list[TaskItem], jobs: list[Job]) -> None:
    """`jobs` has one for each prompt of a task of lm-eval's, and is otherwise empty."""
    tokenizer = resolve_tokenizer(plan.tokenizer, site)
    lender = resolve_tokenizer(plan.training_tokenizer, site) if plan.training_tokenizer else tokenizer
    renderer = PromptRenderer(plan, tokenizer, lender.spec.chat_templates)
    rendered = [each for item in items for each in renderer.render(item)]
    made, status = _tokenized(plan, site, tokenizer, rendered)
    counts = [1 + len(each.continuations) for each in rendered]
    sequences, firsts = list(made.sequences), np.cumsum(counts) - counts
    for number, first in enumerate(firsts):
        if plan.request == "documents" or (jobs and jobs[number].kind == "rolling"):
            sequences[first] = as_document(tokenizer, sequences[first])
    lengths = np.array([len(sequences[first]) for first in firsts])
    if not lengths.all():
        empty = quoted(rendered[lengths.argmin()].item.id, str(lengths.argmin() + 1))
        raise KilnError(f"tasks.{plan.task}: the prompt of item {empty} is empty once tokenized.")
    if plan.max_new_tokens:
        _warn_of_long_answers(items, Tokenizer(tokenizer.path, fast=False), plan, plan.max_new_tokens)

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
    )
    with writing(site, "prompts", plan.model, plan.task, private=plan.private) as draft:
        write_prompts(draft.secret, sequences, counts, tokenizer.spec.type_id)
        draft.manifest = manifest
    figures = f"{manifest.total:,} tokens (median {manifest.median:g}, p95 {manifest.p95}, max {manifest.max})"
    _tell(plan, site, manifest, f"{figures}, mode {renderer.mode}, cache {status}")


def _tokenized(
    plan: PretokenizePlan, site: Site, tokenizer: Tokenizer, rendered: list[Rendered]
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

    code = f"{stage_code(site.root, 'pretokenize')} {as_lm_eval}"
    return cached(cache_key(code, tokenizer.fingerprint, prompts, continuations), site.runtime, plan.private, build)


def _store_conversations(plan: PretokenizePlan, site: Site, items: list[TaskItem], jobs: list[Job]) -> None:
    """The server has its own template and tokenizer."""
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
        conversations = [Conversation(messages_of(item), item.tools, variables | item.variables) for item in items]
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
    )
    if plan.mode not in ("auto", "chat"):
        manifest.warnings = [f"the task's mode is {plan.mode}, but the server applies its own chat template"]
    with writing(site, "prompts", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "messages.jsonl").write_bytes(json_lines(conversations))
        draft.manifest = manifest
    _tell(plan, site, manifest, "as messages for its server")


def _runs(jobs: list[Job]) -> list[tuple[int, Job]]:
    return [(len(list(run)), job) for job, run in groupby(jobs)]


def _tell(plan: PretokenizePlan, site: Site, manifest: PromptsManifest, details: str) -> None:
    label = f"pretokenize {plan.model}-{plan.task}"
    for text in manifest.warnings:
        warn(f"{label}: {text}.")
    say(f"{label}: {counted(manifest.count, 'prompt')}, {details} → {site.shown('prompts', plan.model, plan.task)}")


def _warn_of_long_answers(items: list[TaskItem], tokenizer: Tokenizer, plan: PretokenizePlan, limit: int) -> None:
    shortest = [min(item.answers, key=len).encode(errors="replace") for item in items]
    suspects = [answer.decode() for answer in shortest if len(answer) >= limit]
    if suspects and (count := int((np.diff(tokenizer.encode_flat(suspects)[1]) > limit).sum())):
        many = "1 gold answer is" if count == 1 else f"{count:,} gold answers are"
        warn(f"tasks.{plan.task}: {many} longer than max_new_tokens ({limit}) for {plan.model}.")
