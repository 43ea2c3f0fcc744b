"""Open the engine that a model's entry in params.yaml names."""

from contextlib import AbstractContextManager
from pathlib import Path

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import AnyArtifact
from tokenkiln.core.context import RunContext
from tokenkiln.models import resident
from tokenkiln.models.engine import Engine
from tokenkiln.models.ref import ModelRef
from tokenkiln.models.vllm_process import OwnServer, find_program, serving


def open_engine(
    plan: ModelRef, ctx: RunContext, tokenizer: Tokenizer | None, *, reference: bool = False, on_ray: bool = False
) -> Engine:
    """Make the model's engine, without loading its weights yet. Only a hosted model needs no `tokenizer`.

    With `reference`, transformers runs no fast path. With `on_ray`, it generates on Ray's workers.
    """
    if plan.serving and plan.serving.engine == "openai":
        from tokenkiln.models.openai import OpenAIEngine

        return OpenAIEngine(plan, ctx)
    # These import torch, which a hosted model does without.
    from tokenkiln.models.loading import load_config
    from tokenkiln.models.local import LocalEngine, ReferenceEngine
    from tokenkiln.models.ray import RayEngine

    output = AnyArtifact(ctx.input(*plan.output)) if plan.output else None

    def own_folder(weights: bool) -> Path:
        if not output:
            return ctx.locate_model(plan.origin, weights)
        for name in output.manifest.files:  # the weights are large, so they are checked only when they are loaded
            if name.startswith("model/") and (weights or not name.endswith(".safetensors")):
                output.file(name)
        return output.path / "model"

    def locate(weights: bool) -> Path:
        return ctx.locate_model(plan.base, weights) if plan.base else own_folder(weights)

    identity = [plan.identity, output and output.manifest.checksum]
    if not plan.serving:
        adapter = own_folder(True) if plan.base else None
        local = (ReferenceEngine if reference else LocalEngine)(plan, locate, ctx.runtime, adapter, identity)
        return RayEngine(plan, ctx, local.context) if on_ray else local
    from tokenkiln.models.vllm import VllmEngine

    assert tokenizer
    vocab_size = load_config(plan, locate(False)).get_text_config().vocab_size
    if plan.runs_elsewhere(ctx.runtime.servers):
        return VllmEngine(plan, ctx, tokenizer, vocab_size)

    def start_server() -> AbstractContextManager[OwnServer]:
        program = find_program(plan.origin.key, ctx)  # before the weights are downloaded
        return serving(program, plan, ctx, locate(True), own_folder(True) if plan.base else None, vocab_size)

    return VllmEngine(plan, ctx, tokenizer, vocab_size, resident.loaded([identity, ctx.runtime], start_server))
