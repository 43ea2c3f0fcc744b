# The pipeline. Settings go in params.yaml: `configure` turns them into one plan file for each stage below,
# and a stage re-runs only when its own plan or its input data changes.
#
# DVC deletes and pushes all that an output holds, so outputs are single files wherever their names are fixed.
# A manifest has the checksum of each file beside it, and stands for them as an input.
# `params`, ${format} and ${pack} are for `dvc repro --single-item`, which skips `configure`.

vars:  # so that params.yaml may leave any of these out
  - {sources: {}, teachers: {}, tasks: {}, models: {}, students: {}, format: {}, pack: {}}

stages:
  configure:
    cmd: python -m stages.configure
    always_changed: true
    outs:
      - data/plans/download: {persist: true}
      - data/plans/generate: {persist: true}
      - data/plans/tokenizer.json: {persist: true}
      - data/plans/format: {persist: true}
      - data/plans/task: {persist: true}
      - data/plans/pack.json: {persist: true}
      - data/plans/logits: {persist: true}
      - data/plans/score: {persist: true}
      - data/plans/pretokenize: {persist: true}
      - data/plans/predict: {persist: true}
      - data/plans/evaluate: {persist: true}
      - data/plans/assign: {persist: true}
      - data/plans/train: {persist: true}
      - data/plans/report.json: {persist: true}
      - pins.json: {cache: false, persist: true}

  download:
    matrix:
      source: ${sources}
    cmd: python -m stages.download ${item.source}
    deps:
      - data/plans/download/${item.source}.json
    outs:
      - data/raw/${item.source}/manifest.json
      - data/raw/${item.source}/rows.jsonl

  generate:  # does nothing for a source that has its own answers
    matrix:
      source: ${sources}
    cmd: python -m stages.generate ${item.source}
    deps:
      - data/plans/generate/${item.source}.json
      - data/raw/${item.source}/manifest.json
    outs:
      - data/generated/${item.source}/manifest.json
      - data/generated/${item.source}/answers

  tokenizer:
    cmd: python -m stages.tokenizer
    deps:
      - data/plans/tokenizer.json
    outs:
      - data/tokenizer/manifest.json
      - data/tokenizer/spec.json
      - data/tokenizer/tokenizer.json
      - data/tokenizer/ranks.tiktoken
      - data/tokenizer/pieces.bin
      - data/tokenizer/piece_offsets.bin

  format:
    matrix:
      source: ${sources}
    cmd: python -m stages.format ${item.source} ${format}
    deps:
      - data/plans/format/${item.source}.json
      - data/raw/${item.source}/manifest.json
      - data/generated/${item.source}/manifest.json
      - data/tokenizer/manifest.json
    outs:
      - data/formatted/${item.source}/manifest.json
      - data/formatted/${item.source}/tokens.bin
      - data/formatted/${item.source}/mask.bin
      - data/formatted/${item.source}/offsets.bin
      - data/formatted/${item.source}/rows.bin
      - data/formatted/${item.source}/hashes.bin
      - data/formatted/${item.source}/groups.bin
      - data/formatted/${item.source}/dropped.jsonl
      - data/formatted/${item.source}/verdicts.jsonl

  task:
    matrix:
      task: ${tasks}
    cmd: python -m stages.task ${item.task}
    deps:
      - data/plans/task/${item.task}.json
    outs:
      - data/tasks/${item.task}/manifest.json
      - data/tasks/${item.task}/items.jsonl
      - data/tasks/${item.task}/ngrams.bin

  pack:
    cmd: python -m stages.pack ${pack}
    deps:
      - data/plans/pack.json
      - data/formatted
      - data/tasks
      - data/tokenizer/manifest.json
    outs:
      - data/packed/manifest.json
      - data/packed/train.bin
      - data/packed/train_mask.bin
      - data/packed/train_index.bin
      - data/packed/val.bin
      - data/packed/val_mask.bin
      - data/packed/val_index.bin
      - data/packed/removed.jsonl

  logits:
    matrix:
      teacher: ${teachers}
      source: ${sources}
    cmd: python -m stages.logits ${item.teacher}-${item.source}
    deps:
      - data/plans/logits/${item.teacher}-${item.source}.json
      - data/raw/${item.source}/manifest.json  # a teacher may be shown more of a row than the student
      - data/generated/${item.source}/manifest.json
      - data/formatted/${item.source}/manifest.json
      - data/tokenizer/manifest.json
    params:
      - teachers.${item.teacher}
    outs:
      - data/logits/${item.teacher}/${item.source}

  score:  # pretokenizes, predicts and evaluates each task that has changed
    matrix:
      model: ${models}
    cmd: python -m stages.score ${item.model}
    deps:
      - data/plans/score/${item.model}.json
      - data/tasks
    params:
      - models.${item.model}
    outs:
      - data/prompts/${item.model}
      - data/predictions/${item.model}
      - data/eval/${item.model}
      - data/scores/${item.model}/manifest.json
    metrics:
      - data/scores/${item.model}/metrics.json

  assign:  # so that a student is trained again only when its own data changes
    matrix:
      student: ${students}
    cmd: python -m stages.assign ${item.student}
    deps:
      - data/plans/assign/${item.student}.json
      - data/packed/manifest.json
      - data/logits
    outs:
      - data/assigned/${item.student}/manifest.json
      - data/assigned/${item.student}/teacher_rows.json
      - data/assigned/${item.student}/mixes.bin

  train:  # also trains a student that this one starts from, if that is not stored anywhere yet
    matrix:
      student: ${students}
    cmd: python -m stages.train ${item.student}
    deps:
      - data/plans/train/${item.student}.json
      - data/assigned/${item.student}/manifest.json
      - data/tokenizer/manifest.json
    params:
      - students.${item.student}
    outs:
      - data/students/${item.student}/model
      - data/students/${item.student}/manifest.json
      - data/students/${item.student}/reference.jsonl
    metrics:
      - data/students/${item.student}/metrics.json
    plots:
      - data/students/${item.student}/loss.csv: {x: step, y: loss}
      - data/students/${item.student}/val_loss.csv: {x: step, y: val_loss}
      - data/students/${item.student}/val_kl.csv: {x: step, y: val_kl}
      - data/students/${item.student}/margin.csv: {x: step, y: margin}
      - data/students/${item.student}/val_accuracy.csv: {x: step, y: val_accuracy}

  score_student:
    matrix:
      student: ${students}
    cmd: python -m stages.score ${item.student}
    deps:
      - data/plans/score/${item.student}.json
      - data/tasks
      - data/students/${item.student}/model
      - data/students/${item.student}/manifest.json
      - data/tokenizer/manifest.json
    outs:
      - data/prompts/${item.student}
      - data/predictions/${item.student}
      - data/eval/${item.student}
      - data/scores/${item.student}/manifest.json
    metrics:
      - data/scores/${item.student}/metrics.json

  report:
    cmd: python -m stages.report
    deps:
      - data/plans/report.json
      - data/tokenizer/manifest.json
      - data/generated
      - data/formatted
      - data/tasks
      - data/packed/manifest.json
      - data/logits
      - data/eval
      - data/students
    outs:
      - data/report/index.html
      - data/report/comparisons.json
      - data/report/manifest.json
    metrics:
      - data/report/metrics.json
    plots:
      - data/report/mix.csv: {x: tokens, y: source, template: bar_horizontal}
      - data/report/lengths.csv: {x: tokens, y: examples}
      - data/report/coverage.csv: {x: k, y: mass, template: scatter}
      - data/report/scores.csv: {x: accuracy, y: run, template: bar_horizontal}
