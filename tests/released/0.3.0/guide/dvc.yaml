stages:
  simulate:
    cmd: python -m stages.ring.simulate
    deps: [stages/console.py, stages/ring/simulate.py]
    outs: [data/train.npy, data/valid.npy, data/test.npy]
  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps: [data/train.npy, data/valid.npy, stages]
    outs: [models/model.pt]
    metrics:
      - metrics/train.json: {cache: false}
    plots:
      - metrics/loss.csv: {cache: false, x: step, y: valid_loss}
      - metrics/steps.csv: {cache: false, x: step, y: loss}
  evaluate:
    cmd: python -m stages.evaluate
    deps: [data/test.npy, models/model.pt, stages]
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: error, y: unit, template: bar_horizontal}
