"""Saves the workspace's tokenizer, so that later stages need neither the Hub nor torch."""

import shutil

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tokenizer import TokenizerManifest
from tokenkiln.config.plans import TokenizerPlan
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.util.terminal import say


def save_tokenizer(plan: TokenizerPlan, site: Site) -> None:
    tokenizer = resolve_tokenizer(plan, site)
    with writing(site, "tokenizer") as draft:
        for name in tokenizer.manifest.files:
            shutil.copyfile(tokenizer.file(name), draft.path / name)
        draft.manifest = TokenizerManifest(fingerprint=tokenizer.fingerprint, vocab_size=tokenizer.vocab_size)
    template = "a" if tokenizer.spec.chat_templates else "no"
    say(
        f"tokenizer: {tokenizer.vocab_size:,} tokens, {template} chat template, "
        f"fingerprint {tokenizer.fingerprint[:12]} → {site.shown('tokenizer')}"
    )
