# The handbook again, with a student that has another tokenizer than its teacher, beside plain fine-tuning on the same
# answers. Copy this file over params.yaml. After the first run, the teacher computes nothing again.

tokenizer: {repo: openai-community/gpt2}
template: instruction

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
  finetuned: &student
    repo: openai-community/gpt2
    rows_per_step: 1
    args: {num_train_epochs: 6, learning_rate: 2.0e-4, warmup_steps: 10, seed: 0}
  taught:
    <<: *student
    teacher: reader
