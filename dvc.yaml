# `make generated` writes this and stages/ from stagewise/scaffold/template.
# Files that git tracks stand under metrics or plots: under outs, they switch off the run cache.
stages:
  # It lists the library's files and the pinned packages that each other stage runs.
  fingerprint:
    cmd: python -m stages.fingerprint
    deps: [stages, constraints.txt, stagewise]
    outs: [fingerprints: {cache: false, persist: true}]

  simulate:
    cmd: python -m stages.xpoint.simulate
    params: [simulate, convert.source]
    deps: [stages/xpoint/simulate.py, fingerprints/simulate.txt]
    outs: [data/simulated]

  convert:
    cmd: python -m stages.xpoint.convert
    params: [convert]
    deps: [stages/xpoint/convert.py, fingerprints/convert.txt, '${convert.source}']
    outs: [data/frames.h5, data/records.jsonl]

  label:
    cmd: python -m stages.xpoint.label
    params: [label]
    deps: [stages/xpoint/label.py, fingerprints/label.txt, data/frames.h5, '${label.points}']
    outs: [data/labels]

  patchify:
    cmd: python -m stages.xpoint.patchify
    params: [patchify]
    deps: [stages/xpoint/patchify.py, fingerprints/patchify.txt, data/frames.h5, data/labels]
    outs: [data/patches.h5, data/split.json]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - stages/train.py
      - stages/xpoint/task.py
      - fingerprints/train.txt
      - data/frames.h5
      - data/labels
      - data/patches.h5
      - data/split.json
      - ${train.init_from}
    outs: [models/model.pt]
    metrics: [metrics/train.json: {cache: false}]
    plots:
      - metrics/loss.csv: {cache: false, x: epoch, y: valid_loss, title: Validation loss by epoch}
      - metrics/steps.csv: {cache: false, x: step, y: loss, title: Training loss by step}

  evaluate:
    cmd: python -m stages.evaluate
    params: [evaluate, convert.source]
    deps:
      - stages/evaluate.py
      - stages/xpoint/task.py
      - fingerprints/evaluate.txt
      - data/frames.h5
      - data/labels
      - data/split.json
      - models/model.pt
    outs: [metrics/private]
    metrics: [metrics/eval.json: {cache: false}, metrics/schema.json: {cache: false}]
    plots:
      - metrics/units.csv: {cache: false, x: misses, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false, x: recall, y: precision}

  # For each of the `folds` in params.yaml, the next stages repeat their namesakes on another split.
  # A dep that you add to one of those belongs here too.
  fold_patchify:
    foreach: ${folds}
    do:
      cmd: env STAGEWISE_FOLD=${item} python -m stages.xpoint.patchify
      params: [patchify, folds]
      deps:
        - stages/xpoint/patchify.py
        - fingerprints/patchify.txt
        - data/frames.h5
        - data/labels
        - data/patches.h5
        - data/split.json
      outs:
        - data/folds/${item}/patches.h5
        - data/folds/${item}/split.json

  fold_train:
    foreach: ${folds}
    do:
      cmd: env STAGEWISE_FOLD=${item} python -m stages.train
      params: [task, seed, amp, model, train, folds]
      deps:
        - stages/train.py
        - stages/xpoint/task.py
        - fingerprints/train.txt
        - data/frames.h5
        - data/labels
        - data/folds/${item}/patches.h5
        - data/folds/${item}/split.json
        - ${train.init_from}
      outs:
        - data/folds/${item}/model.pt
        - data/folds/${item}/train.json
        - data/folds/${item}/loss.csv
        - data/folds/${item}/steps.csv

  fold_evaluate:
    foreach: ${folds}
    do:
      cmd: env STAGEWISE_FOLD=${item} python -m stages.evaluate
      params: [evaluate, convert.source, folds]
      deps:
        - stages/evaluate.py
        - stages/xpoint/task.py
        - fingerprints/evaluate.txt
        - data/frames.h5
        - data/labels
        - data/folds/${item}/split.json
        - data/folds/${item}/model.pt
      outs:
        - data/folds/${item}/test

  # It pools the folds' tests. Without folds, its file is empty.
  folds:
    cmd: python -m stages.folds
    params: [folds]
    deps: [stages/folds.py, fingerprints/folds.txt, data/folds]
    metrics: [metrics/folds.json: {cache: false}]

plots: [Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}]
artifacts: {model: {path: models/model.pt, type: model}}
