"""Load a student's starting model, with its new tokens, end tokens and adapter, and save the trained student."""

import shutil
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.same_tokenizer import require_same_tokenizer
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.turn_tokens import end_of_turn_ids
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import to_json
from tokenkiln.models.generation import model_end_ids, own_end_ids
from tokenkiln.models.inference.model import context_length
from tokenkiln.models.loading import (
    grow_vocabulary,
    load_config,
    load_weights,
    merge_adapter,
    pick_dtype,
    quantisation,
    with_adapter,
)
from tokenkiln.preparation.records import SPLITS, PackedData
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.lora import untrained_rows, with_earlier_adapter, with_new_adapter
from tokenkiln.training.probes import find_towers

_TOKENS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Student:
    """A model to train, with all that saving it needs, so that nothing has to be read once it is trained."""

    plan: TrainPlan
    model: Any
    tokenizer: Tokenizer
    generation: Any  # its GenerationConfig, which the model itself holds only in part
    is_resized: bool  # whether its embedding has more rows than the published one
    towers: list[str]  # its parts that no text reaches, which are frozen

    def save(self, weights: dict[str, Any], folder: Path) -> None:
        """Save the trained weights, or only the adapter, in the form that transformers and peft load."""
        model = self.model
        model.config.use_cache = True
        if self.plan.training.lora is None:
            model.save_pretrained(folder, state_dict=weights)
        else:
            self._save_adapter(weights, folder)
        self.generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
        save_for_transformers(self.tokenizer, folder, self.plan.template)

    def _save_adapter(self, weights: dict[str, Any], folder: Path) -> None:
        base, adapter = self.plan.model.base or self.plan.model.origin, self.model.active_peft_config
        # peft would name a folder on this machine, and write its sets in an order that changes with every run.
        adapter.base_model_name_or_path, adapter.revision = self.plan.base_name, base.commit
        for name, value in list(vars(adapter).items()):
            if isinstance(value, set):
                setattr(adapter, name, sorted(value))
        self.model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=self.is_resized)
        (folder / "README.md").unlink(missing_ok=True)  # an empty model card

    def rehearse_saving(self) -> None:
        """Save all but the large weights and throw that away, so that what cannot be saved is never trained."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.save({} if self.plan.training.lora is None else self.model.state_dict(), Path(folder))
            except (ValueError, TypeError, NotImplementedError) as error:
                raise KilnError(f"students.{self.plan.student}: it cannot be saved: {error}") from None


def checked_config(plan: TrainPlan, ctx: RunContext, packed: PackedData) -> Any:
    """Read the config of a student's starting model, and raise an error if it rules out this training."""
    key, training = plan.model.origin.key, plan.training
    config = load_config(plan.model, ctx.locate_model(plan.model.base or plan.model.origin, weights=False))
    longest = min(packed.manifest.seq_len, max(packed.index(split)["length"].max(initial=0) for split in SPLITS))
    if longest > context_length(config):
        raise KilnError(f"{key}: its context is {context_length(config):,} tokens. Lower pack.seq_len to that.")
    if training.quantize and quantisation(config):
        raise KilnError(f"{key}.lora.quantize: the checkpoint is quantised already. Remove this key.")
    if training.quantize and not find_spec("bitsandbytes"):
        raise KilnError(f"{key}.lora.quantize: it needs bitsandbytes. Run `pip install bitsandbytes`.")
    return config


