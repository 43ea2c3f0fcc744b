"""Tokenizes one task for one model."""

from dataclasses import replace

import numpy as np

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.prompts import PromptsManifest, write_prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItem, TaskItems
from tokenkiln.config.plans import PretokenizePlan
from tokenkiln.stages.code import stage_code
from tokenkiln.stages.pretokenize.cache import cache_key, cached
from tokenkiln.stages.pretokenize.encoding import Tokenized, tokenize
from tokenkiln.stages.pretokenize.rendering import PromptRenderer
from tokenkiln.tokenization.masking import Marked
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.tokenization.tokenizer import FastTokenizerDiffers, Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say, warn
from tokenkiln.util.text import quoted


def pretokenize(plan: PretokenizePlan, site: Site) -> None:
    tokenizer = resolve_tokenizer(plan.tokenizer, site)
    lender = resolve_tokenizer(plan.training_tokenizer, site) if plan.training_tokenizer else tokenizer
    renderer = PromptRenderer(plan, tokenizer, lender.spec.chat_templates)
    items = TaskItems(site.input("tasks", plan.task)).read()
    texts = [_texts(item, renderer, plan) for item in items]
    prompts, continuations = [prompt for prompt, _ in texts], [endings for _, endings in texts]

    def build() -> Tokenized:
        try:
            return tokenize(tokenizer, prompts, continuations)
        except FastTokenizerDiffers:
            return tokenize(Tokenizer(tokenizer.path, fast=False), prompts, continuations)

    key = cache_key(stage_code(site.root, "pretokenize"), tokenizer.fingerprint, prompts, continuations)
    made, status = cached(key, site.runtime, plan.private, build)
    counts = [1 + len(endings) for endings in continuations]
    lengths = np.array([len(made.sequences[first]) for first in np.cumsum(counts) - counts])
    if not lengths.all():
        empty = quoted(items[lengths.argmin()].id, str(lengths.argmin() + 1))
        raise KilnError(f"tasks.{plan.task}: the prompt of item {empty} is empty once tokenized.")
    if made.lossy:
        warn(f"tasks.{plan.task}: the tokenizer of {plan.model} cannot represent part of {made.lossy:,} texts.")
    if plan.max_new_tokens:
        _warn_of_long_answers(items, Tokenizer(tokenizer.path, fast=False), plan, plan.max_new_tokens)

    manifest = PromptsManifest(
        count=len(items),
        total=int(lengths.sum()),
        median=float(np.median(lengths)),
        p95=int(np.percentile(lengths, 95, method="lower")),
        max=int(lengths.max()),
        mode=renderer.mode,
        request=plan.request,
        unrepresentable=made.lossy,
        terminators=renderer.terminators,
        pad_id=tokenizer.pad_id,
        token_type_ids=tokenizer.spec.type_id is not None,
        tokenizer=tokenizer.fingerprint,
    )
    with writing(site, "prompts", plan.model, plan.task, private=plan.private) as draft:
        write_prompts(draft.secret, made.sequences, counts, tokenizer.spec.type_id)
        draft.manifest = manifest
    say(
        f"pretokenize {plan.model}-{plan.task}: {manifest.count:,} prompts, {manifest.total:,} tokens "
        f"(median {manifest.median:g}, p95 {manifest.p95}, max {manifest.max}), mode {renderer.mode}, "
        f"cache {status} → {site.shown('prompts', plan.model, plan.task)}"
    )


def _texts(item: TaskItem, renderer: PromptRenderer, plan: PretokenizePlan) -> tuple[Marked, list[str]]:
    prompt = renderer.prompt(item)
    if plan.request == "generate":
        return prompt, []
    candidates = item.choices if plan.request == "choices" else item.answers
    endings = [renderer.answer(item.prompt, answer) for answer in candidates]
    if renderer.mode != "raw":
        return prompt, endings
    # As lm-eval does: a space at the end of a prompt belongs to the next word's token.
    asked = prompt.text.rstrip()
    return replace(prompt, text=asked), [prompt.text[len(asked) :] + ending for ending in endings]


def _warn_of_long_answers(items: list[TaskItem], tokenizer: Tokenizer, plan: PretokenizePlan, limit: int) -> None:
    shortest = [min(item.answers, key=len).encode(errors="replace") for item in items]
    suspects = [answer.decode() for answer in shortest if len(answer) >= limit]
    if suspects and (count := int((np.diff(tokenizer.encode_flat(suspects)[1]) > limit).sum())):
        warn(f"tasks.{plan.task}: {count:,} gold answers are longer than max_new_tokens ({limit}) for {plan.model}.")
