# Files that git tracks stand under metrics or plots: under outs, they switch off the run cache.
stages:
  # It lists the library's files and the pinned packages that each other stage runs.
  fingerprint:
    cmd: python -m stages.fingerprint
    deps: [stages, requirements.txt, vendor]
    outs: [fingerprints: {cache: false, persist: true}]

  simulate:
    cmd: python -m stages.particles.simulate
    params: [simulate]
    deps: [stages/particles/simulate.py, fingerprints/simulate.txt]
    outs: [data/simulated]

  convert:
    cmd: python -m stages.particles.convert
    params: [convert]
    deps: [stages/particles/convert.py, fingerprints/convert.txt, '${convert.source}']
    outs: [data/trajectories]

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - stages/train.py
      - stages/particles/task.py
      - fingerprints/train.txt
      - data/trajectories/metadata.json
      - data/trajectories/train.h5
      - data/trajectories/valid.h5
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
      - stages/particles/task.py
      - fingerprints/evaluate.txt
      - data/trajectories
      - models/model.pt
    outs: [metrics/private]
    metrics: [metrics/eval.json: {cache: false}, metrics/schema.json: {cache: false}]
    plots:
      - metrics/units.csv: {cache: false, x: horizon_sum, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false}

plots: [Loss: {x: epoch, y: {metrics/loss.csv: [train_loss, valid_loss]}, y_label: loss}]
artifacts: {model: {path: models/model.pt, type: model}}
