"""Load a student's starting model, with its new tokens, end tokens and adapter, and save the trained student."""

import shutil
from pathlib import Path
from typing import Any

import torch

from tokenkiln.chat.codec import ChatCodec
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_loading import require_same_tokenizer
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import to_json
from tokenkiln.models.generation import own_end_ids
from tokenkiln.models.inference.model import context_length
from tokenkiln.models.loading import load_config, load_weights, merge_adapter, pick_dtype, quantisation, with_adapter
from tokenkiln.prepare.records import SPLITS, Packed
from tokenkiln.training.config import TrainPlan

_USUAL_RANK = 16


def load_student(plan: TrainPlan, ctx: RunContext, tokenizer: Tokenizer, packed: Packed, device: torch.device) -> Any:
    """Load the model to train, after checking that its tokenizer and its context fit the packed data."""
    key, origin, lora = plan.model.origin.key, plan.model.origin, plan.training.lora
    own = require_same_tokenizer(tokenizer, plan.tokenizer, ctx, key)
    folder = ctx.locate_model(plan.model.base or origin)
    config = load_config(plan.model, folder)
    longest = min(packed.manifest.seq_len, max(packed.index(split)["length"].max(initial=0) for split in SPLITS))
    if longest > context_length(config):
        raise KilnError(f"{key}: its context is {context_length(config):,} tokens. Lower pack.seq_len to that.")
    # Trained weights stay float32, or small updates would be rounded away. Frozen ones need not.
    dtype = torch.float32 if lora is None else pick_dtype(plan.model.loading.dtype, device)
    model = load_weights(plan.model, folder, dtype, device if quantisation(config) else None)
    if lora is None and getattr(model, "is_quantized", False):
        raise KilnError(f"{key}: a quantised model can be trained only through an adapter. Set {key}.lora: {{r: 16}}.")
    if plan.model.base and lora is not None:
        return _continued(plan, model, ctx, tokenizer, own)
    if plan.model.base:
        model = merge_adapter(with_adapter(key, model, ctx.locate_model(origin))).requires_grad_()
    new = _add_tokens(key, model, tokenizer, own)
    unused_ends = _set_ends(plan, model, ctx, tokenizer)
    return model if lora is None else _with_lora(plan, model, sorted({*new, *unused_ends}))


@torch.no_grad()
def _add_tokens(key: str, model: Any, tokenizer: Tokenizer, own: Tokenizer | None) -> range:
    """Give the model the data's added tokens, each as the mean of the tokens that spelt it. Return their ids."""
    size = len(model.get_input_embeddings().weight)
    known = min(size, own.vocab_size) if own else size
    new = range(known, tokenizer.vocab_size)
    if not tokenizer.control_ids.issuperset(new):
        raise KilnError(f"{key}: it has {known:,} tokens, and the data's tokenizer has {tokenizer.vocab_size:,}.")
    if tokenizer.vocab_size > size:
        model.resize_token_embeddings(tokenizer.vocab_size, mean_resizing=False)
    head = model.get_output_embeddings()
    for token in new:
        spelling = (
            [piece for piece in own.backend.encode_text(tokenizer.decode([token]), False) if piece < known]
            if own
            else []
        )
        for table in (model.get_input_embeddings().weight, head.weight, head.bias):
            if table is not None:
                table[token] = (table[spelling] if spelling else table[:known]).float().mean(0)
    return new


def _set_ends(plan: TrainPlan, model: Any, ctx: RunContext, tokenizer: Tokenizer) -> set[int]:
    """Make the model's `generate` stop where the trained turns do. Return the ids on which it did not stop before."""
    stops: frozenset[str] = frozenset()
    if plan.template.jinja or "default" in tokenizer.spec.chat_templates:
        stops = ChatCodec(tokenizer, plan.template).stop_strings()
    trained = [tokenizer.controls[stop].id for stop in sorted(stops) if stop in tokenizer.controls]
    before = own_end_ids(plan.model, plan.tokenizer, ctx)
    model.generation_config.eos_token_id = list(dict.fromkeys([*trained, tokenizer.eos_id, *before]))
    model.generation_config.pad_token_id = tokenizer.pad_id
    model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id[0]
    return set(trained) - set(before) if before else set()


