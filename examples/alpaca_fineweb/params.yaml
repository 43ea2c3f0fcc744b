# Alpaca instructions, then web text recast as "continue this", back to back in gpt2 tokens.
# Copy this file over a workspace's params.yaml and run `dvc repro`: the result is data/packed/train.bin and train_mask.bin.

tokenizer: {tiktoken: gpt2}
template: instruction

sources:
  alpaca: {repo: yahma/alpaca-cleaned, split: train, format: alpaca}
  web:
    repo: HuggingFaceFW/fineweb-edu
    name: sample-10BT
    split: train
    limit: 100000
    format: continuation
    cut: words
    min_words: 50
    max_words: 1000
    prompt_fraction: 0.3

format:
  max_tokens: null

pack:
  strategy: concat
  shuffle: false
  val_fraction: 0
  dedup: false
  decontaminate: false
