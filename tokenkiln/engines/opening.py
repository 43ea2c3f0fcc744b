"""From a plan to the engine that it names."""

from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import ModelPlan
from tokenkiln.engines.base import Engine
from tokenkiln.engines.loading import load_config
from tokenkiln.engines.local import LocalEngine
from tokenkiln.engines.reference import ReferenceEngine
from tokenkiln.tokenization.tokenizer import Tokenizer


def open_engine(
    plan: ModelPlan, site: Site, tokenizer: Tokenizer, folder: Path | None = None, reference: bool = False
) -> Engine:
    """`folder` holds a model that the pipeline made itself. With `reference`, transformers runs no fast path."""

    def locate(weights: bool) -> Path:
        return site.locate_model(plan.base, weights) if plan.base else folder or site.locate_model(plan.origin, weights)

    if plan.serving:
        from tokenkiln.engines.vllm import VllmEngine

        config = load_config(plan, locate(False))
        return VllmEngine(plan, site, tokenizer, config.get_text_config().vocab_size)
    adapter = (folder or site.locate_model(plan.origin)) if plan.base else None
    return (ReferenceEngine if reference else LocalEngine)(plan, locate, site.runtime, adapter)
