"""Tiny teachers with templates and tokenizers of their own, and what transformers alone makes of them."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from support.architectures import build, plain_logits
from support.models import load

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|turn|>", "<|done|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OWN = (
    "{{ greeting }}{% for m in messages %}<|turn|>{{ m.role | upper }}:\n{{ m.content | trim }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>ASSISTANT:\n{% endif %}"
)
_TEXT = "The kiln dries the clay slowly, and the potter waits there. 12 13 120 def fire():\n    return 1250 "


def bpe(size=270, special=SPECIAL):
    """A byte-level tokenizer. Two sizes give two vocabularies."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([_TEXT], trainer)
    return backend


def save_teacher(folder, template=OWN, backend=None, ends=(), model=None):
    """A random model. `ends` are the tokens that its generation config stops on, beside <|endoftext|>."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend or bpe(), eos_token="<|endoftext|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return with_model(folder, len(tokenizer), tokenizer.convert_tokens_to_ids(["<|endoftext|>", *ends]), model)


def with_model(folder, vocab_size, end_ids, model=None):
    (model or build(vocab_size=vocab_size, hidden_size=32)).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    return str(folder)


class Plain:
    """A teacher's folder, as transformers loads it."""

    def __init__(self, folder):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(folder), load(folder)

    def prompt(self, messages, **args):
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **args)
        return self.encode(text)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def probs(self, prompt, answer):
        """The distribution over each of the answer's tokens, and over the one after them."""
        logits = plain_logits(self.model, [*prompt, *answer])[len(prompt) - 1 :, : len(self.tokenizer)]
        return logits.double().softmax(1).numpy()

    def merged(self, probs, ends, terminator):
        ids, probs = self.tokenizer.convert_tokens_to_ids([terminator, *ends]), probs.copy()
        probs[:, ids[0]] += probs[:, ids[1:]].sum(1)
        probs[:, ids[1:]] = 0
        return probs


def as_matrix(rows, vocab_size):
    """An example's stored distributions, with a column for each id."""
    matrix = np.zeros((len(rows), vocab_size))
    matrix[np.repeat(np.arange(len(rows)), rows.counts), rows.flat_ids] = np.exp(rows.flat_logprobs)
    return matrix
