"""Opens the engine that a model's entry names."""

from contextlib import AbstractContextManager
from pathlib import Path

from tokenkiln.artifacts.folder import AnyArtifact
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import ModelPlan
from tokenkiln.engines import resident
from tokenkiln.engines.base import Engine
from tokenkiln.engines.vllm_process import OwnServer, find_program, serving
from tokenkiln.tokenization.tokenizer import Tokenizer


def open_engine(
    plan: ModelPlan, site: Site, tokenizer: Tokenizer | None, *, reference: bool = False, on_ray: bool = False
) -> Engine:
    """Make the model's engine, without loading its weights yet. Only a hosted model needs no `tokenizer`.

    With `reference`, transformers runs no fast path. With `on_ray`, it generates on Ray's workers.
    """
    if plan.serving and plan.serving.engine == "openai":
        from tokenkiln.engines.chat import OpenAIEngine

        return OpenAIEngine(plan, site)
    # These import torch, which a hosted model does without.
    from tokenkiln.engines.cluster import RayEngine
    from tokenkiln.engines.loading import load_config
    from tokenkiln.engines.local import LocalEngine
    from tokenkiln.engines.reference import ReferenceEngine

    output = AnyArtifact(site.input(*plan.output)) if plan.output else None

    def own_folder(weights: bool) -> Path:
        if not output:
            return site.locate_model(plan.origin, weights)
        for name in output.manifest.files:  # the weights are large, so they are checked only when they are loaded
            if name.startswith("model/") and (weights or not name.endswith(".safetensors")):
                output.file(name)
        return output.path / "model"

    def locate(weights: bool) -> Path:
        return site.locate_model(plan.base, weights) if plan.base else own_folder(weights)

    identity = [plan.identity, output and output.manifest.checksum]
    if not plan.serving:
        adapter = own_folder(True) if plan.base else None
        local = (ReferenceEngine if reference else LocalEngine)(plan, locate, site.runtime, adapter, identity)
        return RayEngine(plan, site, local.context) if on_ray else local
    from tokenkiln.engines.vllm import VllmEngine

    assert tokenizer
    vocab_size = load_config(plan, locate(False)).get_text_config().vocab_size
    if site.runtime.servers:
        return VllmEngine(plan, site, tokenizer, vocab_size)

    def start_server() -> AbstractContextManager[OwnServer]:
        program = find_program(plan.origin.key, site)  # before the weights are downloaded
        return serving(program, plan, site, locate(True), own_folder(True) if plan.base else None, vocab_size)

    return VllmEngine(plan, site, tokenizer, vocab_size, resident.loaded([identity, site.runtime], start_server))
