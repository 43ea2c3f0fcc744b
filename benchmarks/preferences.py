"""A judge beside a batched transformers loop, and an epoch of DPO beside TRL's DPOTrainer.

python -m benchmarks.preferences [judge] [dpo]

Both are SmolLM2-135M in float32. Each side of `dpo` runs in a process of its own, with AdamW and no activation
checkpointing. Linux only, since it reads the kernel's record of peak memory.
"""

import csv
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.common import SMALL, data, run_stages, timed, workspace, write_rows
from benchmarks.training import in_a_process, measured
from tokenkiln import Workspace
from tokenkiln.evaluation.judges.judging import Judging
from tokenkiln.models import resident
from tokenkiln.training.pair_trainer import PairTrainer

_ANSWERS, _ANSWER_TOKENS, _RUBRIC_TOKENS, _PAIRS = 200, 50, 400, 200
_OPTIONS = {"No": 0, "Yes": 1}


def _loop(model: Any, tokenizer: Any, questions: list[str], batch_size: int) -> list[float]:
    """Batches of similar lengths, padded on the left, with the head at the last position alone."""
    ids = [[tokenizer.encode(space + option)[0] for space in ("", " ")] for option in _OPTIONS]
    order, scores = sorted(range(len(questions)), key=lambda i: len(questions[i])), {}
    for start in range(0, len(order), batch_size):
        chats = [[{"role": "user", "content": questions[i]}] for i in order[start : start + batch_size]]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        with torch.inference_mode():
            logits = model(**batch, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, -1]
        probs = logits.softmax(1)[:, torch.tensor(ids)].sum(2)
        scores |= zip(order[start:], (probs[:, 1] / probs.sum(1)).tolist(), strict=False)
    return [scores[i] for i in range(len(questions))]


def judge(root: Path) -> None:
    """The rubric is a stretch of an article and a question. The answers are the starts of Alpaca's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL, padding_side="left")

    def start_of(text: str, tokens: int) -> str:
        return tokenizer.decode(tokenizer.encode(text)[:tokens]).strip()

    article = json.loads(data("web/wiki_demo.jsonl").read_text().splitlines()[0])["text"]
    rubric = f"{start_of(article, _RUBRIC_TOKENS - 15)}\n\nIs this answer as well written as that? Say Yes or No.\n\n"
    outputs = (row["output"] for row in json.loads(data("alpaca/alpaca_en_demo.json").read_bytes()))
    answers = list(dict.fromkeys(start_of(text, _ANSWER_TOKENS) for text in outputs if len(text) > 300))[:_ANSWERS]
    questions = [rubric + answer for answer in answers]
    entry = {"repo": SMALL, "prompt": "{{ rubric }}{{ output }}", "options": _OPTIONS, "min_mass": 0}
    rows = write_rows(root / "rows.jsonl", ({"text": answer, "rubric": rubric} for answer in answers))
    params = {"sources": {"s": {"path": rows, "format": "text", "check": {"score": "judge", "judge": entry}}}}
    planned = run_stages(root, params)
    with resident.keeping_models(), Judging(planned.plans["format", "s"].judge, planned.ctx, ("formatted", "s")) as own:
        own.judge(lambda: ["This loads the model."])
        seconds, _ = timed(lambda: own.judge(lambda: questions))
        ours = list(own.scores().values())
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    for size in (4, 16):
        taken, theirs = timed(lambda size=size: _loop(model, tokenizer, questions, size))
        apart = np.abs(np.array(ours) - theirs).max()
        print(
            f"judge: batches of {size} {taken:.1f} s, ours {seconds:.1f} s, {taken / seconds:.1f}x, {apart:.1g} apart"
        )


def _trl_side(side: str, root: str) -> None:
    """TRL computes the reference while its trainer is made, which is not timed."""
    import datasets
    from trl import DPOConfig, DPOTrainer

    rows = datasets.Dataset.from_json(f"{root}/pairs.jsonl", cache_dir=root)
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    options |= {"save_strategy": "no", "num_train_epochs": 1, "precompute_ref_log_probs": True}
    config = DPOConfig(tempfile.mkdtemp(dir=root), per_device_train_batch_size=int(side.split("_")[1]), **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    trainer = DPOTrainer(model, args=config, train_dataset=rows)
    measured(lambda: timed(trainer.train)[0])


def _our_side(side: str, root: str) -> None:
    """The `train` stage, timed from the end of its reference pass to the end of its last step."""
    compute, train, marks = PairTrainer._compute_reference, PairTrainer.train, []

    def computing(trainer: Any) -> None:
        compute(trainer)
        marks.append(time.perf_counter())

    def training(trainer: Any, **options: Any) -> None:
        print(f"  {train(trainer, **options).global_step} steps", file=sys.stderr)
        marks.append(time.perf_counter())

    PairTrainer._compute_reference, PairTrainer.train = computing, training
    params = json.loads(Path(root, "params.yaml").read_text())
    measured(lambda: run_stages(Path(root), params, "train") and marks[1] - marks[0])


def dpo(root: Path) -> None:
    """TruthfulQA's questions, each with its best answer and its best wrong one. A step has about 8 pairs."""
    with data("eval/TruthfulQA.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))[::3][:_PAIRS]
    roles = {"prompt": ("user", "Question"), "chosen": ("assistant", "Best Answer")}
    roles["rejected"] = ("assistant", "Best Incorrect Answer")
    pairs = ({name: [{"role": role, "content": row[key]}] for name, (role, key) in roles.items()} for row in rows)
    params = {
        "sources": {"s": {"path": write_rows(root / "pairs.jsonl", pairs), "format": "preference"}},
        "pack": {"seq_len": 600, "val_fraction": 0},
        "students": {"u": {"repo": SMALL, "loss": "dpo", "rows_per_step": 1}},
    }
    run_stages(root, params, "tokenizer", "download", "generate", "format", "pack", "assign")
    examples = Workspace(root).examples("s").manifest
    print(f"dpo: {examples.examples // 2} pairs, {examples.tokens:,} tokens, {examples.targets:,} targets")
    in_a_process("benchmarks.preferences", "_trl_side", "trl_8", str(root))
    in_a_process("benchmarks.preferences", "_our_side", "tokenkiln", str(root))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (judge, dpo)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[name](folder)