def _with_lora(plan: TrainPlan, model: Any, tokens: list[int]) -> Any:
    """Add a new LoRA adapter. It also trains the embeddings of `tokens`, which the model has never written."""
    from peft import LoraConfig, get_peft_model

    given = plan.training.lora or {}
    rank = given.get("r", _USUAL_RANK)
    options = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    if tokens and not given.get("modules_to_save"):
        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = embedding.weight is head.weight
        options["trainable_token_indices"] = tokens if tied else {names[embedding]: tokens, names[head]: tokens}
    wanted = given.get("target_modules")
    for target in wanted if isinstance(wanted, list) else ():  # peft objects only if none of them is there
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            raise KilnError(f'{plan.model.origin.key}.lora: the model has no layer "{target}" for target_modules.')
    try:
        return get_peft_model(model, LoraConfig(**options | given))
    except (ValueError, TypeError) as error:
        raise KilnError(f"{plan.model.origin.key}.lora: {error}") from None


def _continued(plan: TrainPlan, base: Any, ctx: RunContext, tokenizer: Tokenizer, own: Tokenizer | None) -> Any:
    """Load the adapter that a LoRA student starts from, to train it further."""
    key = plan.model.origin.key
    model = with_adapter(key, base, ctx.locate_model(plan.model.origin), trainable=True)
    for name, value in (plan.training.lora or {}).items():
        has = getattr(model.active_peft_config, name, None)
        if has != (set(value) if isinstance(has, set) and isinstance(value, list) else value):
            raise KilnError(
                f"{key}.lora.{name}: the adapter that it starts from has {has!r}. Write lora: {{}} to keep that."
            )
    if tokenizer.vocab_size > (own.vocab_size if own else base.config.get_text_config().vocab_size):
        raise KilnError(f"{key}: the adapter that it starts from cannot take new tokens. Start from a merged model.")
    _set_ends(plan, base, ctx, tokenizer)
    return model


def save_student(plan: TrainPlan, ctx: RunContext, model: Any, weights: dict[str, Any], folder: Path) -> None:
    """Save the trained weights, or only the adapter, in the form that transformers and peft load."""
    model.config.use_cache = True
    if plan.training.lora is None:
        model.save_pretrained(folder, state_dict=weights)
        return
    base, adapter = plan.model.base or plan.model.origin, model.active_peft_config
    # Left alone, peft would name a folder on this machine, and write its sets in an order that changes with every run.
    adapter.base_model_name_or_path, adapter.revision = plan.base_name, base.commit
    for name, value in list(vars(adapter).items()):
        if isinstance(value, set):
            setattr(adapter, name, sorted(value))
    published = load_config(plan.model, ctx.locate_model(base)).get_text_config().vocab_size
    resized = model.config.get_text_config().vocab_size != published
    model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=resized)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    model.generation_config.save_pretrained(folder)


def _standalone_templates(template: TemplateConfig, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the chat templates that a student was trained on, with our settings written into them."""
    names = [name for name in template.args if name.isidentifier()]
    start = "".join(f"{{% set {name} = {name} if {name} is defined else {template.args[name]!r} %}}" for name in names)
    if template.add_bos and tokenizer.bos_id is not None:
        start += "{{ bos_token }}"
    elif start:
        start += "{{ '' }}"  # Jinja would drop a newline that follows a block
    sources = {"default": template.jinja} if template.jinja else tokenizer.spec.chat_templates
    return {name: start + source for name, source in sources.items()}


def save_for_transformers(tokenizer: Tokenizer, folder: Path, template: TemplateConfig) -> None:
    """Save a tokenizer and its template for `AutoTokenizer`, unless it is a tiktoken encoding with no such form."""
    if "tokenizer.json" not in tokenizer.manifest.files:
        return
    shutil.copyfile(tokenizer.file("tokenizer.json"), folder / "tokenizer.json")
    templates = _standalone_templates(template, tokenizer)
    named = [{"name": name, "template": source} for name, source in templates.items()]
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **tokenizer.named_tokens,
        "chat_template": named if templates.keys() - {"default"} else templates.get("default"),
    }
    (folder / "tokenizer_config.json").write_bytes(to_json(config))
