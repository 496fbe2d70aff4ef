# A stage depends on the folders that it imports from, and warns if it imports from any other. Files
# that git tracks stand under metrics or plots: under outs, they would switch off the run cache.
stages:
  simulate:
    cmd: python -m stages.masks.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/images/pixels
      - stages/formats/images/writing.py
      - stages/masks/simulate.py
      - stages/masks/dataset
    outs: [data/simulated]

  convert:
    cmd: python -m stages.masks.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/images/labels
      - stages/formats/images/pixels
      - stages/formats/images/reading
      - stages/masks/convert.py
      - stages/masks/dataset
    outs: [data/pictures.h5]

  patchify:
    cmd: python -m stages.masks.patchify
    params: [patchify]
    deps:
      - data/pictures.h5
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/images/pixels
      - stages/engine/splits.py
      - stages/engine/splitter.py
      - stages/grids/patches
      - stages/masks/patchify.py
      - stages/masks/dataset
    outs: [data/patches.json, data/split.csv]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/pictures.h5
      - data/patches.json
      - data/split.csv
      - ${train.init_from}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/images/pixels
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/engine/training
      - stages/engine/watching
      - stages/grids/network
      - stages/train.py
      - stages/masks/task.py
      - stages/masks/dataset
      - stages/masks/model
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
      - data/pictures.h5
      - data/patches.json
      - data/split.csv
      - models/model.pt
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/images/pixels
      - stages/formats/images/gallery.py
      - stages/formats/images/writing.py
      - stages/formats/pictures.py
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/grids/network
      - stages/evaluate.py
      - stages/masks/task.py
      - stages/masks/dataset
      - stages/masks/model
      - stages/masks/scoring
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: misses_1, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false}

plots:
  - Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}

artifacts: {model: {path: models/model.pt, type: model}}
