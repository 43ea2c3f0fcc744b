# A recipe in three steps: fine-tune, distil, and then let the student answer while its teacher corrects it. Beside it,
# plain fine-tuning goes on for as many steps. Copy this file into a workspace with the two .jsonl files of
# examples/handbook, and run `dvc repro`.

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

students:
  tuned:
    repo: HuggingFaceTB/SmolLM2-135M-Instruct
    rows_per_step: 1
    args: {max_steps: 52, learning_rate: 2.0e-4, warmup_steps: 5, seed: 0}
  distilled:
    from: tuned
    teacher: reader
    rows_per_step: 1
    args: &more {max_steps: 26, learning_rate: 1.0e-4, warmup_steps: 3, seed: 0}
  corrected:
    from: distilled
    teacher: reader
    on_policy: {rounds: 1, max_new_tokens: 24}
    rows_per_step: 1
    args: *more

  tuned_twice: {from: tuned, rows_per_step: 1, args: *more}
  tuned_thrice: {from: tuned_twice, rows_per_step: 1, args: *more}
