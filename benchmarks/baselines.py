"""What tokenkiln's preparation is measured against, each as a process of its own.

python -m benchmarks.baselines loop ALPACA WEB OUT | trl CHATS OUT
"""

import json
import sys
from pathlib import Path

import numpy as np


def loop(alpaca: str, web: str, out: str) -> None:
    """One row at a time through tiktoken, into Python lists."""
    import tiktoken
    from huggingface_hub import hf_hub_download
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(
        *(hf_hub_download("openai-community/gpt2", n) for n in ("merges.txt", "vocab.json"))
    )
    gpt2 = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )
    tokens: list[int] = []
    mask: list[int] = []

    def add(task: str, given: str, answer: str) -> None:
        middle = f"Input:\n{given}\n\n" if given.strip() else ""
        for flag, text in enumerate([f"Instruction:\n{task}\n\n{middle}Response:\n", answer + "<|endoftext|>"]):
            ids = gpt2.encode(text, allowed_special={"<|endoftext|>"})
            tokens.extend(ids)
            mask.extend([flag] * len(ids))

    with open(alpaca, encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            add(row["instruction"], row["input"], row["output"])
    with open(web, encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if len(words := row["text"].split()[:1000]) >= 50:
                cut = int(len(words) * 0.3)
                task = "Continue the following educational text factually and coherently."
                add(task, " ".join(words[:cut]), " ".join(words[cut:]))
    np.array(tokens, np.uint16).tofile(Path(out) / "train.bin")
    np.array(mask, np.uint8).tofile(Path(out) / "train_mask.bin")


def trl(chats: str, out: str) -> None:
    """SFTTrainer's own tokenizing and best-fit packing, on two processes."""
    import time

    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    rows = load_dataset("json", data_files=chats, split="train", cache_dir=f"{out}/cache")
    config = SFTConfig(
        out, packing=True, max_length=2048, dataset_num_proc=2, use_cpu=True, bf16=False, report_to="none"
    )
    start = time.perf_counter()
    packed = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    tokens = sum(map(sum, packed["seq_lengths"]))
    (Path(out) / "trl.json").write_text(
        json.dumps({"seconds": seconds, "tokens": tokens, "fill": tokens / 2048 / len(packed)})
    )


if __name__ == "__main__":
    {"loop": loop, "trl": trl}[sys.argv[1]](*sys.argv[2:])
