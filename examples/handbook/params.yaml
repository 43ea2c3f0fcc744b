# A student learns a handbook by heart. The teacher answers with a passage before it, and the student never sees one.
# The exam asks for all 56 facts in a wording that was not trained. The islands are made up, and the text model-written.
# Copy this folder's files into a workspace, and run `dvc repro`.

tokenizer: {repo: HuggingFaceTB/SmolLM2-135M-Instruct}
template: chat

sources:
  handbook:
    path: handbook.jsonl
    format: context_qa
    system: &system Answer briefly.
    teacher_only: {context: true}
    generate: {repo: &teacher HuggingFaceTB/SmolLM2-360M-Instruct, max_new_tokens: 32}
    check: {score: exact_match, extract: &last_word '(\w+)\W*$', ignore_case: true}

pack: {seq_len: 256, val_fraction: 0}

teachers:
  reader: {repo: *teacher}

tasks:
  exam: {path: exam.jsonl, system: *system, extract: *last_word, ignore_case: true, max_new_tokens: 32}

models:
  untrained: {repo: HuggingFaceTB/SmolLM2-135M-Instruct}

students:
  taught:
    repo: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher: reader
    rows_per_step: 1
    args: {num_train_epochs: 6, learning_rate: 2.0e-4, warmup_steps: 10, seed: 0}
