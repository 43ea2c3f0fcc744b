"""A random 1B model with a 128k vocabulary on a GPU, beside the one-example loop. Needs torch, transformers and numpy.

python -m benchmarks.teacher_gpu [--rows 2000] [--batch-tokens N] [--smoke]
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.teacher_loop import matmul_rate, one_at_a_time, seconds, useful_flops
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.scoring import Request, Scorer

SHARD_ROWS, TOP_K = 100, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--smoke", action="store_true", help="a tiny model on the CPU, to check this script")
    options = parser.parse_args()
    if not (options.smoke or torch.cuda.is_available()):
        parser.error("there is no CUDA device")
    device, dtype = (torch.device("cpu"), torch.float32) if options.smoke else (torch.device("cuda"), torch.bfloat16)
    vocab, width, layers = (1000, 64, 2) if options.smoke else (128_256, 2048, 16)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": vocab}
    with device:
        config = LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    # Lengths like Alpaca's under a chat template. No prefix is shared, so every token is computed.
    rng = np.random.default_rng(0)
    lengths = zip(
        rng.integers(40, 90, options.rows), rng.lognormal(4.5, 0.9, options.rows).astype(int).clip(2, 900), strict=True
    )
    requests = [
        Request(rng.integers(0, vocab, prompt + answer), prompt + np.arange(answer)) for prompt, answer in lengths
    ]
    examples = [request.tokens.tolist() for request in requests]
    one_at_a_time(model, examples[:20], TOP_K)
    loop = seconds(lambda: one_at_a_time(model, examples, TOP_K), device)

    scorer = Scorer(LanguageModel(model), options.batch_tokens)

    def fast() -> None:
        pending = None
        for start in range(0, len(requests), SHARD_ROWS):
            earlier, pending = pending, scorer.submit(requests[start : start + SHARD_ROWS], TOP_K)
            if earlier:
                earlier()
        if pending:
            pending()

    scorer.submit(requests[:SHARD_ROWS], TOP_K)()
    ours, rate = seconds(fast, device), matmul_rate(device, dtype)
    tokens = sum(len(example) - 1 for example in examples)
    achieved = useful_flops(model, tokens, sum(len(request.at) for request in requests)) / ours
    print(
        f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, "
        f"route {scorer.model.route}, {scorer.model.attention.__name__}"
    )
    print(f"loop {loop:.2f} s; tokenkiln {ours:.2f} s, {tokens / ours:,.0f} tokens/s: {loop / ours:.1f}x")
    print(f"{achieved / 1e12:.1f} of {rate / 1e12:.1f} TFLOP/s: {achieved / rate:.0%}")


if __name__ == "__main__":
    main()
