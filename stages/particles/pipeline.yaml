# Each stage depends on the modules that it imports and no others, so an edit reruns only what it
# can change. Files that git tracks stand under metrics or plots: under outs, `cache: false` would
# switch off the stage's run cache.
stages:
  simulate:
    cmd: python -m stages.particles.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/formats/hdf5.py
      - stages/formats/parallel.py
      - stages/formats/versions.py
      - stages/particles/mpm.py
      - stages/particles/paths.py
      - stages/particles/simulate.py
      - stages/particles/store.py
      - stages/particles/trajectory.py
      - stages/particles/writing.py
    outs:
      - data/simulated

  convert:
    cmd: python -m stages.particles.convert
    params: [convert]
    deps:
      - ${convert.source}
      - stages/console.py
      - stages/params.py
      - stages/engine/splits.py
      - stages/formats/atomic.py
      - stages/formats/hdf5.py
      - stages/formats/npz.py
      - stages/formats/unpickling.py
      - stages/formats/versions.py
      - stages/particles/boundaries.py
      - stages/particles/convert.py
      - stages/particles/describe.py
      - stages/particles/metadata.py
      - stages/particles/paths.py
      - stages/particles/reading.py
      - stages/particles/scene.py
      - stages/particles/source.py
      - stages/particles/space.py
      - stages/particles/statistics.py
      - stages/particles/store.py
      - stages/particles/trajectory.py
      - stages/particles/writing.py
    outs:
      - data/trajectories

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
      - stages/formats/hdf5.py
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/particles/graphs.py
      - stages/particles/network.py
      - stages/particles/paths.py
      - stages/particles/scene.py
      - stages/particles/settings.py
      - stages/particles/space.py
      - stages/particles/store.py
      - stages/particles/task.py
      - stages/particles/trajectory.py
      - stages/particles/windows.py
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
      - data/trajectories/test.h5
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
      - stages/formats/hdf5.py
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/particles/drawing.py
      - stages/particles/evaluation.py
      - stages/particles/graphs.py
      - stages/particles/metadata.py
      - stages/particles/network.py
      - stages/particles/paths.py
      - stages/particles/rollout.py
      - stages/particles/scene.py
      - stages/particles/settings.py
      - stages/particles/space.py
      - stages/particles/store.py
      - stages/particles/task.py
      - stages/particles/trajectory.py
      - stages/particles/windows.py
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: rollout_sum, y: unit, template: bar_horizontal}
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
