"""An epoch trained as trees, beside release 0.1.0 and TRL, and an on-policy round beside TRL's GKDTrainer.

python -m benchmarks.trees [xquad] [turns] [alpaca] [on_policy]

Each side runs in a process of its own, in float32, with AdamW and no activation checkpointing.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PREPARE = ("tokenizer", "download", "generate", "format", "pack")
_PROMPTS, _NEW_TOKENS = 32, 64


def _options(root: str, **more: Any) -> dict[str, Any]:
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "learning_rate": 5e-5}
    quiet = {"report_to": "none", "save_strategy": "no", "output_dir": tempfile.mkdtemp(dir=root)}
    return usual | quiet | {"num_train_epochs": 1, "per_device_train_batch_size": 1} | more


def _epoch(side: str, root: str, name: str) -> tuple[float, int]:
    """Seconds and steps of `train`. This also runs on the release's code, and so imports only public names."""
    import transformers

    import tokenkiln

    model, data = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        tokenkiln.Workspace(root).dataset(),
    )
    if side.startswith("trl"):
        import datasets
        from trl import SFTConfig, SFTTrainer

        rows = datasets.load_from_disk(f"{root}/{side}")
        batch = {"per_device_train_batch_size": -(-len(rows) // len(data)), "padding_free": side == "trl_packed"}
        config = SFTConfig(packing=False, max_length=None, **_options(root, **batch))
        trainer = SFTTrainer(
            model, config, train_dataset=rows, processing_class=transformers.AutoTokenizer.from_pretrained(name)
        )
    else:
        trainer = tokenkiln.DistillationTrainer(
            model, transformers.TrainingArguments(**_options(root)), train_dataset=data
        )
    if side == "separate":  # the same attention, with no node shared
        from tokenkiln.models.inference import forest

        forest.shared_length, data.in_families = lambda *_: 0, lambda: data
    start = time.perf_counter()
    steps = trainer.train().global_step
    return time.perf_counter() - start, steps


def _gkd(side: str, root: str, name: str) -> tuple[float, int]:
    """Seconds and steps from loading both models to the last step."""
    import datasets
    import transformers
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    rows = datasets.Dataset.from_json(f"{root}/chats.jsonl", cache_dir=root)
    sampling = {"lmbda": 1.0, "beta": 1.0, "temperature": 1.0, "max_new_tokens": _NEW_TOKENS}
    config = GKDConfig(**sampling, **_options(root, per_device_train_batch_size=int(side.rpartition("_")[2])))
    start, tokenizer = time.perf_counter(), transformers.AutoTokenizer.from_pretrained(name)
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(each, dtype="float32") for each in (name, LARGE)
    )
    steps = GKDTrainer(student, teacher, config, train_dataset=rows, processing_class=tokenizer).train().global_step
    return time.perf_counter() - start, steps


def _round(side: str, root: str, name: str) -> tuple[float, int]:
    """Seconds and steps of the whole `train` stage, with its loading and saving."""
    from benchmarks.common import run_stages
    from tokenkiln.training import loop  # noqa: F401 - the other side's imports are not timed either

    start = time.perf_counter()
    run_stages(Path(root), json.loads(Path(root, "params.yaml").read_text()), "train")
    return time.perf_counter() - start, json.loads(Path(root, "data/students/u/metrics.json").read_text())["steps"]


def _compare(part: str, root: Path, model: str, sides: dict[str, str]) -> None:
    """Run each side's function, ours last, and print its time."""
    from benchmarks.common import REPO, release

    seconds = {}
    with release("bc41a28") as old:
        for side, function in sides.items():
            command = [sys.executable, "-P", __file__, "--side", function, side, str(root), model]
            variables = os.environ | {"PYTHONPATH": str(old if side == "0.1.0" else REPO)}
            output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
            seconds[side], steps = json.loads(output.splitlines()[-1])
            print(f"{part}, {side}: {seconds[side]:.1f} s, {steps} steps", flush=True)
    ours = seconds.pop("tokenkiln")
    print(f"{part}:", ", ".join(f"{taken / ours:.2f} times {side}" for side, taken in seconds.items()), flush=True)


def _prepare(root: Path, source: dict[str, Any], seq_len: int = 2048, **more: Any) -> None:
    from benchmarks.common import run_stages

    pack = {"seq_len": seq_len, "val_fraction": 0}
    run_stages(root, {"sources": {"s": source}, "pack": pack, "format": {"max_tokens": seq_len}} | more, *PREPARE)


def xquad(root: Path) -> None:
    """Every twentieth passage. TRL gets the packed sequences, and also padded examples in as many steps."""
    from benchmarks.common import data, write_rows
    from tokenkiln import Workspace
    from tokenkiln.cli.export import export_rows
    from tokenkiln.training.exports.base import Selection

    passages = [
        each
        for article in json.loads(data("context_qa/xquad.en.json").read_bytes())["data"]
        for each in article["paragraphs"]
    ]
    rows = (
        {"context": each["context"], "question": qa["question"], "answers": qa["answers"][0]["text"]}
        for each in passages[10::20]
        for qa in each["qas"]
    )
    _prepare(root, {"path": write_rows(root / "rows.jsonl", rows), "format": "context_qa"})
    for side, packed in (("trl_packed", True), ("trl_padded", False)):
        export_rows(root, Selection(Workspace(root), "train", None, None, packed), "trl", root / side)
    _compare("xquad", root, SMALL, dict.fromkeys(["0.1.0", "trl_packed", "trl_padded", "tokenkiln"], "_epoch"))


def turns(root: Path) -> None:
    import transformers

    from benchmarks.common import data

    source = {"path": str(data("chat/reason_tool_use_messages.jsonl")), "format": "messages", "split_turns": True}
    _prepare(root, source, 4096, template={"jinja": data("templates/qwen3.jinja").read_text()})
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=49_152, max_position_embeddings=4096, tie_word_embeddings=True, **shape
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / "tiny")
    _compare("turns", root, str(root / "tiny"), dict.fromkeys(["0.1.0", "separate", "tokenkiln"], "_epoch"))


def alpaca(root: Path) -> None:
    from benchmarks.teacher import alpaca_rows

    _prepare(root, alpaca_rows(45))
    _compare("alpaca", root, SMALL, dict.fromkeys(["0.1.0", "tokenkiln"], "_epoch"))


def on_policy(root: Path) -> None:
    from benchmarks.common import data, run_stages, write_rows

    questions = [json.loads(line) for line in data("eval/gsm8k_test.jsonl").read_text().splitlines()[:_PROMPTS]]
    chats = (
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "?"}]}
        for row in questions
    )
    rounds = {"divergence": "reverse", "on_policy": {"max_new_tokens": _NEW_TOKENS}, "rows_per_step": 1}
    params = {
        "sources": {"s": {"path": write_rows(root / "chats.jsonl", chats), "format": "messages"}},
        "pack": {"seq_len": 1536, "val_fraction": 0},
        "teachers": {"t": {"repo": LARGE, "sources": []}},
        "students": {"u": {"repo": SMALL, "teacher": "t"} | rounds},
    }
    run_stages(root, params, *PREPARE, "logits", "assign")
    _compare("on_policy", root, SMALL, {"gkd_batch_8": "_gkd", "tokenkiln": "_round"})


if __name__ == "__main__" and sys.argv[1:2] == ["--side"]:
    print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
elif __name__ == "__main__":
    from benchmarks.common import workspace

    parts = {part.__name__: part for part in (xquad, turns, alpaca, on_policy)}
    for each in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[each](folder)
