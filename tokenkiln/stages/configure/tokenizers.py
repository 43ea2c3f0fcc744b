"""Finds a teacher or a student with another tokenizer than the data's, before any data is prepared."""

import dataclasses
import json
from collections.abc import Sequence

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import LogitsPlan, Plan, TokenizerPlan, TrainPlan
from tokenkiln.util.errors import KilnError, Mistakes
from tokenkiln.util.files import digest, write_atomic


def compare_tokenizers(plans: Sequence[Plan], site: Site, mistakes: Mistakes) -> None:
    """Each pair is compared once in a workspace. `logits` and `train` compare them again."""
    data = next(plan for plan in plans if isinstance(plan, TokenizerPlan))
    own = {plan.model.origin.key: plan.tokenizer for plan in plans if isinstance(plan, TrainPlan)}
    for plan in plans:
        if isinstance(plan, LogitsPlan) and plan.scoring:
            own[plan.scoring.model.origin.key] = plan.scoring.tokenizer
    for key, tokenizer in own.items():
        if not tokenizer or (tokenizer.origin.repo and tokenizer.origin.commit == data.origin.commit):
            continue
        compared = site.work / "tokenizers" / digest([dataclasses.asdict(data), dataclasses.asdict(tokenizer)])
        if not compared.exists():
            with mistakes.noting(key):
                _compare(key, data, tokenizer, site)
                write_atomic(compared, b"")


def _compare(key: str, data: TokenizerPlan, own: TokenizerPlan, site: Site) -> None:
    try:
        if (vocabulary := _vocabulary(data, site)) and vocabulary == _vocabulary(own, site):
            return
        from tokenkiln.tokenization.resolve import resolve_tokenizer  # this takes seconds, unless it is cached

        ours, theirs = resolve_tokenizer(data, site), resolve_tokenizer(own, site)
    except KilnError:  # a teammate who only pulls results may not have the model, or access to it
        return
    ours.require_same_ids(theirs, key)


def _vocabulary(plan: TokenizerPlan, site: Site) -> object:
    """None without a tokenizer.json. Within a family these are mostly equal, which is quick to see."""
    if not (plan.origin.repo or "tokenizer.json" in plan.origin.files):
        return None
    try:
        graph = json.loads((site.locate(plan.origin, ["tokenizer.json"]) / "tokenizer.json").read_bytes())
        return graph["model"]["vocab"], [(token["id"], token["content"]) for token in graph["added_tokens"]]
    except (OSError, ValueError, LookupError, TypeError):
        return None
