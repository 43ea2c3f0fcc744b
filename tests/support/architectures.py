"""Tiny random models, and the plain forward pass that results are compared with."""

import numpy as np
import torch

from benchmarks.architectures import ARCHITECTURES, MULTIMODAL, ROUTES, VOCAB, WINDOW, build

__all__ = ["ARCHITECTURES", "MULTIMODAL", "ROUTES", "VOCAB", "WINDOW", "build", "plain_greedy", "plain_logits"]


@torch.no_grad()
def plain_logits(model, tokens):
    return model(torch.tensor(np.asarray(tokens, np.int64), device=model.device)[None]).logits[0].float().cpu()


def plain_greedy(model, prompt, count, end=None):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and end not in tokens[len(prompt) :]:
        tokens.append(int(plain_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
