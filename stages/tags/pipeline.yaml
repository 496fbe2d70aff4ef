# Each stage depends on the modules that it imports and no others, so an edit reruns only what it
# can change. Files that git tracks stand under metrics or plots: under outs, `cache: false` would
# switch off the stage's run cache.
stages:
  simulate:
    cmd: python -m stages.tags.simulate
    params: [simulate]
    deps:
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/formats/broken.py
      - stages/formats/json_cursor.py
      - stages/formats/json_layout.py
      - stages/formats/json_recovery.py
      - stages/formats/jsonl.py
      - stages/formats/parallel.py
      - stages/formats/text.py
      - stages/tags/paths.py
      - stages/tags/simulate.py
    outs:
      - data/simulated.json

  convert:
    cmd: python -m stages.tags.convert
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
      - stages/formats/text.py
      - stages/formats/versions.py
      - stages/tags/convert.py
      - stages/tags/documents.py
      - stages/tags/paths.py
      - stages/tags/repeats.py
      - stages/tags/source.py
    outs:
      - data/documents

  # Its outputs persist and are in git, so that what you strike or edit in them stays so.
  augment:
    cmd: python -m stages.tags.augment
    params: [augment]
    deps:
      - data/documents
      - ${augment.prompt}
      - stages/console.py
      - stages/params.py
      - stages/formats/atomic.py
      - stages/formats/broken.py
      - stages/formats/json_cursor.py
      - stages/formats/json_layout.py
      - stages/formats/json_recovery.py
      - stages/formats/jsonl.py
      - stages/formats/parallel.py
      - stages/formats/text.py
      - stages/formats/versions.py
      - stages/tags/augment.py
      - stages/tags/chat.py
      - stages/tags/paths.py
      - stages/tags/review.py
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
      - stages/engine/splits.py
      - stages/formats/atomic.py
      - stages/formats/binary.py
      - stages/formats/broken.py
      - stages/formats/json_cursor.py
      - stages/formats/json_layout.py
      - stages/formats/json_recovery.py
      - stages/formats/jsonl.py
      - stages/formats/parallel.py
      - stages/formats/text.py
      - stages/formats/versions.py
      - stages/tags/paths.py
      - stages/tags/pretrained.py
      - stages/tags/review.py
      - stages/tags/shards.py
      - stages/tags/terms.py
      - stages/tags/tokenize.py
      - stages/tags/vocabulary.py
    outs:
      - data/tokens

  train:
    cmd: python -m stages.train
    params: [task, seed, amp, model, train]
    deps:
      - data/tokens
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
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/tags/batches.py
      - stages/tags/models.py
      - stages/tags/paths.py
      - stages/tags/pretrained.py
      - stages/tags/settings.py
      - stages/tags/shards.py
      - stages/tags/task.py
      - stages/tags/terms.py
      - stages/tags/thresholds.py
      - stages/tags/vocabulary.py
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
      - data/tokens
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
      - stages/formats/parallel.py
      - stages/formats/pictures.py
      - stages/formats/tables.py
      - stages/formats/versions.py
      - stages/tags/batches.py
      - stages/tags/evaluation.py
      - stages/tags/models.py
      - stages/tags/paths.py
      - stages/tags/pretrained.py
      - stages/tags/scoring.py
      - stages/tags/settings.py
      - stages/tags/shards.py
      - stages/tags/task.py
      - stages/tags/terms.py
      - stages/tags/thresholds.py
      - stages/tags/vocabulary.py
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/schema.json: {cache: false}
    plots:
      - metrics/units.csv: {cache: false, x: hits, y: unit, template: bar_horizontal}
      - metrics/plots: {cache: false, x: recall, y: precision, template: scatter}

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
