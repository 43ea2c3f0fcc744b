# A student learns a judge's taste. It writes four reviews for each prompt, the judge rates how glowing they are, and DPO
# trains on each prompt's best and worst. The prompts are model-written. Copy this folder's files into a workspace, and
# run `dvc repro`.

tokenizer: {repo: &small HuggingFaceTB/SmolLM2-135M-Instruct}
template: chat

sources:
  reviews:
    path: prompts.jsonl
    format: prompt_answer
    generate: {repo: *small, n: 4, temperature: 0.8, max_new_tokens: 48}
    check:
      score: judge
      judge: &judge
        repo: HuggingFaceTB/SmolLM2-360M-Instruct
        prompt: "Here is a review.\n\n{{ output }}\n\nIs the reviewer delighted? Answer Yes or No."
        options: {"No": 0, "Yes": 1}
      keep: pair

pack: {seq_len: 512, val_fraction: 0.25}

tasks:
  opinions: {path: opinions.jsonl, score: judge, judge: *judge, max_new_tokens: 48}

models:
  untrained: {repo: *small}

students:
  cheerful:
    repo: *small
    loss: dpo
    rows_per_step: 1
    args: {num_train_epochs: 2, learning_rate: 1.0e-5, seed: 0}
