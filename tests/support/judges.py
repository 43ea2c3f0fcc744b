"""A tiny random judge, and the score that a plain forward pass gives."""

import torch

from support.architectures import plain_logits
from support.models import char_ids, load

OPTIONS = {"1": 1, "2": 2, "5": 5}


def judge(path, **options):
    rubric = {"prompt": "Rate {{ prompt }}: {{ output }}=", "options": OPTIONS, "mode": "raw", "min_mass": 0}
    return {"path": path, **rubric, **options}


def plain_score(path, question):
    probs = plain_logits(load(path), char_ids(question))[-1].softmax(0)[char_ids("".join(OPTIONS))]
    return float(probs @ torch.tensor([*OPTIONS.values()], dtype=torch.float32) / probs.sum())
