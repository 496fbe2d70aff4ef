# A stage depends on the folders that it imports from, and warns if it imports from any other. Files
# that git tracks stand under metrics or plots: under outs, they would switch off the run cache.
stages:
  simulate:
    cmd: python -m stages.tags.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/json
      - stages/formats/text
      - stages/tags/simulate.py
      - stages/tags/corpus
    outs: [data/simulated.json]

  convert:
    cmd: python -m stages.tags.convert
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
      - stages/tags/convert.py
      - stages/tags/corpus
      - stages/tags/ingest
    outs: [data/documents]

  # Its outputs persist and are in git, so that what you strike or edit in them stays so.
  augment:
    cmd: python -m stages.tags.augment
    params: [augment]
    deps:
      - data/documents
      - ${augment.prompt}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/json
      - stages/formats/text
      - stages/tags/augment.py
      - stages/tags/corpus
      - stages/tags/generation
    outs:
      - generated/documents.jsonl: {cache: false, persist: true}
      - generated/ledger.json: {cache: false, persist: true}

  tokenize:
    cmd: python -m stages.tags.tokenize
    params: [tokenize]
    deps:
      - data/documents
      - generated/documents.jsonl
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/json
      - stages/formats/text
      - stages/engine/splits.py
      - stages/tags/tokenize.py
      - stages/tags/corpus
      - stages/tags/dataset
    outs: [data/tokens]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/tokens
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
      - stages/tags/task.py
      - stages/tags/corpus
      - stages/tags/dataset
      - stages/tags/model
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
      - data/documents
      - data/tokens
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
      - stages/engine/sample_evaluation.py
      - stages/engine/training
      - stages/evaluate.py
      - stages/tags/task.py
      - stages/tags/corpus
      - stages/tags/dataset
      - stages/tags/model
      - stages/tags/scoring
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: hits, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false, x: recall, y: precision, template: scatter}

plots:
  - Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}

artifacts: {model: {path: models/model.pt, type: model}}
