# An untrained, a fine-tuned and a distilled student, on the same puzzles and for the same steps.
# Copy this file over a workspace's params.yaml and run `dvc repro`, then `dvc metrics show`.

tokenizer: {repo: HuggingFaceTB/SmolLM2-135M-Instruct}
template: chat

sources:
  puzzles: {synthetic: {n: 400, depths: [1, 2], seed: 1}, format: prompt_answer}

pack: {seq_len: 256, val_fraction: 0.1}

teachers:
  smol: {repo: HuggingFaceTB/SmolLM2-360M-Instruct, top_k: 128, min_prob: 0.001}

tasks:
  puzzles: {synthetic: {n: 120, depths: [1, 2], seed: 2}, max_new_tokens: 16}

# All three name the teacher, so that their KL from it is measured. alpha is the share of that KL in the loss.
students:
  untrained:
    repo: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher: smol
    args: {max_steps: 0}
  finetuned:
    repo: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher: smol
    alpha: 0
    args: {max_steps: 60, learning_rate: 1.0e-4, warmup_steps: 5}
  distilled:
    repo: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher: smol
    alpha: 0.5
    args: {max_steps: 60, learning_rate: 1.0e-4, warmup_steps: 5}
