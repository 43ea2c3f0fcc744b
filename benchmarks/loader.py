"""The data loader on one core, beside a bare read of the same rows by memory map.

python -m benchmarks.loader
"""

import os

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common import instructions, run_stages, timed, workspace, write_rows
from tokenkiln import Workspace

SEQ_LEN, BATCH = 2048, 8


def main() -> None:
    with workspace() as root:
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        LlamaForCausalLM(LlamaConfig(vocab_size=49152, **shape)).save_pretrained(root / "tiny")
        sources = {"s": {"path": write_rows(root / "rows.jsonl", instructions(1500)), "format": "alpaca"}}
        params = {"sources": sources, "teachers": {"t": {"path": "tiny", "top_k": 100}}}
        run_stages(root, params, "download", "tokenizer", "format", "pack", "logits")
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)

        tokens = np.memmap(root / "data/packed/train.bin", np.uint16, "r").reshape(-1, SEQ_LEN)
        order = np.random.default_rng(0).permutation(len(tokens))
        seconds, _ = timed(lambda: [torch.from_numpy(tokens[row].astype(np.int64)) for _ in range(3) for row in order])
        print(f"bare memory map: {3 * tokens.size / seconds / 1e6:.1f}M tokens/s")
        for teacher in (None, "t"):
            data = Workspace(root).dataset("train", teacher)
            loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True, collate_fn=data.collate)
            seconds, count = timed(lambda loader=loader: sum(b["input_ids"].numel() for _ in range(3) for b in loader))
            print(f"{100 if teacher else 'no'} teacher entries a target: {count / seconds / 1e6:.2f}M tokens/s")


if __name__ == "__main__":
    main()
