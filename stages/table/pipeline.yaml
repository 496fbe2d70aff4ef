# Each stage depends on the modules that it imports and no others, so an edit reruns only what it
# can change. Files that git tracks stand under metrics or plots: under outs, `cache: false` would
# switch off the stage's run cache.
stages:
  simulate:
    cmd: python -m stages.table.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/table/paths.py
      - stages/table/simulate.py
    outs:
      - data/simulated.csv

  convert:
    cmd: python -m stages.table.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/engine/splits.py
      - stages/formats/atomic.py
      - stages/formats/broken.py
      - stages/formats/delimited.py
      - stages/formats/json_cursor.py
      - stages/formats/json_layout.py
      - stages/formats/json_recovery.py
      - stages/formats/jsonl.py
      - stages/formats/parallel.py
      - stages/formats/tables.py
      - stages/formats/text.py
      - stages/formats/versions.py
      - stages/table/cells.py
      - stages/table/columns.py
      - stages/table/convert.py
      - stages/table/encoding.py
      - stages/table/kinds.py
      - stages/table/paths.py
      - stages/table/reading.py
      - stages/table/rows.py
      - stages/table/source.py
      - stages/table/splitting.py
      - stages/table/styles.py
      - stages/table/table.py
      - stages/table/target.py
    outs:
      - data/rows

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/rows
      - ${train.init_from}
      - stages/console.py
      - stages/params.py
      - stages/train.py
      - stages/engine/checkpoints.py
      - stages/engine/devices.py
      - stages/engine/fit.py
      - stages/engine/launch.py
      - stages/engine/lr_find.py
      - stages/engine/memory.py
      - stages/engine/metric_files.py
      - stages/engine/model_file.py
      - stages/engine/module.py
      - stages/engine/options.py
      - stages/engine/plan.py
      - stages/engine/precision.py
      - stages/engine/record.py
      - stages/engine/results.py
      - stages/engine/run.py
      - stages/engine/runtime.py
      - stages/engine/sampling.py
      - stages/engine/scores.py
      - stages/engine/signals.py
      - stages/engine/splits.py
      - stages/engine/steering.py
      - stages/engine/task.py
      - stages/engine/trainer.py
      - stages/engine/validation.py
      - stages/engine/world.py
      - stages/formats/atomic.py
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/table/network.py
      - stages/table/paths.py
      - stages/table/rows.py
      - stages/table/scoring.py
      - stages/table/settings.py
      - stages/table/task.py
    outs:
      - models/model.pt
    metrics:
      - metrics/train.json: {cache: false}
    plots:
      - metrics/loss.csv: {cache: false, x: step, y: lr}
      - metrics/steps.csv: {cache: false, x: step, y: grad_norm}

  evaluate:
    cmd: python -m stages.evaluate
    deps:
      - data/rows
      - models/model.pt
      - stages/console.py
      - stages/evaluate.py
      - stages/params.py
      - stages/engine/devices.py
      - stages/engine/launch.py
      - stages/engine/metric_files.py
      - stages/engine/model_file.py
      - stages/engine/options.py
      - stages/engine/plan.py
      - stages/engine/precision.py
      - stages/engine/runtime.py
      - stages/engine/sample_evaluation.py
      - stages/engine/sampling.py
      - stages/engine/scores.py
      - stages/engine/signals.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/world.py
      - stages/formats/atomic.py
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/table/evaluation.py
      - stages/table/network.py
      - stages/table/paths.py
      - stages/table/rows.py
      - stages/table/scoring.py
      - stages/table/settings.py
      - stages/table/task.py
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: loss_sum, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false}

plots:
  - Loss:
      x: step
      y:
        metrics/loss.csv: [train_loss, valid_loss]
      y_label: loss
  - Loss by step:
      x: step
      y:
        metrics/steps.csv: loss
