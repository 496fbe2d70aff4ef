# A stage depends on the folders that it imports from, and warns if it imports from any other. Files
# that git tracks stand under metrics or plots: under outs, they would switch off the run cache.
stages:
  simulate:
    cmd: python -m stages.table.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/engine/splits.py
      - stages/table/simulate.py
      - stages/table/dataset
    outs: [data/simulated.csv]

  convert:
    cmd: python -m stages.table.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/json
      - stages/formats/records.py
      - stages/formats/text
      - stages/formats/typed
      - stages/engine/dialect.py
      - stages/engine/split_files.py
      - stages/engine/splits.py
      - stages/engine/splitter.py
      - stages/table/convert.py
      - stages/table/dataset
      - stages/table/ingest
    outs: [data/rows]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/rows
      - ${train.init_from}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/engine/training
      - stages/engine/watching
      - stages/train.py
      - stages/table/task.py
      - stages/table/dataset
      - stages/table/model
    outs: [models/model.pt]
    metrics:
      - metrics/train.json: {cache: false}
    plots:
      - metrics/loss.csv: {cache: false, x: epoch, y: valid_loss, title: Validation loss by epoch}
      - metrics/steps.csv: {cache: false, x: step, y: loss, title: Training loss by step}

  evaluate:
    cmd: python -m stages.evaluate
    params: [evaluate]
    deps:
      - data/rows
      - models/model.pt
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/pictures.py
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/evaluate.py
      - stages/table/task.py
      - stages/table/dataset
      - stages/table/model
      - stages/table/scoring
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: loss_sum, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false}

plots:
  - Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}

artifacts: {model: {path: models/model.pt, type: model}}
