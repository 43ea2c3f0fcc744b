# The pipeline. Settings go in params.yaml: `configure` turns them into one plan file for each stage below,
# and a stage re-runs only when its own plan or its input data changes.

vars:  # so that params.yaml may leave any group out
  - {sources: {}, teachers: {}, tasks: {}, models: {}, students: {}}

stages:
  configure:
    cmd: python -m stages.configure
    always_changed: true
    outs:
      - data/plans: {persist: true}  # it removes its own plans, and nothing else
      - pins.json: {cache: false, persist: true}

  download:
    matrix:
      source: ${sources}
    cmd: python -m stages.download ${item.source}
    deps:
      - data/plans/download/${item.source}.json
    outs:
      - data/raw/${item.source}

  generate:  # does nothing for a source that has its own answers
    matrix:
      source: ${sources}
    cmd: python -m stages.generate ${item.source}
    deps:
      - data/plans/generate/${item.source}.json
      - data/raw/${item.source}
    outs:
      - data/generated/${item.source}

  tokenizer:
    cmd: python -m stages.tokenizer
    deps:
      - data/plans/tokenizer.json
    outs:
      - data/tokenizer

  format:
    matrix:
      source: ${sources}
    cmd: python -m stages.format ${item.source}
    deps:
      - data/plans/format/${item.source}.json
      - data/raw/${item.source}
      - data/generated/${item.source}
      - data/tokenizer
    outs:
      - data/formatted/${item.source}

  task:
    matrix:
      task: ${tasks}
    cmd: python -m stages.task ${item.task}
    deps:
      - data/plans/task/${item.task}.json
    outs:
      - data/tasks/${item.task}

  pack:
    cmd: python -m stages.pack
    deps:
      - data/plans/pack.json
      - data/formatted
      - data/tasks
      - data/tokenizer
    outs:
      - data/packed

  logits:
    matrix:
      teacher: ${teachers}
      source: ${sources}
    cmd: python -m stages.logits ${item.teacher}-${item.source}
    deps:
      - data/plans/logits/${item.teacher}-${item.source}.json
      - data/formatted/${item.source}
      - data/tokenizer
    outs:
      - data/logits/${item.teacher}/${item.source}

  score:  # pretokenizes, predicts and evaluates each task that has changed
    matrix:
      model: ${models}
    cmd: python -m stages.score ${item.model}
    deps:
      - data/plans/score/${item.model}.json
      - data/tasks
    outs:
      - data/prompts/${item.model}
      - data/predictions/${item.model}
      - data/eval/${item.model}
      - data/scores/${item.model}/manifest.json
    metrics:
      - data/scores/${item.model}/metrics.json

  assign:  # so that a student is trained again only when its own teacher changes
    matrix:
      student: ${students}
    cmd: python -m stages.assign ${item.student}
    deps:
      - data/plans/assign/${item.student}.json
      - data/logits
    outs:
      - data/assigned/${item.student}

  train:
    matrix:
      student: ${students}
    cmd: python -m stages.train ${item.student}
    deps:
      - data/plans/train/${item.student}.json
      - data/packed
      - data/assigned/${item.student}
      - data/tokenizer
    outs:
      - data/students/${item.student}/model
      - data/students/${item.student}/manifest.json
    metrics:
      - data/students/${item.student}/metrics.json
    plots:
      - data/students/${item.student}/loss.csv: {x: step, y: loss}
      - data/students/${item.student}/val_loss.csv: {x: step, y: val_loss}
      - data/students/${item.student}/val_kl.csv: {x: step, y: val_kl}

  score_student:
    matrix:
      student: ${students}
    cmd: python -m stages.score ${item.student}
    deps:
      - data/plans/score/${item.student}.json
      - data/tasks
      - data/students/${item.student}/model
      - data/students/${item.student}/manifest.json
      - data/tokenizer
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
      - data/tokenizer
      - data/generated
      - data/formatted
      - data/tasks
      - data/packed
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