def load_student(
    plan: TrainPlan, ctx: RunContext, tokenizer: Tokenizer, packed: PackedData, device: torch.device, is_sharded: bool
) -> Student:
    """Load the model to train, after checking that its tokenizer fits the packed data."""
    key, origin, training = plan.model.origin.key, plan.model.origin, plan.training
    folder = ctx.locate_model(plan.model.base or origin)
    config = load_config(plan.model, folder)
    published_size = config.get_text_config().vocab_size
    own = (
        tokenizer if plan.is_continued else require_same_tokenizer(tokenizer, plan.tokenizer, published_size, ctx, key)
    )
    # Trained weights stay float32, or small updates would be rounded away. Frozen ones need not.
    dtype = torch.float32 if training.lora is None else pick_dtype(plan.model.loading.dtype, device)
    # Weights go straight to the GPU, so that the host need not hold a copy for each process. FSDP moves its own.
    is_placed = quantisation(config) or training.quantize or (device.type == "cuda" and not is_sharded)
    model = load_weights(plan.model, folder, dtype, device if is_placed else None, training.quantize)
    if training.lora is None and getattr(model, "is_quantized", False):
        raise KilnError(f"{key}: a quantised model can be trained only through an adapter. Set {key}.lora: {{r: 16}}.")
    _keep_trainable_packing(model)
    if plan.model.base and training.lora is None:
        model = merge_adapter(with_adapter(key, model, ctx.locate_model(origin))).requires_grad_()

    own_ends, turn_ends = starting_end_ids(plan, ctx), end_of_turn_ids(tokenizer, plan.template)
    generation = _set_ends(model, [*turn_ends, tokenizer.eos_id, *own_ends], tokenizer.pad_id)
    bare, towers = model, find_towers(model)
    if plan.model.base and training.lora is not None:
        if tokenizer.vocab_size > (own.vocab_size if own else published_size):
            raise KilnError(f"{key}: its starting adapter cannot take new tokens. Start from a merged model.")
        written = [token for token in _markup_in(packed, tokenizer, only_targets=True) if token < published_size]
        unseen = untrained_rows(model, written)
        options = {} if plan.is_continued else training.peft_options  # planning has compared those
        model = with_earlier_adapter(key, model, ctx.locate_model(origin), options, unseen)
    else:
        new = _add_tokens(key, model, tokenizer, own)
        if training.lora is not None:
            markup = _markup_in(packed, tokenizer, only_targets=False)
            unseen = {*new, *untrained_rows(model, markup), *_foreign(markup, tokenizer, own, own_ends, turn_ends)}
            model = with_new_adapter(key, model, training.peft_options, unseen)
    for name in towers:  # with any adapters in them. DDP would wait for their gradients
        bare.get_submodule(name).requires_grad_(False)
    is_resized = model.config.get_text_config().vocab_size != published_size
    return Student(plan, model, tokenizer, generation, is_resized, towers)


def starting_end_ids(plan: TrainPlan, ctx: RunContext) -> list[int]:
    """Return the ids on which a student's starting model stops."""
    if plan.is_continued:
        return model_end_ids(ctx.locate_model(plan.model.origin))
    return own_end_ids(plan.model, plan.tokenizer, ctx)


def _keep_trainable_packing(model: Any) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, after which no gradient passes through them.

    On a CPU with bfloat16 units it does so at the first pass in evaluation mode, such as a probe's.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _markup_in(packed: PackedData, tokenizer: Tokenizer, only_targets: bool) -> list[int]:
    """Return the control tokens that the training examples hold, or that they have as targets."""
    tokens, mask, index = packed.tokens("train"), packed.mask("train"), packed.index("train")
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for first in range(0, len(tokens), _TOKENS_AT_ONCE):
        part = slice(first, first + _TOKENS_AT_ONCE)
        counts += np.bincount(tokens[part][mask[part] == 1] if only_targets else tokens[part], minlength=len(counts))
    if not only_targets:
        counts[packed.manifest.pad_id] -= len(tokens) - index["length"].sum()
    return [token for token in tokenizer.markup if counts[token] > 0]


def _foreign(
    markup: list[int], tokenizer: Tokenizer, own: Tokenizer | None, own_ends: list[int], turn_ends: list[int]
) -> list[int]:
    """Return the control tokens that a model's own files give no sign of it having learnt.

    A model knows the tokens of its own chat template, unless it does not stop where the trained turns end. Base models
    often ship their family's template.
    """
    own, ends = own or tokenizer, own_ends or [(own or tokenizer).eos_id]
    is_tuned = not turn_ends or not set(turn_ends).isdisjoint(ends)
    templates = "".join(own.spec.chat_templates.values()) if is_tuned else ""
    known = {*ends, own.bos_id, own.eos_id} - (set() if is_tuned else set(turn_ends))
    return [token for token in markup if token not in known and tokenizer.markup[token] not in templates]


@torch.no_grad()
def _add_tokens(key: str, model: Any, tokenizer: Tokenizer, own: Tokenizer | None) -> range:
    """Give the model the data's added tokens, each as the mean of the tokens that spelt it. Return their ids."""
    size = len(model.get_input_embeddings().weight)
    known = min(size, own.vocab_size) if own else size
    new = range(known, tokenizer.vocab_size)
    if not tokenizer.control_ids.issuperset(new):
        raise KilnError(f"{key}: it has {known:,} tokens, and the data's tokenizer has {tokenizer.vocab_size:,}.")
    if tokenizer.vocab_size > size:
        grow_vocabulary(model, tokenizer.vocab_size)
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


def _set_ends(model: Any, ends: list[int], pad_id: int) -> Any:
    """Make the model's `generate` stop on `ends`. Return its GenerationConfig, and leave the model only a bare one.

    transformers loads settings that it then refuses to save, such as a temperature without do_sample. vLLM reads
    them, so they are kept as they were published, and written without that check.
    """
    generation = model.generation_config
    generation.eos_token_id, generation.pad_token_id = list(dict.fromkeys(ends)), pad_id
    model.generation_config = GenerationConfig(eos_token_id=generation.eos_token_id, pad_token_id=pad_id)
    model.config.get_text_config().eos_token_id = ends[0]
    return generation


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
