"""A model that says what a script tells it to: as a custom generator, as a vLLM server, or as a hosted model."""

import json

from transformers import PreTrainedTokenizerFast

from support.templates import EOS, byte_tokenizer
from support.vllm import Vllm

GENERATOR = """
import json

def make(file):
    script = json.load(open(file))

    def say(request, prompt):
        return next(ids for name, ids in script.items() if name in request.decode(prompt))[: request.max_new_tokens]

    return lambda request: [{"tokens": say(request, prompt)} for prompt in request.prompts]
"""


class Speaker(Vllm):
    """It answers a prompt that holds "Case NAME?" with script[NAME]. As a hosted model, a character is a token."""

    def __init__(self, script):
        super().__init__(model=object(), max_model_len=4096)
        self.script = {f"Case {name}?" if name else "": text for name, text in script.items()}
        self.limit, self.tokenizer = 10**6, byte_tokenizer()

    def __exit__(self, *_):
        """Closing the socket alone would leave the server's thread spinning on it, through all later tests."""
        self.stop()

    def decode(self, ids):
        return self.tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)

    def ids(self, text):
        return self.tokenizer.encode(text + EOS).ids

    def _said(self, prompt):
        return next((text for name, text in self.script.items() if name in prompt), "")

    def complete(self, body):
        if "messages" not in body:
            return super().complete(body)
        self.bodies.append(body)
        if (limit := body.get("max_tokens", self.limit)) > self.limit:
            return 400, "max_tokens is too large"
        said = text = self._said(body["messages"][-1]["content"])[:limit]
        for stop in body.get("stop", ()):
            text = text.partition(stop)[0]
        choice = {
            "message": {"content": text},
            "finish_reason": "length" if len(text) == len(said) == limit else "stop",
        }
        return 200, {"choices": [choice], "usage": {"completion_tokens": len(text)}}

    def _rows(self, prompt, k):
        return [None, *({str(token): {"logprob": -1.0}} for token in prompt[1:])]

    def _tokens(self, prompt, body):
        """Go on from as much of the script as the prompt ends with."""
        script, tokens = self.ids(self._said(self.decode(prompt))), []
        done = next((count for count in range(len(script), 0, -1) if prompt[-count:] == script[:count]), 0)
        for token in script[done:][: body["max_tokens"]]:
            tokens.append(token)
            if token in body["stop_token_ids"] or any(stop in self.decode(tokens) for stop in body["stop"]):
                return {"token_ids": tokens, "finish_reason": "stop"}
        return {"token_ids": tokens, "finish_reason": "length"}


def speaking_params(kiln, speaker, engine, template):
    """The settings of a workspace whose model `m` is this speaker."""
    speaker.tokenizer, folder = byte_tokenizer(template), kiln.root / "speaker"
    saved = PreTrainedTokenizerFast(
        tokenizer_object=speaker.tokenizer, eos_token=EOS, bos_token="<s>", chat_template=template or None
    )
    saved.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": len(saved)}))
    kiln.write("speaking.py", GENERATOR)
    kiln.write("speaking.json", json.dumps({name: speaker.ids(text) for name, text in speaker.script.items()}))
    model = {
        "generator": {
            "tokenizer": {"path": "speaker"},
            "generator": {"_target_": "speaking.make", "file": str(kiln.root / "speaking.json")},
        },
        "vllm": {"path": "speaker", "engine": "vllm", "served_as": "tiny"},
        "openai": {"engine": "openai", "served_as": "tiny"},
    }[engine]
    return {
        "tokenizer": {"char": True},
        "template": "chatml",
        "models": {"m": model},
        "runtime": {"servers": [speaker.url]},
    }
