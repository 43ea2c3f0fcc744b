# Edit this file, then run `tokenkiln repro` or `dvc repro`. docs/params.md lists every key; `{}` turns a group off.

tokenizer: {repo: HuggingFaceTB/SmolLM2-135M-Instruct}
template: chat

sources:
  instructions: {path: data/sample/instructions.jsonl, format: alpaca}
  chats: {path: data/sample/chats.jsonl, format: messages}
  questions: {path: data/sample/questions.jsonl, format: context_qa}
  documents: {path: data/sample/documents.jsonl, format: continuation}

format:
  max_tokens: 2048
  overlong: split

pack:
  strategy: best_fit
  seq_len: 2048
  overlong: drop
  shuffle: true
  seed: 1337
  val_fraction: 0.1  # the default of 0.02 would hold out none of so few examples
  dedup: true
  decontaminate: true

teachers:
  smol: {repo: HuggingFaceTB/SmolLM2-360M-Instruct, top_k: 100, min_prob: 0, store_dtype: float16}

tasks:
  quiz:
    path: data/sample/quiz.jsonl
    mode: auto
    score: exact_match
    stop: []
    extract: '(\w+)\W*$'  # small models answer in a sentence, so score its last word
    ignore_case: true

models:
  base: {repo: HuggingFaceTB/SmolLM2-135M-Instruct}

students: {}
