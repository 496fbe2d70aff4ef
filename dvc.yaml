# `make generated` writes this from stages/xpoint/pipeline.yaml, so edit it there.
# A stage depends on the folders that it imports from, and warns if it imports from any other. Files
# that git tracks stand under metrics or plots: under outs, they would switch off the run cache.
stages:
  simulate:
    cmd: python -m stages.xpoint.simulate
    params: [simulate, convert.source]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/xpoint/simulate.py
      - stages/xpoint/field
      - stages/xpoint/synthetic
    outs: [data/simulated]

  convert:
    cmd: python -m stages.xpoint.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/json
      - stages/formats/text
      - stages/xpoint/convert.py
      - stages/xpoint/field
      - stages/xpoint/ingest
      - stages/xpoint/readers
    outs: [data/frames.h5, data/records.jsonl]

  label:
    cmd: python -m stages.xpoint.label
    params: [label]
    deps:
      - data/frames.h5
      - ${label.points}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/text
      - stages/xpoint/label.py
      - stages/xpoint/field
      - stages/xpoint/labels
    outs: [data/labels]

  patchify:
    cmd: python -m stages.xpoint.patchify
    params: [patchify]
    deps:
      - data/frames.h5
      - data/labels
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/engine/splits.py
      - stages/engine/splitter.py
      - stages/grids/patches
      - stages/xpoint/patchify.py
      - stages/xpoint/dataset
      - stages/xpoint/field
    outs: [data/patches.h5, data/split.json]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/frames.h5
      - data/labels
      - data/patches.h5
      - data/split.json
      - ${train.init_from}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/splitter.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/engine/training
      - stages/engine/watching
      - stages/grids/network
      - stages/train.py
      - stages/xpoint/task.py
      - stages/xpoint/dataset
      - stages/xpoint/field
      - stages/xpoint/labels
      - stages/xpoint/model
      - stages/xpoint/restoring
    outs: [models/model.pt]
    metrics: [metrics/train.json: {cache: false}]
    plots:
      - metrics/loss.csv: {cache: false, x: epoch, y: valid_loss, title: Validation loss by epoch}
      - metrics/steps.csv: {cache: false, x: step, y: loss, title: Training loss by step}

  evaluate:
    cmd: python -m stages.evaluate
    params: [evaluate]
    deps:
      - data/frames.h5
      - data/labels
      - data/split.json
      - models/model.pt
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/pictures.py
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/splitter.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/grids/network
      - stages/evaluate.py
      - stages/xpoint/task.py
      - stages/xpoint/dataset
      - stages/xpoint/field
      - stages/xpoint/labels
      - stages/xpoint/model
      - stages/xpoint/restoring
      - stages/xpoint/scoring
    metrics: [metrics/eval.json: {cache: false}, metrics/schema.json: {cache: false}]
    plots:
      - metrics/units.csv: {cache: false, x: misses, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false, x: recall, y: precision}

plots: [Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}]
artifacts: {model: {path: models/model.pt, type: model}}
