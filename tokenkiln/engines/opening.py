"""From a plan to the engine that it names."""

from contextlib import AbstractContextManager
from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.students import TrainedStudent
from tokenkiln.config.plans import ModelPlan
from tokenkiln.engines import resident
from tokenkiln.engines.base import Engine
from tokenkiln.engines.loading import load_config
from tokenkiln.engines.local import LocalEngine
from tokenkiln.engines.reference import ReferenceEngine
from tokenkiln.engines.vllm_process import OwnServer, find_program, serving
from tokenkiln.tokenization.tokenizer import Tokenizer


def open_engine(
    plan: ModelPlan, site: Site, tokenizer: Tokenizer, student: TrainedStudent | None = None, reference: bool = False
) -> Engine:
    """`student` holds the weights if the pipeline trained them. With `reference`, transformers runs no fast path."""

    def own_folder(weights: bool) -> Path:
        if not student:
            return site.locate_model(plan.origin, weights)
        for name in student.manifest.files:  # the weights are large, so they are checked only when they are loaded
            if name.startswith("model/") and (weights or not name.endswith(".safetensors")):
                student.file(name)
        return student.path / "model"

    def locate(weights: bool) -> Path:
        return site.locate_model(plan.base, weights) if plan.base else own_folder(weights)

    identity = [plan.identity, student and student.manifest.checksum]
    if not plan.serving:
        adapter = own_folder(True) if plan.base else None
        return (ReferenceEngine if reference else LocalEngine)(plan, locate, site.runtime, adapter, identity)

    from tokenkiln.engines.vllm import VllmEngine

    vocab_size = load_config(plan, locate(False)).get_text_config().vocab_size
    if site.runtime.servers:
        return VllmEngine(plan, site, tokenizer, vocab_size)

    def start_server() -> AbstractContextManager[OwnServer]:
        program = find_program(plan.origin.key, site)  # before the weights are downloaded
        return serving(program, plan, site, locate(True), own_folder(True) if plan.base else None, vocab_size)

    return VllmEngine(plan, site, tokenizer, vocab_size, resident.loaded([identity, site.runtime], start_server))
