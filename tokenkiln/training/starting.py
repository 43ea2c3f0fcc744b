"""Start a student from one that the pipeline has trained, and merge an adapter into the model that it changes."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig

from tokenkiln.core.context import RunContext
from tokenkiln.core.pins import Pinned
from tokenkiln.models.generation import model_end_ids
from tokenkiln.models.loading import load_weights, merge_adapter, with_adapter
from tokenkiln.models.ref import ModelRef
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.records import TrainedStudent


def starting_from(plan: TrainPlan, folder: Path, ctx: RunContext) -> tuple[TrainPlan, RunContext]:
    """Return a plan and a context in which the student's model is the trained one in `folder`.

    An adapter there changes the weights that the plan's first student started from.
    """
    key, published = f"students.{plan.student}", plan.model.base or plan.model.origin
    locations, base = {key: str(folder)}, None
    if (folder / "adapter_config.json").exists():
        base = replace(published, key=f"{key}.base")
        locations[base.key] = ctx.locations.get(published.key, str(ctx.root))
    model = ModelRef(Pinned(key), plan.model.loading, base=base)
    return replace(plan, model=model, tokenizer=None, is_continued=True), replace(
        ctx, locations=ctx.locations | locations
    )


def continuing(
    plan: TrainPlan, earlier: TrainedStudent, ctx: RunContext, scratch: Path
) -> tuple[TrainPlan, RunContext]:
    """Return `starting_from` an earlier student. For a new adapter, an old one is first merged into `scratch`."""
    earlier.check("model/")
    started = starting_from(plan, earlier.path / "model", ctx)
    if not started[0].model.base or plan.training.lora is None or plan.saves_adapter:
        return started
    shutil.rmtree(scratch, ignore_errors=True)
    save_merged(started[0].model, earlier.path / "model", scratch, started[1])
    return starting_from(plan, scratch, ctx)


def save_merged(
    model: ModelRef, adapter: Path, folder: Path, ctx: RunContext, dtype: torch.dtype = torch.float32
) -> None:
    """Write a student that loads by itself: the adapter in its folder, merged into the model's base weights."""
    merged = load_weights(model, ctx.locate_model(model.base or model.origin), torch.float32, None)
    if getattr(merged, "is_quantized", False):
        merged = merged.dequantize()  # merging into few bits would round the adapter away
    merged = merge_adapter(with_adapter(model.origin.key, merged, adapter))
    # The base's end token may differ from the one that the student was trained to end with.
    merged.config.get_text_config().eos_token_id = model_end_ids(adapter)[0]
    merged.generation_config = GenerationConfig()  # the student's file replaces it, and the base's may be unsavable
    merged.to(dtype).save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # safetensors makes files that only their owner can read
        shutil.copymode(folder / "config.json", file)
    for file in adapter.iterdir():
        if not file.name.startswith("adapter_"):
            shutil.copyfile(file, folder / file.name)
