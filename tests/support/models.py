"""Models on disk, over the character tokenizer."""

import io
import json

import sentencepiece
import torch
from transformers import AutoModelForCausalLM

from support.architectures import VOCAB, build
from support.kiln import pairs
from tokenkiln.chat.tokenizer_loading import _characters


def save_tiny(folder, model=None):
    (model or build()).save_pretrained(folder)
    backend = _characters()
    backend.add_special_tokens(["<|pad|>", "<|endoftext|>"])
    backend.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return str(folder)


def save_sentencepiece(folder):
    """A small SentencePiece model, and the name of its class."""
    model = io.BytesIO()
    texts = (f"{row['prompt']}{row['answer']} Hello" for row in pairs(200))
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=model, **options)
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def scripted(following):
    """A model whose next token is following[current token], and otherwise the end token."""
    model = build(hidden_size=104, num_hidden_layers=1, tie_word_embeddings=False)
    with torch.no_grad():
        for parameter in model.model.layers.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(VOCAB, 104))
        model.lm_head.weight.zero_()
        for token in range(VOCAB):
            model.lm_head.weight[following.get(token, 1), token] = 2
    return model


def char_ids(text):
    return _characters().encode(text).ids


def digit_writer():
    """After a prompt that ends in "?" it writes one of 1, 2 and 3, and then goes on with "!" or ends, all at random."""
    model = scripted({})
    (ask, one, two, three, more), weight = char_ids("?123!"), model.lm_head.weight
    with torch.no_grad():
        weight[1, ask] = 0
        weight[[one, two, three], ask] = 2
        weight[more, [one, two, three, more]] = 1.95
    return model
