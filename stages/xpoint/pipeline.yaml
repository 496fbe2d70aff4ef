# Each stage depends on the modules that it imports and no others, so an edit reruns only what it
# can change. Files that git tracks stand under metrics or plots: under outs, `cache: false` would
# switch off the stage's run cache.
stages:
  simulate:
    cmd: python -m stages.xpoint.simulate
    params: [simulate, convert.source]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/formats/parallel.py
      - stages/xpoint/frame.py
      - stages/xpoint/mhd.py
      - stages/xpoint/paths.py
      - stages/xpoint/simulate.py
    outs:
      - data/simulated

  convert:
    cmd: python -m stages.xpoint.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/formats/broken.py
      - stages/formats/gkyl.py
      - stages/formats/hdf5.py
      - stages/formats/json_cursor.py
      - stages/formats/json_layout.py
      - stages/formats/json_recovery.py
      - stages/formats/jsonl.py
      - stages/formats/modal.py
      - stages/formats/npz.py
      - stages/formats/parallel.py
      - stages/formats/text.py
      - stages/formats/unpickling.py
      - stages/formats/versions.py
      - stages/xpoint/boundaries.py
      - stages/xpoint/catalog.py
      - stages/xpoint/convert.py
      - stages/xpoint/frame.py
      - stages/xpoint/numbering.py
      - stages/xpoint/paths.py
      - stages/xpoint/physics.py
      - stages/xpoint/raw.py
      - stages/xpoint/read_arrays.py
      - stages/xpoint/read_gkeyll.py
      - stages/xpoint/reading.py
      - stages/xpoint/runs.py
      - stages/xpoint/store.py
      - stages/xpoint/watching.py
    outs:
      - data/frames.h5
      - data/records.jsonl

  label:
    cmd: python -m stages.xpoint.label
    params: [label]
    deps:
      - data/frames.h5
      - ${label.points}
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/formats/broken.py
      - stages/formats/delimited.py
      - stages/formats/hdf5.py
      - stages/formats/npz.py
      - stages/formats/parallel.py
      - stages/formats/tables.py
      - stages/formats/text.py
      - stages/formats/unpickling.py
      - stages/formats/versions.py
      - stages/xpoint/finder.py
      - stages/xpoint/frame.py
      - stages/xpoint/label.py
      - stages/xpoint/own_points.py
      - stages/xpoint/paths.py
      - stages/xpoint/physics.py
      - stages/xpoint/point_tables.py
      - stages/xpoint/points.py
      - stages/xpoint/store.py
    outs:
      - data/labels

  patchify:
    cmd: python -m stages.xpoint.patchify
    params: [patchify]
    deps:
      - data/frames.h5
      - data/labels
      - stages/console.py
      - stages/params.py
      - stages/engine/splits.py
      - stages/formats/atomic.py
      - stages/formats/binary.py
      - stages/formats/hdf5.py
      - stages/formats/parallel.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/xpoint/features.py
      - stages/xpoint/frame.py
      - stages/xpoint/patches.py
      - stages/xpoint/patchify.py
      - stages/xpoint/paths.py
      - stages/xpoint/physics.py
      - stages/xpoint/points.py
      - stages/xpoint/reading.py
      - stages/xpoint/split.py
      - stages/xpoint/store.py
      - stages/xpoint/windows.py
    outs:
      - data/patches.h5
      - data/split.json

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
      - stages/formats/binary.py
      - stages/formats/hdf5.py
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/xpoint/augment.py
      - stages/xpoint/cues.py
      - stages/xpoint/denoising.py
      - stages/xpoint/detect.py
      - stages/xpoint/features.py
      - stages/xpoint/frame.py
      - stages/xpoint/labelled.py
      - stages/xpoint/losses.py
      - stages/xpoint/matching.py
      - stages/xpoint/patches.py
      - stages/xpoint/paths.py
      - stages/xpoint/physics.py
      - stages/xpoint/points.py
      - stages/xpoint/reading.py
      - stages/xpoint/resolution.py
      - stages/xpoint/settings.py
      - stages/xpoint/split.py
      - stages/xpoint/store.py
      - stages/xpoint/targets.py
      - stages/xpoint/task.py
      - stages/xpoint/unet.py
    outs:
      - models/model.pt
    metrics:
      - metrics/train.json: {cache: false}
    plots:
      - metrics/loss.csv: {cache: false, x: step, y: lr}
      - metrics/steps.csv: {cache: false, x: step, y: grad_norm}

  evaluate:
    cmd: python -m stages.evaluate
    params: [evaluate]
    deps:
      - data/frames.h5
      - data/labels
      - data/split.json
      - models/model.pt
      - stages/console.py
      - stages/evaluate.py
      - stages/params.py
      - stages/engine/devices.py
      - stages/engine/launch.py
      - stages/engine/metric_files.py
      - stages/engine/model_file.py
      - stages/engine/precision.py
      - stages/engine/runtime.py
      - stages/engine/scores.py
      - stages/engine/signals.py
      - stages/engine/splits.py
      - stages/engine/task.py
      - stages/engine/world.py
      - stages/formats/atomic.py
      - stages/formats/binary.py
      - stages/formats/hdf5.py
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/xpoint/augment.py
      - stages/xpoint/cues.py
      - stages/xpoint/denoising.py
      - stages/xpoint/detect.py
      - stages/xpoint/drawing.py
      - stages/xpoint/evaluation.py
      - stages/xpoint/features.py
      - stages/xpoint/finder.py
      - stages/xpoint/frame.py
      - stages/xpoint/labelled.py
      - stages/xpoint/losses.py
      - stages/xpoint/matching.py
      - stages/xpoint/patches.py
      - stages/xpoint/paths.py
      - stages/xpoint/physics.py
      - stages/xpoint/plots.py
      - stages/xpoint/points.py
      - stages/xpoint/reading.py
      - stages/xpoint/resolution.py
      - stages/xpoint/scoring.py
      - stages/xpoint/settings.py
      - stages/xpoint/split.py
      - stages/xpoint/store.py
      - stages/xpoint/targets.py
      - stages/xpoint/task.py
      - stages/xpoint/unet.py
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: misses, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false, x: recall, y: precision}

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
