# A stage depends on the folders that it imports from, and warns if it imports from any other. Files
# that git tracks stand under metrics or plots: under outs, they would switch off the run cache.
stages:
  simulate:
    cmd: python -m stages.particles.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/particles/simulate.py
      - stages/particles/dataset
      - stages/particles/synthetic
    outs: [data/simulated]

  convert:
    cmd: python -m stages.particles.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/engine/splits.py
      - stages/engine/splitter.py
      - stages/particles/convert.py
      - stages/particles/dataset
      - stages/particles/ingest
    outs: [data/trajectories]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/trajectories/metadata.json
      - data/trajectories/train.h5
      - data/trajectories/valid.h5
      - ${train.init_from}
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/engine/training
      - stages/engine/watching
      - stages/train.py
      - stages/particles/task.py
      - stages/particles/dataset
      - stages/particles/model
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
      - data/trajectories/test.h5
      - models/model.pt
      - stages/console.py
      - stages/params.py
      - stages/pipeline
      - stages/formats/files
      - stages/formats/arrays
      - stages/formats/pictures.py
      - stages/engine/scores.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/distributed
      - stages/engine/outputs
      - stages/evaluate.py
      - stages/particles/task.py
      - stages/particles/dataset
      - stages/particles/model
      - stages/particles/scoring
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: rollout_sum, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false}

plots:
  - Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}

artifacts: {model: {path: models/model.pt, type: model}}
