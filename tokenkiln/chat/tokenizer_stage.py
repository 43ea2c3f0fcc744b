"""The `tokenizer` stage: save the workspace's tokenizer, so that later stages need neither the Hub nor torch."""

import dataclasses
import json
import shutil

import msgspec

from tokenkiln.chat.config import DEFAULT_TOKENIZER, TemplateConfig, TokenizerConfig, TokenizerOptions, TokenizerPlan
from tokenkiln.chat.tokenizer import Tokenizer, TokenizerManifest
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.chat.turn_tokens import MARK, missing_turn_tokens
from tokenkiln.core import hub
from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest, write_atomic
from tokenkiln.core.pins import Pinned, Pins, model_files
from tokenkiln.core.settings import Origin, select_keys
from tokenkiln.core.stage import PlanContext, Stage
from tokenkiln.core.terminal import say

# tiktoken's own download host is often unreachable; this repository holds the same vocabulary and merges.
_GPT2_FILES = Origin(repo="openai-community/gpt2", revision="607a30d783dfa663caf39e06633721c8d4cfcd7e")


def plan_tokenizer(key: str, config: TokenizerConfig, pins: Pins) -> TokenizerPlan:
    """Fix the version of a tokenizer's files, and of any separate chat template. Errors name the params `key`."""
    lister = model_files(hub.TOKENIZER_FILES)
    origin = pins.pin(key, _GPT2_FILES if config.tiktoken in ("gpt2", "r50k_base") else config, "model", lister)
    template = None
    if config.chat_template:
        template = pins.pin(f"{key}.chat_template", Origin(path=config.chat_template), "model", lister)
    return TokenizerPlan(origin, select_keys(TokenizerOptions, config), template)


def _plans(ctx: PlanContext) -> list[TokenizerPlan]:
    config = ctx.section("tokenizer", TokenizerConfig)
    if not (config.repo or config.path or config.tiktoken or config.char):
        config = dataclasses.replace(config, repo=DEFAULT_TOKENIZER)
    if "tokenizer" not in ctx.mistakes.entries:
        with ctx.mistakes.noting("tokenizer"):  # records an error, and goes on below
            plan = plan_tokenizer("tokenizer", config, ctx.pins)
            return [dataclasses.replace(plan, students_template=_students_template(config, ctx))]
    # A stand-in lets the other stages be planned, so that their mistakes are found too.
    return [TokenizerPlan(Pinned("tokenizer"), TokenizerOptions(char=True))]


def _students_template(config: TokenizerConfig, ctx: PlanContext) -> TemplateConfig | None:
    """Return the template that students are trained in, if it may need new tokens and the user allows them.

    Only a student can be given new tokens. Without one, the data is for models that know the tokenizer as it is.
    """
    template = ctx.section("template", TemplateConfig)
    may_need_tokens = not template.jinja or MARK.search(template.jinja)
    if ctx.names("students") and may_need_tokens and config.add_special_tokens != []:
        return TemplateConfig(jinja=template.jinja, args=template.args)
    return None


def workspace_tokenizer(ctx: PlanContext) -> TokenizerPlan:
    """Return the plan for the tokenizer of the training data, without the tokens that only students gain."""
    return dataclasses.replace(ctx.plans_of(TokenizerPlan)[0], students_template=None)


def _with_turn_tokens(plan: TokenizerPlan, ctx: RunContext) -> tuple[Tokenizer, list[str]]:
    """Return the plan's tokenizer, and the tokens that it has gained for students to stop on."""
    tokenizer, gained = resolve_tokenizer(plan, ctx), list[str]()
    # A template's other endings, such as a call's, may show only once the first is a token.
    while plan.students_template and (missing := missing_turn_tokens(tokenizer, plan.students_template)):
        gained += missing
        added = [*(plan.options.add_special_tokens or ()), *gained]
        options = dataclasses.replace(plan.options, add_special_tokens=added)
        tokenizer = resolve_tokenizer(dataclasses.replace(plan, options=options), ctx)
    return tokenizer, gained


def save_tokenizer(plan: TokenizerPlan, ctx: RunContext) -> None:
    """Copy the resolved tokenizer to data/tokenizer."""
    tokenizer, gained = _with_turn_tokens(plan, ctx)
    with write_artifact(ctx, "tokenizer") as draft:
        for name in tokenizer.manifest.files:
            shutil.copyfile(tokenizer.file(name), draft.path / name)
        draft.manifest = TokenizerManifest(
            fingerprint=tokenizer.fingerprint, vocab_size=tokenizer.vocab_size, turn_tokens=gained or msgspec.UNSET
        )
    if gained:
        say(f"tokenizer: added {' and '.join(gained)}, so that a student has a token to stop on")
    template = "a" if tokenizer.spec.chat_templates else "no"
    say(
        f"tokenizer: {tokenizer.vocab_size:,} tokens, {template} chat template, "
        f"fingerprint {tokenizer.fingerprint[:12]} → {ctx.shown('tokenizer')}"
    )


def require_workspace_vocabulary(key: str, own: TokenizerPlan | None, ctx: PlanContext, remedy: str = "") -> None:
    """Refuse a teacher or a student whose token ids differ from the data's, before any data is prepared.

    `own` is the model's tokenizer. This check only saves time: each pair is tried once in a workspace, and is let
    through if its files cannot be fetched. The `logits` and `train` stages always compare the two.
    `remedy` is added to the error's advice.
    """
    data = workspace_tokenizer(ctx)
    if not own or "tokenizer" in ctx.mistakes.entries or (own.origin.repo and own.origin.commit == data.origin.commit):
        return
    compared = ctx.run_context.work / "tokenizers" / digest([dataclasses.asdict(data), dataclasses.asdict(own)])
    if not compared.exists():
        _compare(key, data, own, ctx.run_context, remedy)
        write_atomic(compared, b"")


def _compare(key: str, data: TokenizerPlan, own: TokenizerPlan, ctx: RunContext, remedy: str) -> None:
    try:
        if (vocabulary := _vocabulary(data, ctx)) and vocabulary == _vocabulary(own, ctx):
            return
        ours, theirs = resolve_tokenizer(data, ctx), resolve_tokenizer(own, ctx)
    except KilnError:  # a teammate who only pulls results may not have the model, or access to it
        return
    ours.require_same_ids(theirs, key, remedy)


def _vocabulary(plan: TokenizerPlan, ctx: RunContext) -> object:
    """Read the vocabulary and added tokens from tokenizer.json, without transformers. Return None if that fails."""
    if not (plan.origin.repo or "tokenizer.json" in plan.origin.files):
        return None
    try:
        graph = json.loads((ctx.locate(plan.origin, ["tokenizer.json"]) / "tokenizer.json").read_bytes())
        return graph["model"]["vocab"], [(token["id"], token["content"]) for token in graph["added_tokens"]]
    except (OSError, ValueError, LookupError, TypeError):
        return None


STAGE = Stage(
    name="tokenizer",
    version=2,
    folder="tokenizer",
    plan_type=TokenizerPlan,
    plans=_plans,
    run=save_tokenizer,
    optional_outputs=("tokenizer.json", "ranks.tiktoken"),
)
